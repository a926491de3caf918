"""Seeds the global generators for a call of user code, and puts them back afterwards."""

from __future__ import annotations

import ctypes
import functools
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy

from chainer_ext.systems import call_locked, system
from chainer_ext.user_code.randomness import _keys, _libraries

#: The objects behind the functions of ``numpy.random`` and ``random``.
NUMPY_GLOBAL: Any = numpy.random.random.__self__  # type: ignore[attr-defined]
PYTHON_GLOBAL: Any = random.seed.__self__  # type: ignore[attr-defined]

#: Before NumPy 1.24 there is no getter, and no way to replace the bit generator either.
bit_generator = getattr(numpy.random, "get_bit_generator", lambda: NUMPY_GLOBAL._bit_generator)

# A forked worker seeds NumPy's generator, so it must not inherit that lock from a drawing thread.
system.on_fork(
    before=lambda: bit_generator().lock.acquire(),
    after_in_parent=lambda: bit_generator().lock.release(),
    after_in_child=lambda: bit_generator().lock.release(),
)


def use_bit_generator(kind: type) -> None:
    """Makes ``numpy.random`` draw from a bit generator of this class, as the trainer's does."""
    if type(bit_generator()) is not kind:
        numpy.random.set_bit_generator(kind())  # type: ignore[attr-defined]


def seed_globals(purpose: str, numbers: tuple[int, ...]) -> None:
    # NumPy's and Python's are Mersenne Twisters, which one key would make draw the same numbers.
    digest = _keys.digest(purpose, numbers)
    source = bit_generator()
    if type(source) is numpy.random.MT19937 and any(digest[12:16]):
        # Python expands a key of four words exactly as NumPy does. Between two batches the caches
        # are cold, and NumPy's own `seed` would then cost a light batch 8% more.
        random.seed(int.from_bytes(digest[:16], "little"))
        state: Any = "MT19937", random.getstate()[1], 624, False, 0.0
    else:
        numpy.random.seed(numpy.frombuffer(digest, "<u4", 4))
        # Seeding another bit generator keeps the cached normal deviate.
        state = {**call_locked(source.lock, NUMPY_GLOBAL.get_state, False), "has_gauss": 0}
    call_locked(source.lock, NUMPY_GLOBAL.set_state, state)
    random.seed(int.from_bytes(digest[16:], "little"))
    _libraries.seed(digest[12:20])


class SavedGlobals:
    """The global generators, saved so that user code can have them seeded.

    A signal handler may raise anywhere. So the constructor changes nothing, and the two methods
    may be repeated. Call `take_cached_normal` before the generators are used or seeded.
    """

    def __init__(self) -> None:
        self._source = source = bit_generator()
        self._python = random.getstate()
        self._others = _libraries.save()
        self._normal: list[float] = []
        self._memory = _twister_memory(source)
        self._words = call_locked(source.lock, bytes, self._memory)
        self._numpy = None if self._words else numpy.random.get_state(legacy=False)
        self._had_cached_normal = bool(self._numpy["has_gauss"]) if self._numpy else None

    def take_cached_normal(self) -> None:
        """NumPy makes normal deviates in pairs, and keeps the second outside the bit generator.

        ``get_state`` would show it, but takes as long as a light batch. So we draw one deviate:
        if the bit generator has not moved, that was the cached one.
        """
        if not self._normal:  # Drawn and stored in one call, between which no handler can run.
            self._normal += map(numpy.random.standard_normal, [None])
        if self._had_cached_normal is None:
            self._had_cached_normal = self._memory.raw == self._words

    def restore(self) -> None:
        self.take_cached_normal()
        if bit_generator() is not self._source:
            numpy.random.set_bit_generator(self._source)  # type: ignore[attr-defined]
        # A thread that drew from half a state could crash the process.
        call_locked(self._source.lock, self._restore_numpy)
        random.setstate(self._python)
        _libraries.restore(*self._others)

    def _restore_numpy(self) -> None:
        cached_normal = self._normal[0] if self._had_cached_normal else 0.0
        NUMPY_GLOBAL.set_state(
            self._numpy or ("MT19937", _ANY_KEY, 0, self._had_cached_normal, cached_normal)
        )
        self._memory.raw = self._words


@contextmanager
def globals_kept() -> Iterator[None]:
    """Restores the global generators, which threads draw from. End the threads in this block."""
    saved = SavedGlobals()
    try:
        saved.take_cached_normal()
        yield
    finally:
        saved.restore()


#: Lets ``set_state`` set the cached deviate. The true words are copied in straight afterwards.
_ANY_KEY = (1,) * 624


@functools.lru_cache(maxsize=1)
def _twister_memory(source: numpy.random.BitGenerator) -> ctypes.Array[ctypes.c_char]:
    """A Mersenne Twister's 624 words and its position, at the address that NumPy documents.

    It is empty for the other bit generators, whose ``get_state`` is quick.
    """
    size = 625 * 4 if type(source) is numpy.random.MT19937 else 0
    return (ctypes.c_char * size).from_address(source.ctypes.state_address)
