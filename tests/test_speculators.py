"""Drafts pass both ways between Paceline and speculators, and give the same logits in each."""

import os
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import tiny
from paceline.draft import load_draft, objective_for, save_draft, with_states
from paceline.seqpack import Example, collate

pytestmark = pytest.mark.slow
PYTHON = Path(__file__).parent.parent / ".tools" / "speculators" / "bin" / "python"  # `make peers`
IDS = torch.tensor(tiny.token_prompts(30)[0])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, target = tmp_path_factory.mktemp("exchange"), tiny.model()
    target.save_pretrained(folder / "target")
    states = torch.cat(target(IDS[None], output_hidden_states=True).hidden_states)
    inputs = {"ids": IDS, "states": states.transpose(0, 1).contiguous()}
    save_file(inputs, folder / "inputs.safetensors")
    for method in tiny.METHODS:
        draft = tiny.draft(target, None, method)
        save_draft(draft, folder / method / "paceline", folder / "target", target)
    script = Path(__file__).parent / "peers" / "speculators_logits.py"
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    subprocess.run([PYTHON, script, folder], env=offline, check=True, timeout=600)
    return folder


@pytest.mark.parametrize("writer", ["paceline", "speculators"])
@pytest.mark.parametrize("method", tiny.METHODS)
def test_a_draft_gives_the_same_logits_in_both(folder, method, writer):
    target, theirs = tiny.model(), load_file(folder / method / f"{writer}.safetensors")["logits"]
    draft = load_draft(folder / method / writer, target)
    batch = with_states(target, collate([Example(IDS, IDS >= 0)]), draft.config.taps)
    states, depth, reached = objective_for(draft, target).unroll(draft, batch, len(theirs))
    inputs, head = draft.readout(states, batch.targets)
    start = torch.arange(depth.shape[1]) - depth
    both = reached & (start < theirs.shape[1])
    assert both.sum() > 20 * len(theirs)
    expected = theirs[depth[both], start[both]]
    torch.testing.assert_close((inputs @ head.T)[both], expected, atol=2e-4, rtol=1e-4)
