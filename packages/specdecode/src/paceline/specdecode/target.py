"""One pass of the target: its own transformers class, on the engine's kernels and cache."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel

from paceline.quant import as_cached
from paceline.seqpack import InputError
from paceline.specdecode.cache import Span, example_inputs
from paceline.specdecode.compilation import Compilable
from paceline.specdecode.kernels import ops
from paceline.specdecode.linear import with_kernels

_COMPILED_TYPES = ("llama", "mistral", "qwen2", "qwen3")
# Their layers route to experts, or hand keys on to later ones, so they run as they are.
_MODEL_TYPES = (*_COMPILED_TYPES, "qwen3_moe", "gemma4", "gemma4_text")
_MOST_KINDS = 2  # Layers that are partly in floats make many kinds, each as slow to compile.


def check_supported(config: PreTrainedConfig) -> None:
    """Refuse a model family that the engine has not been checked against."""
    if config.model_type not in _MODEL_TYPES:
        raise InputError(
            f"{config.name_or_path} is a {config.model_type} model. "
            f"Paceline runs these model types: {', '.join(_MODEL_TYPES)}."
        )
    if (rope := config.get_text_config().rope_parameters.get("rope_type")) in (
        "dynamic",
        "longrope",
    ):
        raise InputError(
            f"{config.name_or_path} has {rope} rotary scaling, which changes with a pass's length, "
            "so a draft would change its output. Use a model with fixed scaling, such as yarn."
        )


class Pass(NamedTuple):
    final: Tensor  # [sequences, length, width], what the head reads
    taps: Tensor  # [sequences, length, taps, width]


def _attend(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: None, **options: Any
) -> tuple[Tensor, None]:
    q, k, v = (x[0].transpose(0, 1) for x in (q, *as_cached(module, k, v)))
    cache, places, window = options["cache"], options["places"], options.get("sliding_window")
    return ops.attention(q, k, v, cache, places, options["scaling"], window)[None], None


AttentionInterface.register("paceline", _attend)


@dataclass
class _PassState:
    caches: Sequence[Tensor]
    places: Tensor
    tapped: dict[int, Tensor | None] = field(default_factory=dict)


class _TensorsOnly(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(
        self, hidden: Tensor, cos: Tensor, sin: Tensor, cache: Tensor, places: Tensor
    ) -> tuple[Tensor]:
        return (self.layer(hidden, position_embeddings=(cos, sin), cache=cache, places=places),)


class _Layer(nn.Module):
    """Takes a decoder layer's place in the model, and gives it its part of the cache."""

    def __init__(self, layer: nn.Module, index: int) -> None:
        super().__init__()
        self.layer, self.run, self.index = layer, Compilable(_TensorsOnly(layer)), index

    def forward(self, hidden: Tensor, *others: Any, state: _PassState, **options: Any) -> Tensor:
        if not self.index and 0 in state.tapped:
            state.tapped[0] = hidden
        cache, places = state.caches[self.index], state.places
        if self.run.compiled:
            hidden = self.run(hidden, *options["position_embeddings"], cache, places)[0]
        else:
            hidden = self.layer(hidden, *others, **options, cache=cache, places=places)
        if self.index + 1 in state.tapped:
            state.tapped[self.index + 1] = hidden
        return hidden


class Target:
    """Runs spans of tokens as one flat row, so that a layer has a single dimension that varies."""

    def __init__(
        self, model: PreTrainedModel, device: torch.device, dtype: torch.dtype, compiled: bool
    ) -> None:
        check_supported(model.config)
        ends = nn.ModuleList([model.get_decoder(), model.get_output_embeddings()])
        parts: Any = with_kernels(ends, device, dtype)
        self.body: Any = parts[0]
        self.body.config._attn_implementation = "paceline"
        self.config, self.device, self.dtype = self.body.config, device, dtype
        self.head, self.embedding = parts[1], self.body.embed_tokens.weight
        for module in self.body.modules():
            if isinstance(module, nn.Embedding):  # It keeps its stored dtype.
                module.register_forward_hook(lambda _, tokens, rows: rows.to(dtype))
        self.layers = [_Layer(layer, index) for index, layer in enumerate(self.body.layers)]
        self.body.layers = nn.ModuleList(self.layers)
        if compiled and self.config.model_type in _COMPILED_TYPES:
            self._compile()

    def logits(self, final: Tensor) -> Tensor:
        logits = self.head(final).float()
        if cap := getattr(self.config, "final_logit_softcapping", None):
            return logits.div_(cap).tanh_().mul_(cap)
        return logits

    def __call__(
        self, tokens: Tensor, span: Span, caches: Sequence[Tensor], taps: Sequence[int]
    ) -> Pass:
        """Run `tokens[sequences, length]`, and add their keys and values to each layer's cache."""
        state = _PassState(caches, span.places, dict.fromkeys(taps))
        final = self.body(
            input_ids=tokens.reshape(1, -1),
            position_ids=span.positions[None],
            use_cache=False,
            state=state,
        ).last_hidden_state
        inputs: Any = list(state.tapped.values())
        tapped = torch.stack(inputs, 2) if taps else final[:, :, None][:, :, :0]
        return Pass(final[0].unflatten(0, tokens.shape), tapped[0].unflatten(0, tokens.shape))

    def _compile(self) -> None:
        """Compile one layer of each common kind, for all the layers of that kind."""
        positions, cached = example_inputs(self.config, self.device, self.dtype)
        hidden = self.body.embed_tokens(torch.zeros_like(positions)[None])
        rows = [(x, [1]) for x in (hidden, *self.body.rotary_emb(hidden, positions[None]))]
        kinds = getattr(self.config, "layer_types", None) or [""] * len(self.layers)
        alike: dict[tuple[Any, ...], list[Compilable]] = {}
        for layer, kind in zip(self.layers, kinds, strict=True):
            key = kind, *((weight.shape, weight.dtype) for weight in layer.run.weights)
            alike.setdefault(key, []).append(layer.run)
        for first, *others in sorted(alike.values(), key=len, reverse=True)[:_MOST_KINDS]:
            first.compile(*rows, *cached)
            for other in others:
                other.compiled = first.compiled
