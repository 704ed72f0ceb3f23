"""How the tests run vLLM."""

ENVIRONMENT = {
    # Otherwise vLLM contacts an outside address to learn its own, and sends usage statistics.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    # One worker on the CPU, where the stand-ins are.
    "VLLM_TARGET_DEVICE": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "TRITON_INTERPRET": "1",
    "OMP_NUM_THREADS": "1",
}
ARGUMENTS = {
    "dtype": "float32",
    "enforce_eager": True,
    "enable_sleep_mode": False,  # A CPU refuses it, and passes over a call to sleep.
    "max_num_seqs": 8,
    "kv_cache_memory_bytes": 2**29,
}
