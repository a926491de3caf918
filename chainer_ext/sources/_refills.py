"""Protects batches from a dataset that returns one buffer, refilled, each time.

Worker processes copy every example anyway. Elsewhere that would slow everybody down, so examples
are copied only if the first two reads of a thread gave the same memory. Objects other than
containers and dataclasses keep their identity, unless the second read changed the first's arrays.

A large array that stays the same over the first reads is taken for a table that all examples
share. It is not copied, but compared once a batch.
"""

from __future__ import annotations

import copy
import dataclasses
import threading
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

import numpy

from chainer_ext.batching import is_gpu_array
from chainer_ext.core import Array, Example, Scope, checks, gate, nests, objects

_LARGE = 64 << 10  # Bytes from which an array may be a shared table...
_READS = 8  # ...once it has stayed the same over so many reads.
_HUGE = 64 << 20  # Bytes from which an array in an object is never looked at.


class SharedTables:
    """The arrays that are not copied, each with a copy to compare it with. Threads share this."""

    def __init__(self) -> None:
        self.arrays: dict[int, tuple[Array, Array]] = {}
        #: By address, the loader thread that refills a buffer.
        self.refillers: dict[int, int] = {}

    def __contains__(self, leaf: object) -> bool:
        array = self.arrays.get(_address(leaf))
        return array is not None and _same_view(array[0], leaf)

    def have_changed(self) -> bool:
        """Whether any has. The batch must then be read again, with that array copied."""
        changed = [key for key, pair in self.arrays.copy().items() if not _same_bytes(*pair)]
        for key in changed:
            self.arrays.pop(key, None)
        return bool(changed)


class RefillGuard(threading.local):
    def __init__(self, copies: bool | None, tables: SharedTables, large: float = _LARGE) -> None:
        """A caller that cannot read a batch again passes an infinite `large`."""
        self.tables, self._large = tables, large
        self._copies = copies  # None until it is known.
        self._copy = nests.detach if copies else self._copy_buffers
        self._first: list[Example] = []
        self._candidates, self._reads = SharedTables(), 0

    def collect(self, examples: Iterator[Example], scope: Scope) -> list[Example]:
        """Draws all `examples`, and copies each at once if that is needed."""
        batch = self._probe(examples, scope) if self._copies is None else []
        while self._candidates.arrays:
            if not (one := [self._copy(example) for example in islice(examples, 1)]):
                return batch
            batch += one
            self._candidates.have_changed()
            self._reads += 1
            if self._reads == _READS:
                self.tables.arrays.update(self._candidates.arrays)
                self._candidates.arrays.clear()
        batch += map(self._copy, examples) if self._copies else examples
        return batch

    def _probe(self, examples: Iterator[Example], scope: Scope) -> list[Example]:
        """Draws examples until two reads have shown whether the dataset reuses its memory."""
        batch: list[Example] = []
        for example in examples:
            if batch and scope.offset is None:  # Of the same call of `__getitems__`.
                batch.append(self._copy(example))
            elif not self._first:
                batch.append(self._copy(example))
                self._first = [example, _contents(example), self._copy_within(example)]
            else:
                (first, contents, intact), self._first = self._first, []
                is_refilled = _contents(first) != contents
                shared = _addresses(first) & _addresses(example)
                is_reused = first is example and isinstance(first, (list, dict))
                self._copies = is_refilled or is_reused or bool(shared)
                if not self._copies:
                    return [first, example] if batch else [example]  # The dataset's own objects.
                if is_refilled:
                    self._claim(shared)
                    self._copy, batch = self._copy_within, [intact] if batch else []
                for then, now in zip(nests.leaves(intact), nests.leaves(first)):
                    is_large = isinstance(now, numpy.ndarray) and now.nbytes >= self._large
                    if is_large and _address(now) in shared and _same_bytes(then, now):
                        self._candidates.arrays[_address(now)], self._reads = (now, now.copy()), 2
                return [*batch, self._copy(example)]
        return batch

    def _claim(self, addresses: set[int]) -> None:
        me = threading.get_ident()
        if gate.in_loader_thread.get() and any(
            self.tables.refillers.setdefault(address, me) != me for address in addresses
        ):
            checks.warn(
                "several threads refill one buffer of the dataset, so examples can be wrong: "
                "return a new array each time, or use n_threads=1 or worker processes"
            )

    def _copy_buffers(self, example: Example) -> Example:
        """Copies the arrays in an example. Other objects keep their identity."""

        def copy_leaf(leaf: Example) -> Example:
            return nests.detach(leaf) if _addresses(leaf) and leaf not in self.tables else leaf

        return nests.detach(example, copy_leaf)

    def _copy_within(self, example: Example) -> Example:
        """Copies the arrays in an example, and those in the attributes of its other objects."""

        def copy_leaf(leaf: Example) -> Example:
            if _addresses(leaf) or not (arrays := _held_arrays(leaf)):
                return self._copy_buffers(leaf)
            with suppress(Exception):  # It refuses to be copied.
                twin = copy.copy(leaf)
                for name, array in arrays.items() if twin is not leaf else ():
                    object.__setattr__(twin, name, nests.detach(array))
                return twin
            return leaf

        return nests.detach(example, copy_leaf)


def _held_arrays(leaf: Example) -> dict[str, Array]:
    held = objects.attributes_of(leaf).items()
    arrays = {name: x for name, x in held if type(x) is numpy.ndarray or is_gpu_array(x)}
    return {name: x for name, x in arrays.items() if x.nbytes < _HUGE}


def _same_view(array: Array, other: Example) -> bool:
    is_array = isinstance(other, numpy.ndarray)
    return is_array and array.__array_interface__ == other.__array_interface__


def _same_bytes(one: Array, other: Array) -> bool:
    """Unlike a comparison of values, this takes NaN for equal to itself."""
    if one.dtype.hasobject or one.itemsize not in (1, 2, 4, 8):
        return not one.dtype.hasobject and one.tobytes() == other.tobytes()
    return numpy.array_equal(one.view(f"u{one.itemsize}"), other.view(f"u{one.itemsize}"))


def _contents(example: Example) -> list[object]:
    """Changes if a read rewrites the arrays of an earlier example, or its lists of numbers."""
    leaves = nests.leaves(example, nests.is_number_list)
    held = [x for leaf in leaves for x in [leaf, *_held_arrays(leaf).values()]]
    arrays = [hash(x.tobytes()) for x in held if isinstance(x, numpy.ndarray) or is_gpu_array(x)]
    return [*arrays, *(x.copy() for x in held if type(x) is list)]


def _addresses(example: Example) -> set[int]:
    """The addresses of the buffers in an example's containers and dataclasses."""

    def may_hold(value: object) -> bool:
        is_container = isinstance(value, (tuple, list, dict)) and not nests.is_number_list(value)
        return is_container or dataclasses.is_dataclass(value)

    if address := _address(example):
        return {address}
    if not may_hold(example):
        return set()
    found = objects.find(example, lambda x: bool(_address(x)), may_hold)
    return {_address(each.value) for each in found}


def _address(value: Example) -> int:
    """Where a buffer lies, or 0 for anything else."""
    if isinstance(value, numpy.ndarray):
        return value.ctypes.data if value.size else 0
    if is_gpu_array(value):
        return int(value.data.ptr)
    if hasattr(type(value), "data_ptr"):  # PyTorch's tensors.
        with suppress(RuntimeError):  # A sparse one has none.
            return int(value.data_ptr())
    return id(value) if isinstance(value, bytearray) else 0
