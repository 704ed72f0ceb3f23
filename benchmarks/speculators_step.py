"""speculators' side of `draft_step.py`, which runs it in speculators' own environment."""

import argparse
import json
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from speculators import SpeculatorModelConfig
from speculators.losses import resolve_loss_config
from speculators.models.eagle3 import Eagle3DraftModel
from speculators.models.eagle3.data import shift_batch

from stepping import DEVICE, Tick, now, step_memory

GPU = DEVICE.type == "cuda"
LOSS = resolve_loss_config("kl_div", "fused" if GPU else "eager")  # The fused one needs Triton.


def new_model(folder: Path) -> Any:
    config = SpeculatorModelConfig.from_pretrained(folder / "shape")
    config.transformer_layer_config._attn_implementation = None if GPU else "sdpa"
    model, weights = Eagle3DraftModel(config), load_file(folder / "shape" / "model.safetensors")
    model.load_vocab_mappings(weights.get("t2d"), weights.get("d2t"))
    model.load_verifier_weights()
    model.verifier_norm = torch.nn.Identity()  # The stored states have been through it.
    return model.to(DEVICE, torch.float32)


def packed(stored: dict[str, torch.Tensor], row: list[int], length: int) -> dict[str, torch.Tensor]:
    """As its collator packs. Only a GPU pads to `length`, for its compiled step."""
    samples = []
    for number, item in enumerate(row):
        ids = stored[f"train/{item}/ids"]
        sample = shift_batch(
            {
                "input_ids": ids,
                "hidden_states": stored[f"train/{item}/taps"].flatten(1),
                "verifier_last_hidden_states": stored[f"train/{item}/final"],
                "loss_mask": stored[f"train/{item}/mask"],
                "position_ids": torch.arange(len(ids)),
                "lengths": torch.tensor([len(ids)]),
            }
        )
        samples.append(sample | {"document_ids": torch.full((int(sample.pop("lengths")),), number)})
    batch = {}
    for name in samples[0].keys() - {"lengths"}:
        x = torch.cat([sample[name] for sample in samples])
        if GPU:
            x = torch.cat(
                [x, x.new_full((length - len(x), *x.shape[1:]), -(name == "document_ids"))]
            )
        batch[name] = (x.float() if x.is_floating_point() and not GPU else x)[None].to(DEVICE)
    return batch


def main(folder: Path, seconds: float | None) -> dict[str, float]:
    torch.manual_seed(0)
    model, stored = new_model(folder), load_file(folder / "answers.safetensors")
    rows = json.loads((folder / "rows.json").read_text())
    longest = max(sum(len(stored[f"train/{item}/ids"]) for item in row) for row in rows)
    batch_of = partial(packed, stored, length=-(-longest // 128) * 128)
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-3, (0.9, 0.95), fused=True)

    def step(row: list[int]) -> None:
        optimizer.zero_grad()
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=GPU):
            _, loss, _ = model(**batch_of(row), ttt_steps=3, loss_config=LOSS)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()

    if seconds:  # On Paceline's schedule.
        started = now()
        for number, row in enumerate(rows, 1):
            if (left := 1 - (now() - started) / seconds) <= 0:
                break
            optimizer.param_groups[0]["lr"] = 1e-3 * min(number / 10, 1) * min(left / 0.7, 1)
            step(row)
        model.save_pretrained(folder / "trained")
        return {}

    def warm_up(tick: Tick) -> None:
        tick()
        for row in rows[: 3 if GPU else 2]:
            step(row)
            tick()

    memory, started = step_memory(warm_up), now()
    for row in rows:
        step(row)
    tokens = sum(int(stored[f"train/{item}/mask"].sum()) for row in rows for item in row)
    return {"tokens_per_second": round(tokens / (now() - started), 1), "step_gb": round(memory, 3)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seconds", type=float)
    print(json.dumps(main(**vars(parser.parse_args()))))
