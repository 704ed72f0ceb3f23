"""GPTQ or AWQ by llm-compressor, in its own environment. `quant_quality.py` runs this.

python llmcompressor_run.py MODEL gptq|awq|awq-minmax int4|nvfp4 GROUP TOKENS.json OUT
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from compressed_tensors.quantization import preset_name_to_scheme
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.modifiers.transform.awq import AWQModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

# Its scale searches that weigh each column by its activations.
_SCHEMES = {"int4": ("W4A16", "imatrix_mse"), "nvfp4": ("NVFP4", "nvfp4_expanded_imatrix")}


def main(name: str, method: str, format: str, group: str, tokens: str, out: str) -> None:
    preset, observer = _SCHEMES[format]
    scheme: Any = preset_name_to_scheme(preset, ["Linear"])
    if method == "awq-minmax":  # Its default, which spares AWQ a search within its own search.
        observer = scheme.weights.observer
    scheme.weights = scheme.weights.model_copy(
        update={"group_size": int(group), "observer": observer}
    )
    options = {"config_groups": {"group_0": scheme}, "ignore": ["lm_head"]}
    if method == "gptq":
        recipe = [GPTQModifier(actorder="static", **options)]
    else:
        if not torch.cuda.is_available():  # Its AWQ pins memory, which needs a GPU.
            torch.Tensor.pin_memory = lambda self, *_: self  # type: ignore
        recipe = [AWQModifier(), QuantizationModifier(**options)]
    rows = json.loads(Path(tokens).read_bytes())
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    oneshot(
        model=model,
        processor=AutoTokenizer.from_pretrained(name),
        dataset=Dataset.from_list([{"input_ids": r, "attention_mask": [1] * len(r)} for r in rows]),
        recipe=recipe,
        num_calibration_samples=len(rows),
    )
    model.save_pretrained(out, save_compressed=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
