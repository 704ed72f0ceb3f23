"""Tiny quantized models, and batches for them."""

import torch

import tiny
from paceline import quant
from paceline.seqpack import Example, collate

SIZES = {"intermediate_size": 192, "num_hidden_layers": 2}


def batch(*lengths, seed=0, device="cpu"):
    generator = torch.Generator().manual_seed(seed)
    rows = [torch.randint(256, (n,), generator=generator) for n in lengths or (40, 23, 9)]
    return collate([Example(ids, torch.arange(len(ids)) >= 3) for ids in rows], device)


def original(family="llama", **changes):
    return tiny.target(
        family, **(SIZES if family in (*tiny.FAMILIES, "qwen3_moe") else {}) | changes
    )


def model(format, family="llama", kv_cache=False, keep=(), **changes):
    made = original(family, **changes)
    quant.quantize(made, quant.Scheme(format, kv_cache, keep=keep), [batch()])
    return made


def trained(format, family="llama", **options):
    """Fitted, and with all that distillation learns moved off its start."""
    made = model(format, family, **options)
    quant.fit(made, batch(120, 90, seed=1))
    quant.train_scales(made)
    quant.train_deltas(made, 4)
    with torch.no_grad():
        for parameter in made.parameters():
            if parameter.requires_grad:
                parameter += 0.02 * torch.randn_like(parameter)
    return made.requires_grad_(False)


def record_layers(model, tokens):
    """The input and output of each linear layer in the decoder, by name."""
    seen, hooks = {}, []
    for name, layer in model.named_modules():
        if name.endswith("_proj") and ".experts." not in name:
            note = lambda _, x, y, name=name: seen.update({name: (x[0], y)})  # noqa: E731
            hooks.append(layer.register_forward_hook(note))
    logits = model(tokens).logits
    for hook in hooks:
        hook.remove()
    return seen, logits


def assert_same_outputs(ours, theirs, name):
    """A value on a rounding boundary may fall either way, so a few tokens may differ a little."""
    errors = ((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)).flatten()
    assert errors.median() < 1e-4, name
    assert errors.max() < 0.1, name
