"""A draft's `config.json`, read as vLLM reads it."""

from dataclasses import fields
from operator import index
from typing import Any

from transformers import PreTrainedConfig

from paceline.draft.config import (
    LAYER_FIELDS,
    BlockConfig,
    DraftConfig,
    Eagle3Config,
    default_taps,
    imposed_window,
    layer_config,
    layer_like,
)
from paceline.seqpack import InputError

ROTARY_KEY = "trained_rope_parameters"  # Paceline's own, to tell a later change from a choice
_ARCHITECTURES = {
    "eagle3": "Eagle3DraftModel",
    "dflash": "DFlashDraftModel",
    "dspark": "DSparkDraftModel",
}
# Configs of one flat level, with whether each has q/k norms.
_FLAT_EAGLE3 = {
    "LlamaForCausalLMEagle3": False,
    "Eagle3LlamaForCausalLM": False,
    "Eagle3Qwen3ForCausalLM": True,
}
_NESTED = ("layer_ids", "norm_before_fc", "use_aux_hidden_state")
_MARKOV = ("markov_rank", "enable_confidence_head", "confidence_head_with_markov")
# Any other value of these changes what a checkpoint computes.
_ONLY = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "is_neox_style": True,
    "use_aux_hidden_state": True,
    "markov_head_type": "vanilla",
}


def rotary_pair(config: DraftConfig, target: PreTrainedConfig) -> dict[str, Any]:
    return {"draft": config.layer.rope_parameters, "target": layer_like(target).rope_parameters}


def describe(
    config: DraftConfig, verifier: str, target: PreTrainedConfig, speculative_tokens: int
) -> dict[str, Any]:
    """The speculators format. Every switch is written out, since readers differ on defaults."""
    layer = {name: getattr(config.layer, name) for name in LAYER_FIELDS} | {
        "model_type": "qwen3" if config.qk_norm else "llama",
        "hidden_act": "silu",
        "num_aux_hidden_states": len(config.taps),
        # vLLM has no rotation for a position past this, whatever length the draft trained at.
        "max_position_embeddings": target.get_text_config().max_position_embeddings,
    }
    if window := max(window or 0 for window in config.windows):
        kinds = ["sliding_attention" if window else "full_attention" for window in config.windows]
        layer |= {"layer_types": kinds, "sliding_window": window, "use_sliding_window": True}
    if isinstance(config, BlockConfig) and (config := config.as_served()).sliding_window_non_causal:
        layer["is_causal"] = False  # For DSpark, vLLM reads only this.
    own = {field.name for field in fields(config)} - {field.name for field in fields(DraftConfig)}
    own -= set(_MARKOV if config.method == "dflash" else ())
    taps_key = "eagle_" * (config.method == "eagle3") + "aux_hidden_state_layer_ids"
    return {name: getattr(config, name) for name in sorted(own)} | {
        "speculators_model_type": config.method,
        "architectures": [_ARCHITECTURES[config.method]],
        "draft_vocab_size": config.draft_vocab_size,
        taps_key: config.taps,
        "transformer_layer_config": layer,
        ROTARY_KEY: rotary_pair(config, target),
        "speculators_config": {
            "algorithm": config.method,
            "default_proposal_method": "greedy",
            "proposal_methods": [
                {"proposal_type": "greedy", "speculative_tokens": speculative_tokens}
            ],
            "verifier": {"name_or_path": verifier, "architectures": target.architectures or []},
        },
    }


def interpret(description: dict[str, Any], target: PreTrainedConfig | None) -> DraftConfig:
    """`target` supplies what a checkpoint leaves to its server."""
    flat = "speculators_model_type" not in description
    method = description.get("speculators_model_type", "eagle3")
    kind = (description.get("architectures") or [None])[0]
    if kind not in _FLAT_EAGLE3 if flat else method not in _ARCHITECTURES:
        raise InputError(
            f"It holds a {kind if flat else method} model. Paceline reads the speculators format "
            f"({', '.join(_ARCHITECTURES)}) and LlamaForCausalLMEagle3."
        )
    layer = description if flat else description["transformer_layer_config"]
    nested = layer.get("eagle_config") or {}  # vLLM reads these keys there, and no others.
    settings = layer | description | {key: nested[key] for key in _NESTED if key in nested}
    allowed = _ONLY | {"target_hidden_size": layer["hidden_size"], "is_causal": method == "eagle3"}
    for name, only in allowed.items():
        if settings.get(name) not in (None, only):
            raise InputError(f"Its {name} is {settings[name]}. Paceline runs drafts with {only}.")

    sizes = {key: layer.get(key) for key in (*LAYER_FIELDS, "rope_theta", "rope_scaling")}
    sizes["num_key_value_heads"] = sizes["num_key_value_heads"] or layer["num_attention_heads"]
    sizes["partial_rotary_factor"] = layer.get("partial_rotary_factor")
    shape = layer_config(**{key: value for key, value in sizes.items() if value is not None})
    kinds = layer.get("layer_types") or ["full_attention"] * shape.num_hidden_layers
    otherwise = imposed_window(target) if target else None
    shared: dict[str, Any] = {
        "method": method,
        "layer": shape,
        "windows": tuple(
            layer["sliding_window"] if kind == "sliding_attention" else otherwise
            for kind in kinds[: shape.num_hidden_layers]
        ),
        "draft_vocab_size": index(description.get("draft_vocab_size") or shape.vocab_size),
    }
    if method == "eagle3":
        return Eagle3Config(
            **shared,
            qk_norm=_FLAT_EAGLE3[kind] if flat else layer.get("model_type") == "qwen3",
            taps=_eagle3_taps(settings, target),
            norm_before_residual=description.get("norm_before_residual", not flat),
            norm_before_fc=bool(settings.get("norm_before_fc")),
            fc_norm=bool(settings.get("fc_norm")),
            norm_output=bool(settings.get("norm_output")),
        )
    return BlockConfig(
        **shared,
        qk_norm=True,
        taps=tuple(sorted(map(index, description["aux_hidden_state_layer_ids"]))),
        block_size=index(description["block_size"]),
        mask_token_id=index(description["mask_token_id"]),
        sample_from_anchor=description.get("sample_from_anchor", False),
        sliding_window_non_causal=layer.get("is_causal") is False
        or description.get("sliding_window_non_causal", method == "dflash"),
        **{key: description[key] for key in _MARKOV if method == "dspark" and key in description},
    )


def _eagle3_taps(settings: dict[str, Any], target: PreTrainedConfig | None) -> tuple[int, ...]:
    if taps := settings.get("eagle_aux_hidden_state_layer_ids") or settings.get("layer_ids"):
        return tuple(sorted(map(index, taps)))
    if target is None:
        raise InputError("It names no eagle_aux_hidden_state_layer_ids. Load it with its target.")
    return default_taps(target.get_text_config().num_hidden_layers)
