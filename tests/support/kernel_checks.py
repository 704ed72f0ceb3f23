"""The kernels against torch's own, on any device. Triton's interpreter runs them as a script."""

import torch
import torch.nn.functional as F

from paceline.specdecode.kernels.ops import integer_matmul

# Earlier tokens in each sequence, new tokens, window, head size, causal.
ATTENTION_CASES = [
    ([0], 1, 2**31, 32, True),
    ([500, 3], 1, 2**31, 32, True),
    ([300, 0, 77], 4, 33, 24, True),
    ([400], 7, 5, 32, False),
    ([0, 130], 50, 2**31, 96, True),
    ([260], 30, 200, 256, False),
]
# Rows, depth, width, and a 4-bit group's size or 0.
MATMUL_CASES = [
    (1, 200, 45, 0),
    (20, 1100, 70, 0),
    (70, 64, 130, 0),
    (300, 96, 130, 0),
    (1, 256, 45, 128),
    (70, 256, 130, 128),
    (300, 128, 40, 64),
    (3, 96, 20, 32),
]


def check_attention(kernel, pasts, length, window, size, causal, device="cpu", dtype=torch.float32):
    torch.manual_seed(length)
    capacity, places, new, expected = (max(pasts) + length) // 32 * 32 + 32, [], [], []
    cache = torch.zeros(2, 4, 2, capacity, size, device=device, dtype=dtype)
    for index, past in enumerate(pasts):
        slot, total = 3 - index, past + length
        qkv = [
            x.to(dtype) for x in (3 * torch.randn(total, 6, size), *torch.randn(2, total, 2, size))
        ]
        # Stale keys, as rejected guesses and earlier sequences leave, must have no effect.
        stale = [torch.cat([x[:past], torch.randn(capacity - past, 2, size)]) for x in qkv[1:]]
        kernel.store(*(x.to(cache) for x in stale), cache, torch.tensor([[slot, 0]], device=device))
        places.append([slot, past])
        new.append([x[past:].to(device) for x in qkv])
        mask = torch.ones(total, total, dtype=torch.bool).triu(1 - min(window, total))
        mask = mask.tril(0 if causal else min(window, total) - 1)
        heads_first = (x.transpose(0, 1).float() for x in qkv)
        whole = F.scaled_dot_product_attention(*heads_first, mask, scale=0.2, enable_gqa=True)
        expected.append(whole.transpose(0, 1)[past:])
    (q, k, v), places = map(torch.cat, zip(*new, strict=True)), torch.tensor(places, device=device)
    kernel.store(k, v, cache, places)
    out = kernel.attend(q, cache, places, 0.2, window, causal).float().cpu()
    tolerance = 1e-4 if dtype == torch.float32 else 0.03
    torch.testing.assert_close(out, torch.cat(expected), atol=tolerance, rtol=0)


def check_integer_matmul(rows, depth, width, group, device="cpu", dtype=torch.float32):
    torch.manual_seed(rows)
    x = torch.randn(rows, depth).to(dtype)
    if group:
        levels, scale = torch.randint(-8, 8, (width, depth)), torch.randn(width, depth // group)
        weight = (levels[:, ::2] + 8 + 16 * (levels[:, 1::2] + 8)).byte()
        whole = levels * scale.repeat_interleave(group, 1)
    else:
        weight, scale = torch.randint(-128, 128, (width, depth)).char(), torch.rand(width) / 20
        whole = weight * scale[:, None]
    out = integer_matmul(x.to(device), weight.to(device), scale.to(device)).float().cpu()
    tolerance = 1e-4 if dtype == torch.float32 else 0.01
    torch.testing.assert_close(out, x.float() @ whole.T, atol=10 * tolerance, rtol=tolerance)


if __name__ == "__main__":
    from paceline.specdecode.kernels import triton_attention

    for case in ATTENTION_CASES:
        check_attention(triton_attention, *case)
    for case in MATMUL_CASES:
        check_integer_matmul(*case)
