"""Load checkpoints in real vLLM on a CPU: `python layers.py TOKENS FOLDER...`.

Each folder gets a `seen.safetensors`: what each linear layer read and wrote, the KV cache's
scales, and the log-probabilities of the tokens.
"""

import json
import os
import sys

from decode import ENVIRONMENT, start


def record(folder, tokens):
    import torch
    from safetensors.torch import save_file
    from vllm import SamplingParams
    from vllm.model_executor.layers.linear import LinearBase

    llm, seen = start(folder), {}

    def watch(model):
        for name, layer in model.named_modules():

            def note(_, inputs, output, name=name):
                output = output[0] if isinstance(output, tuple) else output
                seen[f"{name}/x"], seen[f"{name}/y"] = inputs[0].clone(), output.clone()

            if isinstance(layer, LinearBase):
                layer.register_forward_hook(note)
            if hasattr(layer, "_k_scale_float"):
                seen[f"{name}/kv"] = torch.tensor([layer._k_scale_float, layer._v_scale_float])

    llm.apply_model(watch)
    scoring = SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
    [output] = llm.generate({"prompt_token_ids": tokens}, scoring, use_tqdm=False)
    chosen = zip(output.prompt_logprobs[1:], tokens[1:], strict=True)
    seen["log_probs"] = torch.tensor([place[token].logprob for place, token in chosen])
    save_file({name: x.contiguous() for name, x in seen.items()}, f"{folder}/seen.safetensors")
    llm.llm_engine.engine_core.shutdown()


if __name__ == "__main__":
    os.environ.update(ENVIRONMENT)
    for folder in sys.argv[2:]:
        record(folder, json.loads(sys.argv[1]))
