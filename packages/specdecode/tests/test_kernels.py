import os
import subprocess
import sys
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kernel_checks
import tiny
from paceline.specdecode.cache import Slots
from paceline.specdecode.kernels import cpu_attention, portable_attention
from paceline.specdecode.kernels.cpu_matmul import int4_matmul, matmul, to_int4_panels, to_panels

DTYPES = [torch.int8, torch.bfloat16, torch.float16, torch.float32]


@given(
    st.integers(1, 60),
    st.sampled_from([1, 7, 64, 3000]),
    st.integers(1, 130),
    st.sampled_from(DTYPES),
)
def test_matmul_equals_float64s_and_ignores_the_other_rows(rows, depth, width, dtype):
    torch.manual_seed(rows)
    x, weight = torch.randn(rows, depth), (torch.rand(width, depth) * 255 - 128).to(dtype)
    panels = to_panels(weight)
    out = matmul(x, panels)
    expected = (x.double() @ weight.double().T).float()
    torch.testing.assert_close(out[:, :width], expected, atol=1e-3 * depth**0.5, rtol=1e-5)
    assert torch.equal(out[-1:], matmul(x[-1:], panels))


def test_matmul_refuses_rows_that_it_would_read_past():
    with pytest.raises(ValueError, match="rows of 8"):
        matmul(torch.ones(1, 4), to_panels(torch.ones(32, 8)))


@pytest.mark.parametrize("kernel", [cpu_attention, portable_attention])
@given(
    pasts=st.lists(st.integers(0, 70), min_size=1, max_size=3),
    length=st.integers(1, 20),
    window=st.sampled_from([1, 5, 33, 2**31]),
    causal=st.booleans(),
    size=st.sampled_from([32, 96]),
)
def test_cached_attention_equals_sdpa_over_each_whole_sequence(
    kernel, pasts, length, window, size, causal
):
    kernel_checks.check_attention(kernel, pasts, length, window, size, causal)


def test_no_span_reaches_past_the_cache():
    slots = Slots([tiny.config(), None], {}, count=1, length=32, like=torch.empty(0))
    slots.span([(0, 30)], 2)
    with pytest.raises(IndexError):
        slots.span([(0, 31)], 2)


def run_python(code, **environment):
    subprocess.run([sys.executable, "-c", code], env=os.environ | environment, check=True)


@pytest.mark.parametrize(("rows", "width", "group"), [(1, 45, 32), (5, 64, 64), (13, 70, 128)])
def test_the_int4_matmul_equals_torchs_whatever_the_batch(rows, width, group):
    x, scales = torch.randn(rows, 256), torch.randn(width, 256 // group) / 100
    levels = torch.randint(-8, 8, (width, 256), dtype=torch.int8)
    stored = to_int4_panels(levels, scales)
    result = int4_matmul(x, *stored)
    expected = x @ (levels * scales.repeat_interleave(group, 1)).T
    torch.testing.assert_close(result[:, :width], expected)
    assert torch.equal(int4_matmul(x[-1:], *stored), result[-1:])
    assert stored[0].nbytes == -(-width // 32) * 32 * 256 / 2


@pytest.mark.skipif(sys.platform != "linux", reason="Triton exists on Linux only")
def test_the_triton_kernels_equal_torchs_under_the_interpreter():
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    subprocess.run([sys.executable, kernel_checks.__file__], env=environment, check=True)


@pytest.mark.gpu
@pytest.mark.parametrize("case", kernel_checks.ATTENTION_CASES, ids=str)
def test_on_cuda_attention_equals_sdpa(case):
    from paceline.specdecode.kernels import triton_attention

    kernel_checks.check_attention(triton_attention, *case, "cuda", torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize("case", kernel_checks.MATMUL_CASES, ids=str)
def test_on_cuda_the_integer_matmul_equals_torchs(case):
    kernel_checks.check_integer_matmul(*case, "cuda", torch.bfloat16)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Triton exists on Linux only")
@pytest.mark.parametrize("capability", [89, 90])
def test_every_launch_compiles_within_the_shared_memory_of_a_small_gpu(capability, monkeypatch):
    import triton
    from triton.backends.compiler import GPUTarget

    from paceline.specdecode.kernels import triton_attention, triton_matmul

    pointers = {torch.bfloat16: "*bf16", torch.float32: "*fp32", torch.int64: "*i64"}
    pointers |= {torch.int8: "*i8", torch.uint8: "*u8"}
    shared = []

    def build(kernel, *values, grid, warmup, **options):
        types, constants, aligned = {}, {}, {}
        for place, (parameter, x) in enumerate(zip(kernel.params, values, strict=True)):
            if parameter.is_constexpr:
                types[parameter.name], constants[parameter.name] = "constexpr", x
            elif isinstance(x, torch.Tensor):
                types[parameter.name] = pointers[x.dtype]
                aligned[(place,)] = [["tt.divisibility", 16]]
            else:
                types[parameter.name] = "fp32" if isinstance(x, float) else "i32"
        source = triton.compiler.ASTSource(kernel, types, constants, aligned)
        target = GPUTarget("cuda", capability, 32)
        shared.append(triton.compile(source, target, options).metadata.shared)

    monkeypatch.setattr(triton.JITFunction, "run", build)
    empty = partial(torch.empty, device="meta", dtype=torch.bfloat16)
    for rows in (1, 64, 512):
        for columns, dtype, groups in ((4096, torch.int8, ()), (2048, torch.uint8, (32,))):
            scale = empty(6144, *groups, dtype=torch.float32)
            triton_matmul.matmul(empty(rows, 4096), empty(6144, columns, dtype=dtype), scale)
    for rows, size in ((1, 128), (512, 128), (512, 512)):
        cache, places = empty(2, 1, 8, 1024, size), empty(1, 2, dtype=torch.int64)
        triton_attention.store(*empty(2, rows, 8, size), cache, places)
        triton_attention.attend(empty(rows, 32, size), cache, places, 0.1, 2**31, True)
    assert 0 < max(shared) <= 99 * 1024


@pytest.mark.slow
@pytest.mark.skipif(os.uname().machine != "x86_64", reason="x86 instruction sets")
@pytest.mark.parametrize(
    ("cpu", "features", "register"),
    [("haswell", "+avx2,+fma", "ymm"), ("icelake-server", "+avx512f", "zmm")],
)
def test_the_tile_lowers_to_full_width_fused_multiply_adds(tmp_path, cpu, features, register):
    code = f"""
import re
from numba import float32, int8, int64, types
from paceline.specdecode.kernels.tile import multiply
rows = types.Tuple([float32[::1], int64, int64])
signature = rows, types.Tuple([int8[::1], int64, int64, int64]), rows, int64, int64, types.none
multiply.compile(signature)
code = multiply.inspect_asm(signature)
assert re.search("vpmovsxbd.*%{register}", code) and re.search("vfmadd.*%{register}", code)
"""
    run_python(code, NUMBA_CPU_NAME=cpu, NUMBA_CPU_FEATURES=features, NUMBA_CACHE_DIR=str(tmp_path))


@pytest.mark.skipif(sys.platform != "linux", reason="Numba shares torch's OpenMP on Linux")
def test_starting_the_kernels_leaves_torchs_openmp_settings_alone():
    code = """
import ctypes, numba, torch
from paceline.specdecode.kernels.threads import match_torch_threads
torch.set_num_threads(1)
match_torch_threads()
assert (torch.get_num_threads(), numba.get_num_threads()) == (1, 1)
assert not ctypes.CDLL("libgomp.so.1").omp_get_nested()
"""
    run_python(code)
