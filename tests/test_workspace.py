"""The libraries' declared edges, and the examples in their docs."""

import doctest
import importlib
import pkgutil
import re
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LIBRARIES = sorted(path.name for path in (ROOT / "packages").iterdir())


@pytest.mark.parametrize("name", LIBRARIES)
def test_a_library_declares_each_library_that_it_imports(name):
    folder = ROOT / "packages" / name
    needs = " ".join(
        tomllib.loads((folder / "pyproject.toml").read_text())["project"]["dependencies"]
    )
    source = "".join(path.read_text() for path in (folder / "src").rglob("*.py"))
    imported = set(re.findall(r"from paceline\.(\w+)", source)) - {name}
    assert imported <= set(re.findall(r"paceline-(\w+)", needs))


def test_docstring_examples_hold():
    attempted = 0
    for name in [*LIBRARIES, "cli", "pipelines", "report", "train"]:
        package = importlib.import_module(f"paceline.{name}")
        for module in pkgutil.iter_modules(package.__path__, f"paceline.{name}."):
            if not module.name.endswith(("__main__", "train.megatron", "diffusion.megatron")):
                results = doctest.testmod(importlib.import_module(module.name))
                assert not results.failed, module.name
                attempted += results.attempted
    assert attempted


@pytest.mark.slow
@pytest.mark.parametrize("name", LIBRARIES)
def test_a_librarys_readme_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    readme = (ROOT / "packages" / name / "README.md").read_text()
    [example] = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
    exec(example, {})
