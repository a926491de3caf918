"""Randomness keyed by (purpose, numbers) instead of carried as state.

Snapshots rely on these streams: a change here changes how every saved run goes on.
"""

from __future__ import annotations

import hashlib
import os
import sys
from typing import Any

import numpy

from chainer_ext import checks


def resolve_seed(seed: int | None) -> int:
    """Checks a user's seed. None draws one from ``numpy.random``."""
    if seed is None:
        return int(numpy.random.randint(2**63, dtype=numpy.int64))
    return checks.whole("seed", seed, 0, 2**64 - 1)


def process_rank() -> int:
    """This process's MPI rank: by the launcher's variables, or else by MPI if it is running."""
    for name in ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK"):
        if name in os.environ:
            return int(os.environ[name])
    world = mpi_world()
    return 0 if world is None else int(world.rank)


def mpi_world() -> Any:
    """``COMM_WORLD`` if MPI is running, else None. Importing mpi4py would start it."""
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or not mpi.Is_initialized() or mpi.Is_finalized():
        return None
    return mpi.COMM_WORLD


def digest(purpose: str, numbers: tuple[int, ...]) -> bytes:
    return hashlib.sha256((purpose + " %d" * len(numbers) % numbers).encode()).digest()


def number(purpose: str, *numbers: int) -> int:
    """64 random bits."""
    return int.from_bytes(digest(purpose, numbers)[:8], "little")


def bits(purpose: str, *numbers: int) -> numpy.random.PCG64:
    """Random bits that NumPy promises to keep the same in every version."""
    key = digest(purpose, numbers)
    # The seed is one long integer. NumPy is slow to cut that into words, so we give it the words.
    length = (len(key.rstrip(b"\0")) + 3) // 4
    return numpy.random.PCG64(numpy.frombuffer(key, "<u4", length))
