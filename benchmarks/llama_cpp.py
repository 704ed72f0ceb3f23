"""Timing a Llama model in llama.cpp's Q8_0. It needs `llama-bench` on the PATH, and `gguf`."""

import json
import subprocess
from pathlib import Path
from typing import Any

import gguf
import torch


def write_gguf(model: Any, file: Path) -> None:
    """For timing only: it has no tokenizer, and its rotary pairs are in transformers' order."""
    config, writer = model.config, gguf.GGUFWriter(file, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        kind = gguf.GGMLQuantizationType["Q8_0" if weight.ndim == 2 else "F32"]
        stored = gguf.quantize(weight.detach().float().numpy(), kind)
        writer.add_tensor(str(names.get_name(name, [".weight"])), stored, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def tokens_per_second(file: Path, prompt: int, answer: int, runs: int) -> float:
    """New tokens over the whole time, with the faster attention. It is spared any sampling."""
    command = ["llama-bench", "-m", str(file), "-p", "0", "-n", "0", "-pg", f"{prompt},{answer}"]
    command += ["-fa", "0,1", "-t", str(torch.get_num_threads()), "-r", str(runs), "-o", "json"]
    results = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return answer / min(result["avg_ns"] for result in results) * 1e9
