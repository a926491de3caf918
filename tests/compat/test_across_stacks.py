"""A run from NumPy 1.23, and snapshots from both major versions, on the stack at hand."""

import json
import sys

import pytest
from support import ROOT, run

FIXTURES = ROOT / "tests" / "fixtures"


@pytest.mark.parametrize("snapshot", [None, "trainer_numpy_1.npz", "trainer_numpy_2.npz"])
def test_the_losses_are_those_of_numpy_1_23(snapshot, tmp_path):
    resume = [FIXTURES / snapshot] if snapshot else []
    script = ROOT / "tests" / "compat" / "seeded_training.py"
    losses = json.loads(run(sys.executable, script, 45, "end.npz", *resume, cwd=tmp_path).stdout)
    expected = json.loads((FIXTURES / "losses_numpy_1.json").read_text())
    assert losses == pytest.approx(expected, rel=1e-5)
