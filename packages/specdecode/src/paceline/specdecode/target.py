"""One pass of the target: its own transformers class, on the engine's kernels and cache."""

from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from paceline.quant import as_cached
from paceline.specdecode.cache import Span, example_inputs
from paceline.specdecode.compilation import Compilable, Compiler
from paceline.specdecode.families import COMPILED_TYPES, check_supported
from paceline.specdecode.kernels import ops
from paceline.specdecode.layers import PassState, Plain, Run, TensorsOnly
from paceline.specdecode.linear import with_kernels
from paceline.specdecode.sharing import get_target_lm_head

_MOST_KINDS = 2  # Layers that are partly in floats make many kinds, each as slow to compile.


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


class Target:
    """Runs spans of tokens as one flat row, so that a layer has a single dimension that varies."""

    def __init__(
        self,
        model: PreTrainedModel,
        device: torch.device,
        dtype: torch.dtype,
        compiler: Compiler | None,
    ) -> None:
        check_supported(model.config)
        ends = nn.ModuleList([model.get_decoder(), model.get_output_embeddings()])
        parts: Any = with_kernels(ends, device, dtype)
        self.body: Any = parts[0]
        self.body.config._attn_implementation = "paceline"
        self.config, self.device, self.dtype = self.body.config, device, dtype
        self.head = parts[1]
        self.stored_head: Any = get_target_lm_head(model, model.get_decoder())  # for a draft
        for module in self.body.modules():
            if isinstance(module, nn.Embedding):  # It keeps its stored dtype.
                module.register_forward_hook(lambda _, tokens, rows: rows.to(dtype))
        compiles = compiler is not None and self.config.model_type in COMPILED_TYPES
        self.capturable = compiles and device.type == "cuda"  # Routing to experts waits for it.
        if compiler and compiles:
            self.body.layers = nn.ModuleList(self._compiled(compiler))
        else:
            self.body.layers = nn.ModuleList(Plain(x, i) for i, x in enumerate(self.body.layers))

    def logits(self, final: Tensor) -> Tensor:
        logits = self.head(final).float()
        if cap := getattr(self.config, "final_logit_softcapping", None):
            return logits.div_(cap).tanh_().mul_(cap)
        return logits

    def __call__(
        self, tokens: Tensor, span: Span, caches: Sequence[Tensor], taps: Sequence[int]
    ) -> Pass:
        """Run `tokens[sequences, length]`, and add their keys and values to each layer's cache."""
        state = PassState(caches, span.places, dict.fromkeys(taps))
        final = self.body(
            input_ids=tokens.reshape(1, -1),
            position_ids=span.positions[None],
            use_cache=False,
            state=state,
        ).last_hidden_state
        inputs: Any = list(state.tapped.values())
        tapped = torch.stack(inputs, 2) if taps else final[:, :, None][:, :, :0]
        return Pass(final[0].unflatten(0, tokens.shape), tapped[0].unflatten(0, tokens.shape))

    def _compiled(self, compiler: Compiler) -> list[Run]:
        """Compile one layer of each common kind, for all the layers of that kind."""
        positions, cached = example_inputs(self.config, self.device, self.dtype)
        hidden = self.body.embed_tokens(torch.zeros_like(positions)[None])
        rows = [(x, [1]) for x in (hidden, *self.body.rotary_emb(hidden, positions[None]))]
        layers = [Compilable(TensorsOnly(layer)) for layer in self.body.layers]
        types = getattr(self.config, "layer_types", None) or [""] * len(layers)
        kinds = [(name, layer.layout) for name, layer in zip(types, layers, strict=True)]
        common = dict(Counter(kinds).most_common(_MOST_KINDS))
        for layer, kind in zip(layers, kinds, strict=True):
            if kind in common:
                compiler.compile(layer, kind[0], *rows, *cached)
        runs = (list(run) for _, run in groupby(range(len(layers)), kinds.__getitem__))
        return [Run(layers[run[0] : run[-1] + 1], run[0]) for run in runs]
