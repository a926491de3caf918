"""Protects batches from a dataset that returns one buffer, refilled, each time.

Worker processes copy every example anyway. Elsewhere that would slow everybody down, so examples
are copied only if the first two reads of a thread gave the same memory. Objects other than
containers and dataclasses keep their identity, unless the second read changed the first's arrays.
"""

from __future__ import annotations

import copy
import dataclasses
import threading
from collections.abc import Iterator
from contextlib import suppress

import numpy

from chainer_ext.core import Array, Example, Scope, checks, gate, nests, objects

_TABLE = 64 << 20  # Bytes from which an array in an object is taken for shared data.


class RefillGuard(threading.local):
    def __init__(self, copies: bool | None, refillers: dict[int, int]) -> None:
        self._refillers = refillers  # Shared by all threads: who refills the memory at an address.
        self._copies = copies  # None until it is known.
        self._copy = nests.detach if copies else _copy_buffers
        self._first: list[Example] = []

    def collect(self, examples: Iterator[Example], scope: Scope) -> list[Example]:
        """Draws all `examples`, and copies each at once if that is needed."""
        batch = self._probe(examples, scope) if self._copies is None else []
        batch += map(self._copy, examples) if self._copies else examples
        return batch

    def _probe(self, examples: Iterator[Example], scope: Scope) -> list[Example]:
        batch: list[Example] = []
        for example in examples:
            if batch and scope.offset is None:  # Of the same call of `__getitems__`.
                batch.append(self._copy(example))
            elif not self._first:
                batch.append(self._copy(example))
                self._first = [example, _contents(example), _copy_within(example)]
            else:
                (first, contents, intact), self._first = self._first, []
                is_refilled = _contents(first) != contents
                self._copies = is_refilled or _overlap(first, example)
                if is_refilled:
                    self._claim(_addresses(first) & _addresses(example))
                    self._copy, batch = _copy_within, [intact] if batch else []
                if self._copies:
                    return [*batch, self._copy(example)]
                return [first, example] if batch else [example]  # The dataset's own objects.
        return batch

    def _claim(self, addresses: set[int]) -> None:
        me = threading.get_ident()
        if gate.in_loader_thread.get() and any(
            self._refillers.setdefault(address, me) != me for address in addresses
        ):
            checks.warn(
                "several threads refill one buffer of the dataset, so examples can be wrong: "
                "return a new array each time, or use n_threads=1 or worker processes"
            )


def _copy_buffers(example: Example) -> Example:
    """Other objects keep their identity."""
    return nests.detach(example, lambda leaf: nests.detach(leaf) if _addresses(leaf) else leaf)


def _copy_within(example: Example) -> Example:
    """Also the arrays in the attributes of other objects, of which it makes shallow copies."""

    def copy_leaf(leaf: Example) -> Example:
        if _addresses(leaf) or not (arrays := _held_arrays(leaf)):
            return _copy_buffers(leaf)
        with suppress(Exception):  # It refuses to be copied.
            twin = copy.copy(leaf)
            for name, array in arrays.items() if twin is not leaf else ():
                object.__setattr__(twin, name, nests.detach(array))
            return twin
        return leaf

    return nests.detach(example, copy_leaf)


def _held_arrays(leaf: Example) -> dict[str, Array]:
    held = objects.attributes_of(leaf).items()
    return {name: x for name, x in held if type(x) is numpy.ndarray and x.nbytes < _TABLE}


def _contents(example: Example) -> list[int]:
    held = [x for leaf in nests.leaves(example) for x in [leaf, *_held_arrays(leaf).values()]]
    return [hash(x.tobytes()) for x in held if isinstance(x, numpy.ndarray)]


def _overlap(first: Example, second: Example) -> bool:
    if first is second and isinstance(first, (list, dict)):
        return True
    return not _addresses(first).isdisjoint(_addresses(second))


def _addresses(example: Example) -> set[int]:
    """Those of the buffers in containers and dataclasses."""

    def may_hold(value: object) -> bool:
        return isinstance(value, (tuple, list, dict)) or dataclasses.is_dataclass(value)

    if address := _address(example):
        return {address}
    found = objects.find(example, lambda x: bool(_address(x)), may_hold) * may_hold(example)
    return {_address(each.value) for each in found}


def _address(value: Example) -> int:
    """Where a buffer lies, or 0 for anything else."""
    if isinstance(value, numpy.ndarray):
        return value.ctypes.data if value.size else 0
    if hasattr(type(value), "data_ptr"):  # PyTorch's tensors.
        with suppress(RuntimeError):  # A sparse one has none.
            return int(value.data_ptr())
    return id(value) if isinstance(value, bytearray) else 0
