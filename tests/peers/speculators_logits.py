"""Run in speculators' own environment: `python speculators_logits.py FOLDER`.

For each method, it loads `FOLDER/METHOD/paceline`, writes a draft of its own to
`FOLDER/METHOD/speculators`, and leaves the logits of its training pass beside each.
"""

import importlib
import sys
from pathlib import Path
from unittest.mock import patch

import torch
from safetensors.torch import load_file, save_file
from speculators import SpeculatorModel, SpeculatorModelConfig
from speculators.losses import resolve_loss_config
from speculators.losses.eager import tv_loss
from speculators.models.eagle3.data import shift_batch
from transformers import Qwen3Config


def theirs(method, folder, like):
    """Two layers, and speculators' defaults where they differ from Paceline's."""
    sizes = like.config.transformer_layer_config
    names = "vocab_size", "hidden_size", "num_attention_heads", "rope_parameters"
    layer = Qwen3Config(
        **{name: getattr(sizes, name) for name in names},
        intermediate_size=96,
        num_hidden_layers=2,
        num_key_value_heads=2,
        head_dim=32,
    )
    reduced = method != "dflash"
    model = type(like).from_training_args(
        layer,
        *((like.t2d, like.d2t) if reduced else ()),
        verifier_name_or_path=str(folder / "target"),
        draft_vocab_size=len(like.d2t) if reduced else sizes.vocab_size,
        target_layer_ids=[0, 1, 3],
        draft_attn_impl="sdpa",
        norm_before_residual=True,
        norm_before_fc=True,
        ttt_steps=3,
        block_size=5,
        mask_token_id=9,
    )
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    return model


def logits(method, model, inputs):
    """`[guess, start, vocabulary]`, for drafts that start at tokens 1, 2 and so on."""
    ids, states = inputs["ids"], inputs["states"]
    batch = {
        "input_ids": ids,
        "hidden_states": states[:, list(model.target_layer_ids)].flatten(1),
        "verifier_last_hidden_states": states[:, -1],
        "loss_mask": torch.arange(len(ids)) > 0,
        "position_ids": torch.arange(len(ids)),
        "lengths": torch.tensor([len(ids)]),
    }
    options = {"loss_config": resolve_loss_config("kl_div", "eager")}
    if method == "eagle3":
        batch = shift_batch(batch)
    else:
        options["max_anchors"] = len(ids) - 1 - model.block_size
    if method == "dspark":
        options["tv_loss_fn"] = tv_loss
    del batch["lengths"]
    batch["document_ids"] = torch.zeros_like(batch["input_ids"])
    core = importlib.import_module(f"speculators.models.{method}.core")
    with patch.object(core, "compute_metrics", wraps=core.compute_metrics) as scoring:
        model(**{name: tensor[None] for name, tensor in batch.items()}, **options)
    found = torch.cat([call.args[0] for call in scoring.call_args_list])
    if method == "eagle3":
        return found
    return found.view(-1, model.block_size, found.shape[-1]).transpose(0, 1)[method == "dflash" :]


@torch.no_grad()
def main(folder):
    torch.manual_seed(0)
    inputs = load_file(folder / "inputs.safetensors")
    for method in ("eagle3", "dflash", "dspark"):
        config = SpeculatorModelConfig.from_pretrained(folder / method / "paceline")
        config.transformer_layer_config._attn_implementation = "sdpa"
        ours = SpeculatorModel.from_pretrained(folder / method / "paceline", config=config)
        own = theirs(method, folder, ours)
        own.save_pretrained(folder / method / "speculators")
        for writer, model in (("paceline", ours), ("speculators", own)):
            found = {"logits": logits(method, model.eval(), inputs).contiguous()}
            save_file(found, folder / method / f"{writer}.safetensors")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
