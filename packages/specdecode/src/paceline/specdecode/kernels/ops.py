"""The kernels as torch operators, which a compiled layer calls and does not look into."""

from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor

from paceline.specdecode.kernels import cpu_attention, cpu_matmul, portable_attention
from paceline.specdecode.kernels.tile import COLUMNS, LANES

# Library's own methods cost a fraction of `custom_op`'s time a call, and a pass makes hundreds.
_library = torch.library.Library("paceline", "DEF")
_library.define("panel_matmul(Tensor x, Tensor panels) -> Tensor")
_library.define("int4_panel_matmul(Tensor x, Tensor panels, Tensor scales) -> Tensor")
_library.define("integer_matmul(Tensor x, Tensor weight, Tensor scale) -> Tensor")
_library.define(
    "attention(Tensor q, Tensor k, Tensor v, Tensor(a!) cache, Tensor places,"
    " float scale, int window, bool causal) -> Tensor"
)


def _integer_matmul(x: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    from paceline.specdecode.kernels import triton_matmul  # Triton exists on Linux only.

    return triton_matmul.matmul(x, weight, scale)


def _attention_kernel(k: Tensor) -> ModuleType:
    if k.is_cuda:
        from paceline.specdecode.kernels import triton_attention

        return triton_attention
    tiled = k.is_cpu and k.dtype == torch.float32 and k.shape[-1] % COLUMNS == 0
    return cpu_attention if tiled else portable_attention


def _attention(
    q: Tensor, k: Tensor, v: Tensor, cache: Tensor, places: Tensor, *sight: float
) -> Tensor:
    kernel = _attention_kernel(k)
    kernel.store(k, v, cache, places)
    return kernel.attend(q, cache, places, *sight)


_library.impl("panel_matmul", cpu_matmul.matmul, "CPU")
_library.impl("int4_panel_matmul", cpu_matmul.int4_matmul, "CPU")
_library.impl("integer_matmul", _integer_matmul, "CompositeExplicitAutograd")
_library.impl("attention", _attention, "CompositeExplicitAutograd")
torch.library.register_fake(
    "paceline::panel_matmul", lambda x, panels: x.new_empty(x.shape[0], panels.shape[0] * LANES)
)
torch.library.register_fake(
    "paceline::integer_matmul", lambda x, weight, scale: x.new_empty(x.shape[0], weight.shape[0])
)
torch.library.register_fake(
    "paceline::int4_panel_matmul",
    lambda x, panels, scales: x.new_empty(x.shape[0], panels.shape[0] * COLUMNS),
)
torch.library.register_fake("paceline::attention", lambda q, *_: q.new_empty(q.shape))

panel_matmul = torch.ops.paceline.panel_matmul.default
int4_panel_matmul = torch.ops.paceline.int4_panel_matmul.default
integer_matmul = torch.ops.paceline.integer_matmul.default
NATIVE: dict[object, Callable[..., Tensor]] = {  # These can go through `native.call` alone.
    panel_matmul: cpu_matmul.matmul,
    int4_panel_matmul: cpu_matmul.int4_matmul,
    torch.ops.paceline.attention.default: _attention,
}


def store(k: Tensor, v: Tensor, cache: Tensor, places: Tensor) -> None:
    """Write `k` and `v`, each `[tokens, heads, size]`: equally many from each sequence in turn.

    `places[sequence]` is its slot in the cache and the position of its first token here.
    `cache` is `[2, slots, kv heads, length, size]`, and starts as zeros.
    """
    _attention_kernel(k).store(k, v, cache, places)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cache: Tensor,
    places: Tensor,
    scale: float,
    window: int | None,
    causal: bool = True,
) -> Tensor:
    """`store`, then attend to the positions that are less than `window` away, or to all.

    Unless `causal`, a query also sees the later tokens of its sequence in this call.
    """
    op = torch.ops.paceline.attention.default
    q, k, v = (x.contiguous() for x in (q, k, v))  # Here, a compiled layer does the copying.
    return op(q, k, v, cache, places, scale, window or 2**31, causal)
