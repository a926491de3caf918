"""A seed gives the batches that it gave in every release."""

import json
import os
import sys

import pytest
from support import ROOT, run


@pytest.mark.parametrize(
    ("kind", "variable", "rank"),
    [
        ("Serial", "UNUSED", 0),
        ("Serial", "OMPI_COMM_WORLD_RANK", 3),
        ("Serial", "PMIX_RANK", 3),
        ("Multiprocess", "PMI_RANK", 0),
        ("Multiprocess", "PMI_RANK", 3),
    ],
)
def test_the_streams_are_those_of_the_releases(kind, variable, rank):
    env = {**os.environ, variable: str(rank)}
    streams = json.loads(run(sys.executable, ROOT / "tests" / "streams.py", kind, env=env).stdout)
    recorded = json.loads((ROOT / "tests" / "fixtures" / f"streams_rank_{rank}.json").read_text())
    assert [name for name in recorded if streams[name] != recorded[name]] == []
