"""Checks on real Megatron Core. Its CPU stand-ins need a process of their own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


def pytest_on(name):
    checks = Path(__file__).parent / "megatron_cpu" / name
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", checks]
    return command, os.environ | {"PYTHONPATH": str(checks.parent), "CUDA_VISIBLE_DEVICES": ""}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Megatron exists on Linux only")
def test_the_checks_on_megatron_pass():
    command, environment = pytest_on("checks.py")
    subprocess.run(command, check=True, timeout=900, env=environment)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Megatron exists on Linux only")
def test_the_diffusion_checks_pass_on_two_ranks(tmp_path):
    command, environment = pytest_on("diffusion_checks.py")
    environment |= {"STORE": f"file://{tmp_path / 'store'}", "OMP_NUM_THREADS": "1"}
    environment["TORCHDYNAMO_DISABLE"] = "1"  # Megatron would compile each small function.
    ranks = [subprocess.Popen([*command, "-x"], env=environment | {"RANK": r}) for r in "01"]
    try:
        assert [rank.wait(600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
