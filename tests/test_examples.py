import json
import re
import sys

import pytest
from support import ROOT, run, run_ranks

EXAMPLES = ROOT / "examples"


def example(name, out, *arguments):
    done = run(sys.executable, EXAMPLES / name, "--out", out, *arguments)
    assert done.stderr == "" or re.fullmatch("Resuming from .*\n", done.stderr)
    (out / "printed").write_text(done.stdout)
    return json.loads((out / "log").read_text())


def column(log, key):
    return [entry[key] for entry in log if key in entry]


def test_sortagrad(tmp_path):
    small = "--words", 1024, "--epochs", 3
    log = example("sortagrad.py", tmp_path, *small)
    lengths, losses = column(log, "main/length"), column(log, "validation/main/loss")
    assert lengths[:8] == lengths[8:16] == sorted(lengths[:8])
    assert lengths[16:] != sorted(lengths[16:])
    assert losses[-1] < losses[0]
    assert "waiting for batches" in (tmp_path / "printed").read_text()
    assert (tmp_path / "sortagrad.png").read_bytes().startswith(b"\x89PNG")

    (tmp_path / "log").unlink()
    max(tmp_path.glob("checkpoint-*"), key=lambda path: path.stat().st_mtime).unlink()
    resumed = example("sortagrad.py", tmp_path, *small)
    assert column(resumed, "main/loss") == column(log, "main/loss")


@pytest.mark.parametrize("device", [-1, pytest.param(0, marks=pytest.mark.gpu)])
def test_bootstrap(device, tmp_path):
    log = example("bootstrap.py", tmp_path, "--iterations", 160, "--device", device)
    assert column(log, "iteration") == [5, 10, 20, 40, 80, 160]
    assert log[-1]["validation/main/accuracy"] > 0.9
    assert (tmp_path / "checkpoint-iter160.npz").exists()
    by_rows, by_groups = map(int, re.findall(r"(\d+) of 100", (tmp_path / "printed").read_text()))
    assert by_rows < 75 and by_groups >= 88


@pytest.mark.gpu
def test_sortagrad_on_a_gpu(device, tmp_path):
    log = example("sortagrad.py", tmp_path, "--words", 64, "--epochs", 3, "--device", device)
    assert column(log, "validation/main/loss")[-1] < column(log, "validation/main/loss")[0]


def test_reinforcement_learning_resumes_exactly_and_a_finished_run_starts_afresh(tmp_path):
    def ending(out):
        command = EXAMPLES / "reinforcement.py", "--out", tmp_path / out, "--episodes", 30
        done = run(sys.executable, *command)
        return done.stdout.splitlines()[-2:], done.stderr

    whole, _ = ending("run")
    assert whole[1] == "The policy: > > > > > >"
    for iteration in (25, 30):  # As if it had been killed.
        (tmp_path / "run" / f"checkpoint-iter{iteration}.npz").unlink()
    assert ending("run") == (whole, f"Resuming from {tmp_path / 'run' / 'checkpoint-iter20.npz'}\n")
    again, said = ending("run")
    assert again == whole and "replaced-1" in said


def test_curriculum(tmp_path):
    assert example("curriculum.py", tmp_path, "--epochs", 8)[-1]["validation/main/accuracy"] > 0.8


@pytest.mark.slow
def test_multi_node(tmp_path):
    def weights(out, epochs):
        done = run_ranks(EXAMPLES / "multi_node.py", "--out", tmp_path / out, "--epochs", epochs)
        return done.stdout.split()[-2:]

    whole, first, resumed = weights("whole", 4), weights("broken", 1), weights("broken", 4)
    assert whole == resumed == [whole[0]] * 2 != first
