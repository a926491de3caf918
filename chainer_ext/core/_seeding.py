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

from chainer_ext.core import _checks, _libraries
from chainer_ext.core._locks import call_locked

#: The objects behind the functions of ``numpy.random`` and ``random``.
NUMPY_GLOBAL: Any = numpy.random.random.__self__  # type: ignore[attr-defined]
PYTHON_GLOBAL: Any = random.seed.__self__  # type: ignore[attr-defined]

#: Before NumPy 1.24 there is no getter, and no way to replace the bit generator either.
bit_generator = getattr(numpy.random, "get_bit_generator", lambda: NUMPY_GLOBAL._bit_generator)

# A forked worker seeds NumPy's generator, so it must not inherit that lock from a drawing thread.
os.register_at_fork(
    before=lambda: bit_generator().lock.acquire(),
    after_in_parent=lambda: bit_generator().lock.release(),
    after_in_child=lambda: bit_generator().lock.release(),
)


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
    digest = _digest(purpose, numbers)
    # The seed is one long integer. NumPy is slow to cut that into words, so we give it the words.
    length = (len(digest.rstrip(b"\0")) + 3) // 4
    return numpy.random.PCG64(numpy.frombuffer(digest, "<u4", length))


def seed_globals(purpose: str, numbers: tuple[int, ...]) -> None:
    # NumPy's and Python's are Mersenne Twisters, which one key would make draw the same numbers.
    digest, source = _digest(purpose, numbers), bit_generator()
    if type(source) is numpy.random.MT19937 and any(digest[12:16]):
        # Python expands a key of four words exactly as NumPy does. Between two batches the caches
        # are cold, and NumPy's own `seed` would then cost a light batch 8% more.
        random.seed(int.from_bytes(digest[:16], "little"))
        state: Any = "MT19937", random.getstate()[1], 624, False, 0.0
    else:
        numpy.random.seed(numpy.frombuffer(digest, "<u4", 4))
        # Seeding another bit generator keeps the spare normal deviate.
        state = {**call_locked(source.lock, NUMPY_GLOBAL.get_state, False), "has_gauss": 0}
    call_locked(source.lock, NUMPY_GLOBAL.set_state, state)
    random.seed(int.from_bytes(digest[16:], "little"))
    _libraries.seed(digest[12:20])


class SavedGenerators:
    """The global generators, saved so that user code can have them seeded.

    A signal handler may raise anywhere. So the constructor changes nothing, and the two methods
    may be repeated. Call `take_spare` before the generators are used or seeded.
    """

    def __init__(self) -> None:
        self._source = source = bit_generator()
        self._python, self._others = random.getstate(), _libraries.save()
        self._normal: list[float] = []
        self._memory = _twister_memory(source)
        self._words = call_locked(source.lock, bytes, self._memory)
        self._numpy = None if self._words else numpy.random.get_state(legacy=False)
        self._had_spare = bool(self._numpy["has_gauss"]) if self._numpy else None

    def take_spare(self) -> None:
        """NumPy makes normal deviates in pairs, and keeps the second outside the bit generator.

        ``get_state`` would show it, but takes as long as a light batch. So we draw one deviate:
        if the bit generator has not moved, that was the spare.
        """
        if not self._normal:  # Drawn and stored in one call, between which no handler can run.
            self._normal += map(numpy.random.standard_normal, [None])
        if self._had_spare is None:
            self._had_spare = self._memory.raw == self._words

    def restore(self) -> None:
        self.take_spare()
        if bit_generator() is not self._source:
            numpy.random.set_bit_generator(self._source)  # type: ignore[attr-defined]
        # A thread that drew from half a state could crash the process.
        call_locked(self._source.lock, self._restore_numpy)
        random.setstate(self._python)
        _libraries.restore(*self._others)

    def _restore_numpy(self) -> None:
        spare = self._normal[0] if self._had_spare else 0.0
        NUMPY_GLOBAL.set_state(self._numpy or ("MT19937", _ANY_KEY, 0, self._had_spare, spare))
        self._memory.raw = self._words


#: Lets ``set_state`` set the spare deviate. The true words are copied in straight afterwards.
_ANY_KEY = (1,) * 624


@functools.lru_cache(maxsize=1)
def _twister_memory(source: numpy.random.BitGenerator) -> ctypes.Array[ctypes.c_char]:
    """A Mersenne Twister's 624 words and its position, at the address that NumPy documents.

    It is empty for the other bit generators, whose ``get_state`` is quick.
    """
    size = 625 * 4 if type(source) is numpy.random.MT19937 else 0
    return (ctypes.c_char * size).from_address(source.ctypes.state_address)
