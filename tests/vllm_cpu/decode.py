"""Decode with real vLLM on a CPU: `python decode.py REQUEST.json RESULT.json`.

vLLM keeps global state, so each run needs a process of its own.
"""

import json
import os
import sys
from pathlib import Path

from settings import ENVIRONMENT


def start(model, speculative_config=None):
    import plugin
    from vllm import LLM

    plugin.register()
    return LLM(model, speculative_config=speculative_config, disable_log_stats=False)


def decode(model, speculative_config, prompts, max_tokens):
    os.environ.update(ENVIRONMENT)
    from vllm import SamplingParams

    llm = start(model, speculative_config)
    greedy = SamplingParams(temperature=0, max_tokens=max_tokens)
    outputs = llm.generate([{"prompt_token_ids": p} for p in prompts], greedy, use_tqdm=False)
    metrics = {m.name.removeprefix("vllm:spec_decode_num_"): m for m in llm.get_metrics()}
    return {
        "token_ids": [list(output.outputs[0].token_ids) for output in outputs],
        "passes": metrics["drafts"].value,
        "accepted_by_position": metrics["accepted_tokens_per_pos"].values,
    }


if __name__ == "__main__":
    request, result = map(Path, sys.argv[1:])
    result.write_text(json.dumps(decode(**json.loads(request.read_text()))))
