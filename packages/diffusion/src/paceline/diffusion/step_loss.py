"""Megatron Bridge's loss function, which takes whole logits."""

import logging
import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from paceline.diffusion.variants import check_variant, observed_boost, time_weight

_log = logging.getLogger(__name__)


class NonFiniteLoss(FloatingPointError, RuntimeError):
    """Paceline's loops catch the first of its bases, and callers of Bridge the second."""


@dataclass
class SpikeWatch:
    """A spike is ten times the largest of the first hundred losses."""

    seen: int = 0
    largest: float = 0.0

    def check(self, loss: float) -> None:
        if not math.isfinite(loss):
            return
        if self.seen < 100:
            self.seen, self.largest = self.seen + 1, max(self.largest, abs(loss))
        elif abs(loss) >= 10 * self.largest > 0:
            _log.warning("Loss spike: %.4g, after at most %.4g at the start.", loss, self.largest)


# Bridge's signature has no place for it. It only reports, so it changes no result.
_spikes = SpikeWatch()


def diffusion_loss_function(
    output_tensor: tuple[Any, ...],
    *,
    variant: str,
    vocab_size: int,
    diffusion_weight_clip: float | None = None,
    check_for_nan_in_loss: bool = True,
    check_for_spiky_loss: bool = False,
    decoder_loss_weight: float = 1.0,
    encoder_loss_weight: float = 1.0,
) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """The summed loss, the number of examples, and metrics that are each `[sum, count]`.

    `output_tensor` is `(logits[B, L, K], x0[B, L], xt[B, L], t[B], mask[B, L])`, and may end with
    the encoder's mean next-token loss. Either check waits for the device.
    """
    check_variant(variant)
    logits, x0, xt, t, mask = output_tensor[:5]
    encoder_loss = next(iter(output_tensor[5:]), None)
    logits, mask = logits[..., :vocab_size].float(), mask.float()
    if (boost := observed_boost(variant, t, vocab_size)) is not None:
        logits = logits.scatter_add(
            2, xt[..., None], boost.float()[:, None, None].expand(*xt.shape, 1)
        )
    terms = F.cross_entropy(logits.flatten(0, 1), x0.flatten(), reduction="none").view_as(x0)
    means = (terms * mask).sum(1) / mask.sum(1).clamp(min=1)
    decoder_sum = (time_weight(variant, t, diffusion_weight_clip) * means).sum()

    loss, sums = decoder_loss_weight * decoder_sum, {}
    if encoder_loss is not None:
        sums = {"diffusion loss": decoder_sum, "encoder loss": encoder_loss * len(x0)}
        loss = loss + encoder_loss_weight * sums["encoder loss"]
    if check_for_nan_in_loss and not loss.isfinite():
        raise NonFiniteLoss(f"The diffusion loss is {'NaN' if loss.isnan() else 'Inf'}.")
    if check_for_spiky_loss:
        _spikes.check(loss.item())
    count = loss.new_full((), len(x0), dtype=torch.int)
    named = {"lm loss": loss, **sums}
    return loss, count, {name: torch.stack([x.detach(), count.to(x)]) for name, x in named.items()}
