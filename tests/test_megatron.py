"""The quantized worker on real Megatron Core. Its CPU stand-ins need a process of their own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Megatron exists on Linux only")
def test_the_checks_on_megatron_pass():
    checks = Path(__file__).parent / "megatron_cpu" / "checks.py"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", checks]
    environment = os.environ | {"PYTHONPATH": str(checks.parent), "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run(command, check=True, timeout=900, env=environment)
