"""Randomness keyed by (purpose, numbers) instead of carried as state.

Snapshots rely on these streams: a change here changes how every saved run goes on.
"""

from __future__ import annotations

import _random
import ctypes
import functools
import hashlib
import math
import os
import random
import struct
from typing import Any

import numpy

from chainer_ext.core import _checks, _libraries

#: The objects behind the functions of ``numpy.random`` and ``random``.
NUMPY_GLOBAL: Any = numpy.random.random.__self__  # type: ignore[attr-defined]
PYTHON_GLOBAL: Any = random.seed.__self__  # type: ignore[attr-defined]

Saved = tuple[Any, ...]


def resolve(seed: int | None) -> int:
    """Checks a user's seed. None draws one from ``numpy.random``."""
    if seed is None:
        return int(numpy.random.randint(2**63, dtype=numpy.int64))
    return _checks.whole("seed", seed, 0, 2**64 - 1)


@functools.cache
def launcher_rank() -> int:
    """This process's MPI rank. The launcher's variables reach workers too, which MPI does not."""
    names = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK")
    return next((int(os.environ[name]) for name in names if name in os.environ), 0)


def _digest(purpose: str, numbers: tuple[int, ...]) -> bytes:
    return hashlib.sha256((purpose + " %d" * len(numbers) % numbers).encode()).digest()


def number(purpose: str, *numbers: int) -> int:
    """64 random bits."""
    return int.from_bytes(_digest(purpose, numbers)[:8], "little")


def bits(purpose: str, *numbers: int) -> numpy.random.PCG64:
    """Random bits that NumPy promises to keep the same in every version."""
    return numpy.random.PCG64(int.from_bytes(_digest(purpose, numbers), "little"))


# The generators' own getters and setters walk their state word by word, which takes as long as
# loading a light batch. So it is saved and restored as bytes.
_TWISTER = ctypes.c_char * (624 * 4 + 4)  # The key and the position in it.
_PYTHON_STATE = _TWISTER.from_address(id(PYTHON_GLOBAL) + object.__basicsize__)


@functools.lru_cache(maxsize=1)
def _numpy_state(twister: numpy.random.MT19937) -> ctypes.Array[ctypes.c_char]:
    return _TWISTER.from_address(twister.ctypes.state_address)


def _find_spare() -> ctypes.Array[ctypes.c_char]:
    """NumPy makes normal deviates in pairs, and keeps the second outside the bit generator."""
    probe, pattern = numpy.random.RandomState(0), struct.pack("id", 1, math.pi)
    probe.set_state(("MT19937", numpy.ones(624, "u4"), 0, 1, math.pi))
    offset = ctypes.string_at(id(probe), type(probe).__basicsize__).index(pattern)
    return (ctypes.c_char * len(pattern)).from_address(id(NUMPY_GLOBAL) + offset)


_SPARE = _find_spare()


_python_seed = _random.Random.seed  # Without the checks of its subclass.
_PYTHON_WORDS = (ctypes.c_char * (624 * 4)).from_address(ctypes.addressof(_PYTHON_STATE) + 4)
_SPENT, _NO_SPARE = struct.pack("i", 624), bytes(len(_SPARE))


def seed_globals(purpose: str, numbers: tuple[int, ...]) -> None:
    # Both are Mersenne Twisters, which one key would make draw the same numbers.
    digest, source = _digest(purpose, numbers), NUMPY_GLOBAL._bit_generator
    if type(source) is numpy.random.MT19937 and any(digest[12:16]):
        # Python expands a key of four words as NumPy does, in less than half the time.
        _python_seed(PYTHON_GLOBAL, int.from_bytes(digest[:16], "little"))
        _numpy_state(source).raw, _SPARE.raw = _PYTHON_WORDS.raw + _SPENT, _NO_SPARE
    else:
        numpy.random.seed(numpy.frombuffer(digest, "<u4", 4))
    _python_seed(PYTHON_GLOBAL, int.from_bytes(digest[16:], "little"))
    PYTHON_GLOBAL.gauss_next = None
    _libraries.seed(digest[12:20])


def save_globals() -> Saved:
    source = NUMPY_GLOBAL._bit_generator
    state = _numpy_state(source).raw if type(source) is numpy.random.MT19937 else source.state
    return source, state, _SPARE.raw, _PYTHON_STATE.raw, PYTHON_GLOBAL.gauss_next, _libraries.save()


def restore_globals(saved: Saved) -> None:
    source, state, spare, _PYTHON_STATE.raw, PYTHON_GLOBAL.gauss_next, others = saved
    if NUMPY_GLOBAL._bit_generator is not source:
        numpy.random.set_bit_generator(source)  # type: ignore[attr-defined]
    if type(state) is bytes:
        _numpy_state(source).raw = state
    else:
        source.state = state
    _SPARE.raw = spare
    if others:
        _libraries.restore(*others)
