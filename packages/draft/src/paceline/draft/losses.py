"""How far a draft's distribution q is from its target's p, with the gradient in closed form.

A guess drawn from q is accepted at the rate `alpha = sum(min(p, q))`.
"""

from typing import Literal

import torch
from torch import Tensor

from paceline.draft.compiling import compiled_on_gpu
from paceline.seqpack import LOG_FLOOR

Loss = Literal["kl", "acceptance", "l1"]


@compiled_on_gpu
def divergence(loss: Loss, log_p: Tensor, log_q: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's loss, its gradient by q's logits, and its alpha, for `linear_divergence`.

    `log_p` is `[rows, vocabulary]`, and `log_q` has several copies of that.

    - `kl`: KL(p || q).
    - `acceptance`: `w * KL + (1 - w) * (1 - alpha)`, where `w = exp(-3 * alpha)` is a constant.
    - `l1`: DSpark's, `0.9 * |p - q|` plus 0.1 of the cross-entropy of p's top token.
    """
    p = log_p.clamp_(min=LOG_FLOOR).exp()
    # The KL from a distribution that has only the top token is that token's cross-entropy.
    goal = torch.zeros_like(p).scatter_(1, log_p.argmax(1, keepdim=True), 1) if loss == "l1" else p
    own = 0 if loss == "l1" else log_p.mul_(p).sum(-1)
    kl = own - torch.stack([(goal * copy).sum(-1) for copy in log_q])
    gap = log_q.clamp_(min=LOG_FLOOR).exp_().sub_(p)  # q - p, which is the KL's gradient
    alpha = (1 - torch.linalg.vector_norm(gap, 1, -1) / 2).clamp(min=0)
    if loss == "kl":
        return kl, gap, alpha

    by_kl = torch.full_like(alpha, 0.1) if loss == "l1" else (-3 * alpha).exp()
    by_miss = (1 - by_kl) * (2 if loss == "l1" else 1)  # |p - q| is twice 1 - alpha.
    terms = by_kl * kl + by_miss * (1 - alpha)
    raises_alpha, q = gap < 0, gap.add_(p)
    below = q * raises_alpha
    q.mul_((by_kl + by_miss * below.sum(-1))[..., None])
    q.addcmul_(below, by_miss[..., None], value=-1).addcmul_(goal, by_kl[..., None], value=-1)
    return terms, q, alpha
