"""One pass of the target: its own transformers class, on the engine's kernels and cache."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel

from paceline.seqpack import InputError
from paceline.specdecode.cache import Span, cache_shape
from paceline.specdecode.compilation import compile_for_all_sizes
from paceline.specdecode.kernels import ops
from paceline.specdecode.linear import with_kernels

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")


def check_supported(config: PreTrainedConfig) -> None:
    """Refuse a model family that the engine has not been checked against."""
    if config.model_type not in MODEL_TYPES:
        raise InputError(
            f"{config.name_or_path} is a {config.model_type} model. "
            f"Paceline runs these model types: {', '.join(MODEL_TYPES)}."
        )


class Pass(NamedTuple):
    final: Tensor  # [sequences, length, width], what the head reads
    taps: Tensor  # [sequences, length, taps, width]


def _attend(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: None, **options: Any
) -> tuple[Tensor, None]:
    q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
    cache, places, window = options["cache"], options["places"], options.get("sliding_window")
    return ops.attention(q, k, v, cache, places, options["scaling"], window)[None], None


AttentionInterface.register("paceline", _attend)


@dataclass
class _PassState:
    caches: Sequence[Tensor]
    places: Tensor
    layer_inputs: dict[int, Tensor | None] = field(default_factory=dict)  # the tapped ones


class _Layer(nn.Module):
    """A decoder layer as a function of its weights, so that one compiled copy serves them all."""

    def __init__(self, layer: nn.Module, index: int) -> None:
        super().__init__()
        named = dict(layer.named_parameters()) | dict(layer.named_buffers())
        self.layer, self.index, self.names = layer, index, list(named)
        self.weights = [tensor.detach() for tensor in named.values()]
        self.run: Callable[..., Any] = self.apply_weights

    def apply_weights(
        self, hidden: Tensor, cos: Tensor, sin: Tensor, cache: Tensor, places: Tensor, *ws: Tensor
    ) -> tuple[Tensor]:
        options = {"position_embeddings": (cos, sin), "cache": cache, "places": places}
        weights = dict(zip(self.names, ws, strict=True))
        return (torch.func.functional_call(self.layer, weights, (hidden,), options),)

    def forward(
        self, hidden: Tensor, position_embeddings: Sequence[Tensor], state: _PassState, **_: Any
    ) -> Tensor:
        if self.index in state.layer_inputs:
            state.layer_inputs[self.index] = hidden
        cache = state.caches[self.index]
        return self.run(hidden, *position_embeddings, cache, state.places, *self.weights)[0]


class Target:
    """Runs spans of tokens as one flat row, so that a layer has a single dimension that varies."""

    def __init__(
        self, model: PreTrainedModel, device: torch.device, dtype: torch.dtype, compiled: bool
    ) -> None:
        check_supported(model.config)
        model = with_kernels(model, device, dtype)
        model.config._attn_implementation = "paceline"
        self.config, self.device, self.dtype = model.config, device, dtype
        self.body: Any = model.base_model
        self.embedding, self.head = model.get_input_embeddings(), model.get_output_embeddings()
        self.layers = [
            _Layer(m, i) for i, m in enumerate(self.body.get_submodule("layers").children())
        ]
        self.body.layers = nn.ModuleList(self.layers)
        if compiled:
            self._compile()

    def embed(self, tokens: Tensor) -> Tensor:
        return self.embedding(tokens).to(self.dtype)

    def __call__(
        self, tokens: Tensor, span: Span, caches: Sequence[Tensor], taps: Sequence[int]
    ) -> Pass:
        """Run `tokens[sequences, length]`, and add their keys and values to each layer's cache."""
        state = _PassState(caches, span.places, dict.fromkeys(taps))
        final = self.body(
            inputs_embeds=self.embed(tokens.reshape(1, -1)),
            position_ids=span.positions[None],
            use_cache=False,
            state=state,
        ).last_hidden_state
        inputs: Any = list(state.layer_inputs.values())
        tapped = torch.stack(inputs, 2) if taps else final[:, :, None][:, :, :0]
        return Pass(final[0].unflatten(0, tokens.shape), tapped[0].unflatten(0, tokens.shape))

    @torch.no_grad()
    def _compile(self) -> None:
        # Every free size differs from the others, or the compiler would tie them together.
        span = Span.at([(0, 0), (1, 0), (2, 0)], length=2, device=self.device)
        hidden = self.embed(span.positions[None])
        rotation = self.body.rotary_emb(hidden, span.positions[None])
        cache = hidden.new_zeros(cache_shape(self.config, slots=5, length=1)[1:])
        inputs, free = [hidden, *rotation, cache, span.places], [(1,), (1,), (1,), (1, 3), (0,)]

        kinds = getattr(self.config, "layer_types", None) or [""] * len(self.layers)
        compiled: dict[tuple[Any, ...], Callable[..., Any]] = {}
        for layer, kind in zip(self.layers, kinds, strict=True):
            key = kind, *((weight.shape, weight.dtype) for weight in layer.weights)
            if key not in compiled:
                compiled[key] = compile_for_all_sizes(
                    layer.apply_weights, inputs + layer.weights, free + [()] * len(layer.weights)
                )
            layer.run = compiled[key]
