"""Starting a draft's attention off as a circuit that copies from the context.

Much of an answer repeats its prompt or itself. Attention can guess that: find an earlier place
with the token just read, and propose what followed it. From random weights a draft needs many
steps to discover this, and a few least-squares fits set it directly. Training then refines it.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from paceline.draft.eagle3 import Eagle3
from paceline.seqpack import Example

_FIT_TOKENS = 16_384
_MATCH_SCORE = 6.0  # the attention logit of an equal token
_COPY_GAIN = 0.5  # the size of the copied token, against a state of unit RMS


@torch.no_grad()
def prime_copying(draft: Eagle3, embedding: Tensor, examples: Sequence[Example]) -> None:
    """Set a new draft's attention weights from the target's embedding and some training data."""
    config, attention = draft.config.layer, draft.layer.self_attn
    width, size, kv_heads = config.hidden_size, config.head_dim, config.num_key_value_heads
    tokens, taps = _sample(examples, embedding.device)
    hidden = draft.layer.hidden_norm(draft.combine(taps.float()))
    read, known = (
        F.rms_norm(embedding[ids].float(), [width]) for ids in (tokens, draft.vocabulary)
    )
    # All embeddings share a direction, which would make every token match every other.
    common = F.normalize(known.mean(0), dim=0)
    apart = torch.eye(width, device=embedding.device) - torch.outer(common, common)

    # A row's query is a random code for the token that it reads. Its key is the code of the token
    # before, recovered from the target's states. Both use the dimensions that rotate slowly.
    slow = torch.arange(size, device=embedding.device) % (size // 2) >= size // 4
    count = int(slow.sum())
    code = apart @ torch.randn(width, kv_heads * count, device=embedding.device)
    code *= (_MATCH_SCORE * size**0.5 / count) ** 0.5 / (read @ code).std()
    queries = attention.q_proj.weight.view(kv_heads, -1, size, 2 * width)
    keys = attention.k_proj.weight.view(kv_heads, size, 2 * width)
    queries[:, :, slow] = F.pad(code.T, (0, width)).view(kv_heads, 1, count, -1)
    keys[:, slow] = F.pad(_fit(hidden, read @ code), (width, 0)).view(kv_heads, count, -1)

    # A row's value is the token that it reads, and the output turns that into the token's logit.
    directions = torch.linalg.eigh(torch.cov(known.T)).eigenvectors.flip(1)
    basis = apart @ directions[:, torch.arange(kv_heads * size) % width]
    attention.v_proj.weight.mul_(0.3)[:, :width] += basis.T
    head = F.rms_norm(draft.lm_head.weight, [width])
    to_logit = _fit(known @ basis, head - head.mean(0)).view(width, kv_heads, 1, size)
    output = attention.o_proj.weight.view(width, kv_heads, -1, size)
    output.copy_(to_logit * _COPY_GAIN / output.shape[2])


def _sample(examples: Sequence[Example], device: torch.device) -> tuple[Tensor, Tensor]:
    tokens, taps, count = [], [], 0
    for example in examples:
        tokens.append(example.input_ids)
        taps.append(example.features["taps"])
        if (count := count + len(example)) >= _FIT_TOKENS:
            break
    return torch.cat(tokens).to(device), torch.cat(taps).to(device)


def _fit(inputs: Tensor, outputs: Tensor) -> Tensor:
    """The `[out, in]` weight of a ridge regression."""
    gram = inputs.T @ inputs
    gram.diagonal().add_(0.01 * gram.diagonal().mean() + 1e-6)
    return torch.linalg.solve(gram, inputs.T @ outputs).T
