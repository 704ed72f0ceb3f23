"""One team of CPU threads for torch and the kernels."""

import numba
import torch


def match_torch_threads() -> None:
    """Give Numba torch's thread count. OpenMP rebuilds their shared team if its size changes."""
    threads = torch.get_num_threads()
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
    torch.set_num_threads(threads)  # Starting Numba's threads resets OpenMP's count.
