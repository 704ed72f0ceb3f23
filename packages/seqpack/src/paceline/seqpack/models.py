"""Running a transformers model on a packed batch, with no sequence seeing another."""

from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from paceline.seqpack.attention import packed_attention
from paceline.seqpack.batch import PackedBatch
from paceline.seqpack.errors import InputError
from paceline.seqpack.recomputing import recomputing_pointwise

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

_IMPLEMENTATION = "paceline_packed"
_PLAIN_LAYERS = {"full_attention", "sliding_attention"}


def packing_obstacle(model: "PreTrainedModel") -> str | None:
    """Why sequences that share a row would not get the results that they get alone, if so."""
    config, decoder = model.config.get_text_config(), model.get_decoder()
    implementation = config._attn_implementation or "eager"
    others = sorted(set(getattr(config, "layer_types", None) or ()) - _PLAIN_LAYERS)
    if model._is_stateful or any(isinstance(m, nn.Conv1d) for m in decoder.modules()):
        return "its recurrent or convolutional layers carry state from one sequence to the next"
    if others:
        return f"its {others[0]} layers do not know where a sequence starts"
    if any(kind in str(getattr(config, "rope_parameters", "")) for kind in ("dynamic", "longrope")):
        return "its rotary frequencies depend on the longest sequence in the row"
    if not (model._supports_attention_backend and model._supports_flash_attn):
        return "its attention cannot be told where a sequence starts"
    if implementation == "eager":
        return "it runs eager attention, not SDPA, FlexAttention or FlashAttention"
    return None


def prepare_for_packing(model: "PreTrainedModel") -> None:
    """Refuse a model that packing would change, and have SDPA take a packed row piece by piece.

    Calls that are not packed, such as `generate`, run as before.
    """
    from transformers import AttentionInterface, AttentionMaskInterface

    if obstacle := packing_obstacle(model):
        raise InputError(f"This {model.config.model_type} model cannot be packed: {obstacle}.")
    if model.config.get_text_config()._attn_implementation == "sdpa":
        AttentionInterface.register(_IMPLEMENTATION, _attention)
        AttentionMaskInterface.register(_IMPLEMENTATION, _mask)
        model.get_decoder().set_attn_implementation(_IMPLEMENTATION)


def model_inputs(config: "PreTrainedConfig", batch: PackedBatch) -> dict[str, Any]:
    """The arguments that run `batch` on a model that `prepare_for_packing` has seen."""
    inputs = batch.for_transformers()
    if config.get_text_config()._attn_implementation == _IMPLEMENTATION:
        # An empty mask tells `_mask` that the row is packed. With none, transformers would wait for
        # the device to look for boundaries itself.
        inputs["attention_mask"] = batch.input_ids.new_empty(1, 0, dtype=torch.bool)
        inputs["packed_lengths"] = batch.lengths
    return inputs


def final_states(model: "PreTrainedModel", batch: PackedBatch) -> Tensor:
    """What the model's head reads at each token, as `[tokens, width]`.

    Shared prefixes run once. A model that cannot be packed runs each sequence alone. A model
    that is not transformers' has a `final_states(batch)` of its own.
    """
    if own := getattr(model, "final_states", None):
        return own(batch)
    decoder = model.get_decoder()
    if packing_obstacle(model):
        alone = batch.input_ids[None].split(list(batch.lengths), 1)
        return torch.cat([decoder(input_ids=ids, use_cache=False)[0][0] for ids in alone])
    prepare_for_packing(model)
    inputs = model_inputs(model.config, batch)
    if batch.prefixes is None or "packed_lengths" not in inputs:
        return decoder(**inputs)[0][0]
    distinct, source = batch.prefixes
    inputs |= {name: inputs[name][:, distinct] for name in ("input_ids", "position_ids")}
    return _rows(decoder(**inputs, packed_prefixes=batch.prefixes)[0][0], source)


def training_states(model: "PreTrainedModel", batch: PackedBatch) -> Tensor:
    """`final_states`, with little kept for the backward pass."""
    with nullcontext() if model.is_activation_checkpointing else recomputing_pointwise():
        return final_states(model, batch)


def scoring_states(model: "PreTrainedModel", batch: PackedBatch) -> Tensor:
    """Those that predict the scored tokens."""
    return training_states(model, batch)[batch.scored - 1]


def _rows(states: Tensor, index: Tensor) -> Tensor:
    """`states[index]`. Its gradient is added up in a fixed order, on a CPU and on a GPU."""
    return states[index] if states.is_cuda else states.index_select(0, index)


def _mask(**options: Any) -> Tensor | None:
    """For a packed row, an empty tensor as wide as the window of the layers that will get it."""
    from transformers.masking_utils import sdpa_mask

    if options["kv_length"]:
        return sdpa_mask(**options)
    if options.get("use_vmap"):  # The model has added a rule of its own.
        raise _not_plain(options["config"].model_type)
    return options["attention_mask"].new_empty(0, 0, 0, options.get("local_size") or 0)


def _not_plain(name: str) -> InputError:
    return InputError(f"{name} cannot be packed: it is not plain causal attention over the row.")


def _attention(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """transformers' attention interface: `[1, heads, tokens, size]` in, tokens before heads out."""
    if mask is None or mask.numel():
        from transformers.integrations.sdpa_attention import sdpa_attention_forward

        if "packed_lengths" in options:
            raise _not_plain(type(module).__name__)
        return sdpa_attention_forward(module, q, k, v, mask, **options)
    extras = any(options.get(name) is not None for name in ("softcap", "s_aux", "position_bias"))
    if extras or "packed_lengths" not in options or not getattr(module, "is_causal", True):
        raise _not_plain(type(module).__name__)
    q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
    if prefixes := options.get("packed_prefixes"):  # Attention alone needs whole sequences.
        q, k, v = (_rows(x, prefixes.source) for x in (q, k, v))
    out = packed_attention(
        q,
        k,
        v,
        options["packed_lengths"],
        scale=options.get("scaling"),
        window=mask.shape[-1] or None,
        dropout=options.get("dropout") or 0.0,
        offsets=(options["cu_seq_lens_q"], options["max_length_q"]),
    )
    return (_rows(out, prefixes.distinct) if prefixes else out)[None], None
