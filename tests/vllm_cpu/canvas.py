"""Load a DiffusionGemma in real vLLM on a CPU: `python canvas.py FOLDER`.

The folder gets a `loaded.safetensors`, with the weights that vLLM's model then holds.
"""

import os
import sys

from decode import ENVIRONMENT


def load(folder):
    import plugin
    from safetensors.torch import save_file
    from vllm import LLM

    plugin.register()
    llm = LLM(folder, language_model_only=True)
    [weights] = llm.apply_model(lambda model: {k: x.clone() for k, x in model.state_dict().items()})
    print({k: v.shape for k, v in weights.items()})
    save_file(weights, f"{folder}/loaded.safetensors")
    from vllm import SamplingParams

    print(llm.generate({"prompt_token_ids": [5, 6, 7]}, SamplingParams(max_tokens=8)))


if __name__ == "__main__":
    os.environ.update(ENVIRONMENT)
    load(sys.argv[1])
