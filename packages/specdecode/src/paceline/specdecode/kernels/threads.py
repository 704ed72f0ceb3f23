"""One team of CPU threads for torch and the kernels."""

from concurrent.futures import ThreadPoolExecutor

import numba
import torch


def match_torch_threads() -> None:
    """Give Numba torch's thread count. OpenMP rebuilds their shared team if its size changes."""
    # Starting Numba resets OpenMP's count and turns nesting on, which can make torch's attention
    # a hundred times slower. Both settings belong to the calling thread, so use a spare one.
    with ThreadPoolExecutor(1) as spare:
        most = spare.submit(numba.get_num_threads).result()
    numba.set_num_threads(min(torch.get_num_threads(), most))
