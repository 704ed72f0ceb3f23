"""How far a quantized model's predictions are from the original's."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from transformers import PreTrainedModel

from paceline.seqpack import Example, Head, linear_kl


@dataclass(frozen=True)
class Divergence:
    kl: float  # mean KL(original || quantized), in nats a token
    top1_agreement: float
    tokens: int
    kl_by_example: list[float]


@torch.no_grad()
def measure_divergence(original: PreTrainedModel, examples: Iterable[Example]) -> Divergence:
    """Compare predictions of each example's masked tokens, and of the token after its end.

    `features["final"]` holds what the quantized model's head read at each token, so the figure is
    that of whichever engine produced it. Heads are not quantized, so the original's serves both.
    """
    head = Head.of(original)
    head = replace(head, weight=head.weight.float())
    sums, counts, agreed = [], [], 0
    for example in examples:
        rows = F.pad(example.loss_mask[1:], (0, 1), value=True).nonzero()[:, 0]
        tokens = example.input_ids[None].to(original.device)
        reference = original.get_decoder()(input_ids=tokens, use_cache=False)[0][0, rows].float()
        states = example.features["final"][rows].to(reference)
        kl, agrees = linear_kl(states, head, reference, head)
        sums.append(float(kl))
        counts.append(len(rows))
        agreed += int(agrees.sum())
    by_example = [total / count for total, count in zip(sums, counts, strict=True)]
    return Divergence(sum(sums) / sum(counts), agreed / sum(counts), sum(counts), by_example)
