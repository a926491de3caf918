"""Randomness keyed by (purpose, numbers) instead of carried as state.

Snapshots rely on these streams: a change here changes how every saved run goes on.
"""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
import random
from typing import Any

import numpy

from chainer_ext import _checks

#: The objects behind the functions of ``numpy.random`` and ``random``.
NUMPY_GLOBAL: Any = numpy.random.random.__self__  # type: ignore[attr-defined]
PYTHON_GLOBAL: Any = random.seed.__self__  # type: ignore[attr-defined]

_MT19937_BYTES = 624 * 4 + 4  # The key and the position in it.
_BLANK_KEY = [0] * 624


def resolve(seed: Any) -> int:
    """Checks a user's seed. None draws one from ``numpy.random``."""
    if seed is None:
        return int(numpy.random.randint(2**63, dtype=numpy.int64))
    number = _checks.whole("seed", seed, minimum=0)
    if number >= 2**64:
        raise ValueError(f"seed must be below 2**64, not {seed!r}")
    return number


@functools.cache
def rank() -> int:
    """This process's MPI rank. The launcher's variables reach workers too, which MPI does not."""
    names = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK")
    return next((int(os.environ[name]) for name in names if name in os.environ), 0)


def _digest(purpose: str, numbers: tuple[int, ...]) -> bytes:
    return hashlib.sha256(" ".join([purpose, *map(str, numbers)]).encode()).digest()


def bits(purpose: str, *numbers: int) -> numpy.random.PCG64:
    """Random bits that NumPy promises to keep the same in every version."""
    return numpy.random.PCG64(int.from_bytes(_digest(purpose, numbers), "little"))


def seed_globals(purpose: str, *numbers: int) -> None:
    # Both are Mersenne Twisters, which one key would make draw the same numbers.
    digest = _digest(purpose, numbers)
    numpy.random.seed(numpy.frombuffer(digest, "<u4", 4))
    random.seed(int.from_bytes(digest[16:], "little"))


@functools.lru_cache(maxsize=1)
def _twister_memory(twister: numpy.random.MT19937) -> Any:
    return (ctypes.c_char * _MT19937_BYTES).from_address(twister.ctypes.state_address)


class KeptGlobals:
    """A ``with`` block that leaves ``numpy.random`` and ``random`` as it found them.

    NumPy's ``get_state`` and ``set_state`` walk the key word by word, which takes as long as
    loading a light batch. Copying its bytes is some twenty times quicker.
    """

    def __enter__(self) -> None:
        self._python = random.getstate()
        self._memory = None
        twister = NUMPY_GLOBAL._bit_generator
        if type(twister) is not numpy.random.MT19937:
            self._numpy = NUMPY_GLOBAL.get_state(legacy=False)
            return
        self._memory = _twister_memory(twister)
        self._bytes = self._memory.raw
        # Normal deviates are made in pairs. A draw that uses no bits was the spare of a pair.
        normal = NUMPY_GLOBAL.standard_normal()
        spare = (1, normal) if self._memory.raw == self._bytes else (0, 0.0)
        self._numpy = ("MT19937", _BLANK_KEY, 0, *spare)

    def __exit__(self, *exception: object) -> None:
        random.setstate(self._python)
        NUMPY_GLOBAL.set_state(self._numpy)
        if self._memory is not None:
            self._memory.raw = self._bytes
