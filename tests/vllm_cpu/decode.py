"""Decode with real vLLM on a CPU: `python decode.py REQUEST.json RESULT.json`.

vLLM keeps global state, so each run needs a process of its own.
"""

import json
import os
import sys
from pathlib import Path

ENVIRONMENT = {
    # Otherwise vLLM contacts an outside address to learn its own, and sends usage statistics.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    # One process on the CPU, where the stand-ins are.
    "VLLM_TARGET_DEVICE": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "TRITON_INTERPRET": "1",
    "OMP_NUM_THREADS": "1",
}


def start(model, speculative_config=None):
    import stand_ins
    from vllm import LLM

    stand_ins.install()
    return LLM(
        model,
        speculative_config=speculative_config,
        dtype="float32",
        enforce_eager=True,
        disable_log_stats=False,
        max_model_len=512,
        max_num_seqs=8,
        kv_cache_memory_bytes=2**29,
        kernel_config={"enable_jit_warmup": False},
    )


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
