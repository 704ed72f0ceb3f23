"""NeMo RL's packing helpers, under their own names and signatures."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from paceline.seqpack.errors import InputError


@dataclass
class FlashAttentionKwargs:
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    max_seqlen_q: int
    max_seqlen_k: int


def get_flash_attention_kwargs(input_lengths: Tensor) -> FlashAttentionKwargs:
    """The boundaries and the longest length of sequences laid end to end."""
    longest = max(_counts(input_lengths, "input_lengths"))
    offsets = F.pad(input_lengths.cumsum(0, dtype=torch.int32), (1, 0))
    return FlashAttentionKwargs(offsets, offsets, longest, longest)


def group_and_cat_tensors(
    tensors: list[Tensor], group_sizes: list[int], padding_value: int = 0, min_seq_len: int = 0
) -> Tensor:
    """Join each group of 1-D tensors into a row, padded to the longest row or to `min_seq_len`.

    >>> parts = [torch.tensor(part) for part in ([1, 2], [3], [4, 5, 6], [7])]
    >>> group_and_cat_tensors(parts, [2, 2], padding_value=-1).tolist()
    [[1, 2, 3, -1], [4, 5, 6, 7]]
    """
    loads = _row_loads([len(tensor) for tensor in tensors], group_sizes, "group_sizes")
    return _spread(torch.cat(tensors), loads, padding_value, min_seq_len)


def pack_sequences(
    input_ids: Tensor,
    input_lengths: Tensor,
    packed_sequence_size: list[int],
    padding_value: int = 0,
    return_attention_mask: bool = True,
    min_seq_len: int = 0,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Pack right-padded `[sequences, width]`, with `packed_sequence_size[r]` sequences in row `r`.

    Returns the tokens, their positions (0 on padding), and a boolean `[rows, T, T]` mask that is
    causal within a sequence and false everywhere else.
    """
    lengths = _counts(input_lengths, "input_lengths")
    loads = _row_loads(lengths, packed_sequence_size, "packed_sequence_size")
    if input_ids.ndim < 2 or len(lengths) != len(input_ids) or max(lengths) > input_ids.shape[1]:
        raise InputError(
            f"input_ids of shape {list(input_ids.shape)} cannot hold {len(lengths)} sequences of "
            f"up to {max(lengths)} tokens."
        )
    sequence, position = _places(lengths, input_ids.device)
    tokens = _spread(input_ids[sequence, position], loads, padding_value, min_seq_len)
    positions = _spread(position, loads, 0, min_seq_len)
    if not return_attention_mask:
        return tokens, positions, None
    # Padding differs between queries and keys, so that it sees nothing.
    queries, keys = (_spread(sequence, loads, pad, min_seq_len) for pad in (-1, -2))
    return tokens, positions, (queries[:, :, None] == keys[:, None]).tril_()


def unpack_tensor(
    tensor: Tensor,
    input_lengths: Tensor | Sequence[int],
    packed_sequence_size: Sequence[int] | None = None,
) -> Tensor:
    """Undo `pack_sequences`: `[rows, T, ...]` to `[sequences, longest, ...]`, padded with zeros.

    With several rows and no `packed_sequence_size`, each row but the last ends where its padding
    visibly starts. If that leaves no split or several, this raises `ValueError`.
    """
    lengths = _counts(input_lengths, "input_lengths")
    if tensor.ndim < 2:
        raise InputError(f"Expected a tensor [rows, tokens, ...], but got {list(tensor.shape)}.")
    if packed_sequence_size is None:
        packed_sequence_size = _visible_sizes(tensor, lengths)
    loads = _row_loads(lengths, packed_sequence_size, "packed_sequence_size")
    if len(loads) != len(tensor) or max(loads) > tensor.shape[1]:
        raise InputError(f"A tensor of shape {list(tensor.shape)} has no rows of {loads} tokens.")
    return _spread(tensor[_places(loads, tensor.device)], lengths, 0, 0)


