"""One sharded job under MPICH, on hosts that have an address and a disk each."""

import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
from support import ROOT, Serial, run

pytestmark = pytest.mark.cluster

HERE = Path(__file__).parent
SCRIPT = ROOT / "tests/training/checkpoint/whole_run.py"


@pytest.fixture(autouse=True)
def namespaces():
    if sys.platform != "linux" or not (shutil.which("ip") and shutil.which("unshare")):
        pytest.skip("needs Linux with iproute2 and util-linux")
    if (done := run(HERE / "network", "true", check=False)).returncode:
        pytest.skip(f"cannot make network namespaces here: {done.stderr.strip()}")


def job(disks, hosts, stop, **options):
    """Returns the finished process, and the batches that it has trained on, in their order."""
    options = {"mpi": True, "stop": [stop, "iteration"], "keep": 2, **options}
    done = run(
        HERE / "network",
        Path(sys.executable).with_name("mpiexec"),
        *("-launcher", "rsh", "-launcher-exec", HERE / "on-host", "-localhost", "10.77.0.254"),
        *("-hosts", ",".join(f"10.77.0.{number}" for number in hosts), "-n", len(hosts)),
        *(sys.executable, SCRIPT, disks / "own", json.dumps(options)),
        env={**os.environ, "DISKS": str(disks), "UCX_TLS": "tcp,self", "FI_PROVIDER": "tcp"},
        check="signal" not in options,
    )
    steps = sorted(json.loads(x) for x in done.stdout.splitlines() if x.startswith("["))
    return done, [indices for _, _, indices in steps]


def endings(disks, hosts):
    files = [disks / f"10.77.0.{number}" / f"ending{rank}" for rank, number in enumerate(hosts)]
    return [json.loads(file.read_text()) for file in files]


def test_a_killed_rank_a_replaced_host_and_another_number_of_ranks(tmp_path):
    whole, disks = tmp_path / "whole", tmp_path / "disks"
    alone = Serial(range(26), 4, shuffle=False, seed=0)
    _, stream = job(whole, [1, 2, 3, 4], 24)
    assert stream[:6] == [list(alone.next()) for _ in range(6)]

    done, batches = job(disks, [1, 2, 3, 4], 24, signal=[2, 6, signal.SIGKILL])
    assert done.returncode and batches[:20] == stream[:20]
    assert len(list((disks / "10.77.0.1").glob("checkpoint-*"))) == 1  # The disks are private.

    # The hosts come back in another order, and the run ends as the whole one.
    exact = shutil.copytree(disks, tmp_path / "exact")
    done, batches = job(exact, [4, 1, 2, 3], 24)
    assert batches == stream[16:] and "Warning" not in done.stderr
    assert endings(exact, [4, 1, 2, 3]) == endings(whole, [1, 2, 3, 4])
    assert len(list(exact.glob("*/checkpoint-*"))) == 4 * 2  # No rank's old file is left behind.

    # The host of rank 0 is replaced by one with an empty disk.
    done, batches = job(disks, [5, 2, 3, 4], 12)
    assert batches == stream[16:48] and "no disk has a whole file of rank 0" in done.stderr

    # Of the three hosts that go on, one has an old file alone.
    _, batches = job(disks, [1, 3, 4], 20)
    assert batches == stream[48:72]
