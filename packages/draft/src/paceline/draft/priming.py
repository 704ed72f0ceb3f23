"""Starting EAGLE-3's attention off as the two circuits that it would otherwise have to find.

Much of an answer repeats its prompt or itself. A copying head finds an earlier place with the token
just read, and proposes what followed it. And that token reaches the MLP only through attention, so
a reading head attends to its own row. A few least-squares fits set both, and training refines them.
"""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from paceline.draft.eagle3 import Eagle3
from paceline.draft.model import Draft
from paceline.seqpack import PackedBatch

_FIT_TOKENS_A_DIMENSION = 24
_COPY_SCORE, _READ_SCORE = 6.0, 8.0  # the attention logit of an equal token
_COPY_GAIN, _READ_GAIN = 0.5, 0.4  # the size of each result, against a state of unit RMS


@torch.no_grad()
def prime(draft: Draft, embedding: Tensor, batches: Iterable[PackedBatch]) -> None:
    """Set a new draft's attention from the target's embedding and the first of its training data.

    The block methods are left as they are: their context has states, but no tokens to copy.
    """
    if not isinstance(draft, Eagle3):
        return
    config, attention = draft.config.layer, draft.layers[0].self_attn
    width, size, heads = config.hidden_size, config.head_dim, config.num_key_value_heads
    copying, device = heads - heads // 2, embedding.device
    tokens, hidden = _sample(draft, batches)
    read, known = (F.rms_norm(embedding[i].float(), [width]) for i in (tokens, draft.vocabulary))
    # All embeddings share a direction, which would make every token match every other.
    common = F.normalize(known.mean(0), dim=0)
    apart = torch.eye(width, device=device) - torch.outer(common, common)

    def codes(count: int, score: float) -> Tensor:
        """`[heads, count, width]`: random maps under which a token matches itself by `score`."""
        code = torch.randn(heads * count, width, device=device) @ apart
        code *= (score * size**0.5 / count) ** 0.5 / (read @ code.T).std()
        return code.view(heads, count, width)

    queries = attention.q_proj.weight.view(heads, -1, size, 2 * width)
    keys = attention.k_proj.weight.view(heads, size, 2 * width)
    queries[copying:] = (own := F.pad(codes(size, _READ_SCORE), (0, width))[copying:])[:, None]
    keys[copying:] = own

    # A copying head's key is the code of the token before, recovered from the target's states.
    # It uses the dimensions that rotate slowly, so that distance does not spoil the match.
    speeds = draft.rotary.frequencies.repeat(2)
    slow = F.pad(speeds, (0, size - len(speeds))).argsort()[: size // 2]
    code = codes(len(slow), _COPY_SCORE)[:copying]
    queries[:copying, :, slow] = F.pad(code, (0, width))[:, None]
    keys[:copying, slow] = F.pad(code @ _fit(hidden, read), (width, 0))

    # Every head's value is the token that a row reads. A copy becomes that token's logit.
    directions = apart @ torch.linalg.eigh(torch.cov(known.T)).eigenvectors.flip(1)
    copied = directions[:, torch.arange(copying * size) % width]
    own = copied[:, : (heads - copying) * size]
    attention.v_proj.weight.mul_(0.3)[:, :width] += torch.cat([copied, own], 1).T
    logits = F.rms_norm(draft.lm_head.weight, [width])
    output = attention.o_proj.weight.view(width, heads, -1, size)
    group = output.shape[2]
    to_logit = _fit(known @ copied, logits - logits.mean(0)) * _COPY_GAIN / group
    output[:, :copying] = to_logit.view(width, copying, 1, size)
    output[:, copying:].normal_().mul_(_READ_GAIN / group**0.5 / (read @ own).norm(dim=1).mean())


def _sample(draft: Eagle3, batches: Iterable[PackedBatch]) -> tuple[Tensor, Tensor]:
    """Tokens, and the hidden state that attention reads at each."""
    tokens, hidden, wanted = [], [], _FIT_TOKENS_A_DIMENSION * draft.config.layer.hidden_size
    for batch in batches:
        tokens.append(batch.input_ids)
        hidden.append(draft.layers[0].hidden_norm(draft.combine(batch.features["taps"])))
        if (wanted := wanted - len(batch.input_ids)) <= 0:
            break
    return torch.cat(tokens), torch.cat(hidden)


def _fit(inputs: Tensor, outputs: Tensor) -> Tensor:
    """The `[out, in]` weight of a ridge regression."""
    gram = inputs.T @ inputs
    gram.diagonal().add_(0.01 * gram.diagonal().mean() + 1e-6)
    return torch.linalg.solve(gram, inputs.T @ outputs).T