def _counts(values: Tensor | Sequence[int], name: str) -> list[int]:
    given = torch.as_tensor(values)
    counts = given.tolist()
    if given.ndim != 1 or not counts or given.is_floating_point():
        raise InputError(f"{name} must be a flat list of whole numbers, and not empty.")
    if min(counts) < 1:
        raise InputError(f"{name} has {min(counts)}, but each must be at least 1.")
    return counts


def _row_loads(lengths: list[int], sizes: Sequence[int], name: str) -> list[int]:
    cuts, ends = [0, *accumulate(_counts(sizes, name))], [0, *accumulate(lengths)]
    if cuts[-1] != len(lengths):
        raise InputError(f"{name} adds up to {cuts[-1]}, but there are {len(lengths)} sequences.")
    return [ends[last] - ends[first] for first, last in pairwise(cuts)]


def _places(lengths: list[int], device: torch.device) -> tuple[Tensor, Tensor]:
    """The row and column of each entry, in rows of these lengths."""
    sizes, total = torch.tensor(lengths).to(device, non_blocking=True), sum(lengths)
    row = torch.repeat_interleave(sizes, output_size=total)
    return row, torch.arange(total, device=device) - (sizes.cumsum(0) - sizes)[row]


def _spread(flat: Tensor, lengths: list[int], padding: int, least_width: int) -> Tensor:
    rows = flat.new_full((len(lengths), max(least_width, *lengths), *flat.shape[1:]), padding)
    return rows.index_put_(_places(lengths, flat.device), flat)


def _visible_sizes(tensor: Tensor, lengths: list[int]) -> list[int]:
    if len(tensor) == 1:
        return [len(lengths)]
    width = tensor.shape[1]
    entries = tensor.detach().reshape(len(tensor), width, -1)
    last = entries[:, -1:]
    like_last = ((entries == last) | (entries.isnan() & last.isnan())).all(-1)
    starts = (width - like_last.flip(1).cumprod(1).sum(1)).tolist()  # of each row's closing run
    # Tokens may look like padding, so a row can end anywhere in that run.
    ways = _splits(lengths, starts, width) if min(starts) < width - 1 else []
    if not ways and max(starts[:-1]) < width - 1:
        ways = _splits(lengths, [*starts[:-1], 0], width)
    ways = ways or _splits(lengths, [0] * len(starts), width)  # A model's outputs show no padding.
    if len(ways) != 1:
        problem = "more than one way" if ways else "no way"
        raise InputError(
            f"There is {problem} to split {len(lengths)} sequences over {len(tensor)} rows of "
            f"{width}. Pass packed_sequence_size."
        )
    return ways[0]


def _splits(lengths: list[int], least: list[int], width: int) -> list[list[int]]:
    """Up to two ways to fill the rows in order, each with from its `least` tokens to `width`."""
    ends = [0, *accumulate(lengths)]
    # A layer maps each place where its row can stop to places where it can then have started.
    stops, layers, needed = [0], [], sum(least)
    for row, fewest in enumerate(least):
        needed, sources = needed - fewest, {}
        low = bisect_left(ends, ends[-1] - (len(least) - 1 - row) * width)
        high = bisect_right(ends, min(ends[-1] - needed, ends[stops[-1]] + width))
        for stop in range(max(low, stops[0] + 1), high):
            first = bisect_left(stops, ends[stop] - width, key=ends.__getitem__)
            last = bisect_right(stops, ends[stop] - max(fewest, 1), key=ends.__getitem__)
            if first < last:
                sources[stop] = stops[first : min(last, first + 2)]
        if not sources:
            return []
        stops = list(sources)
        layers.append(sources)
    cuts = [[len(lengths)]]
    for sources in reversed(layers):
        cuts = [[before, *way] for way in cuts for before in sources[way[0]]][:2]
    return [[stop - first for first, stop in pairwise(way)] for way in cuts]
