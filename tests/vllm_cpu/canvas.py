"""Denoise with real vLLM on a CPU: `python canvas.py FOLDER TOKENS`.

The folder gets a `seen.safetensors`: the first noisy canvas, and the final states that it led to.
"""

import json
import os
import sys

from decode import ENVIRONMENT


def record(folder, tokens):
    import plugin
    from safetensors.torch import save_file
    from vllm import LLM, SamplingParams

    plugin.register()
    llm, ids, states = LLM(folder, language_model_only=True), [], []

    def watch(model):
        model.model.embed_tokens.register_forward_hook(lambda _, x, __: ids.append(x[0].clone()))
        model.register_forward_hook(lambda _, __, out: states.append(out.clone()))

    llm.apply_model(watch)
    llm.generate({"prompt_token_ids": tokens}, SamplingParams(max_tokens=4), use_tqdm=False)
    save_file({"canvas": ids[1], "states": states[1]}, f"{folder}/seen.safetensors")


if __name__ == "__main__":
    os.environ.update(ENVIRONMENT, TORCHDYNAMO_DISABLE="1")
    record(sys.argv[1], json.loads(sys.argv[2]))
