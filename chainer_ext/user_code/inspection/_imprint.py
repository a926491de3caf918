"""Notes the state of some objects, to tell later whether any has been edited."""

from __future__ import annotations

import types
import zlib
from collections.abc import Collection, Iterable
from itertools import islice
from operator import is_
from typing import Any

import numpy

from chainer_ext.protocols import Array
from chainer_ext.user_code.inspection._copies import IMMUTABLE
from chainer_ext.user_code.inspection._walk import Predicate, attributes_of, is_opaque, parts_of

_LONG = 1000  # Items of a list.


class Imprint:
    """What each object refers to, and a checksum of each small array.

    Args:
        may_hold: Says which of the `objects` to look into.
        ignored: The names of attributes that do not count.
        most_bytes: The size of the largest array that counts. All together may have twice that.
        most_items: How many items of a container count, or None for all.
    """

    def __init__(
        self,
        objects: Iterable[Any],
        may_hold: Predicate,
        ignored: Collection[str],
        most_bytes: int,
        most_items: int | None,
    ) -> None:
        self._ignored, self._most_items = ignored, most_items
        self._holders: list[tuple[object, list[object]]] = []
        self._arrays: list[tuple[Any, object]] = []
        bytes_left = 2 * most_bytes
        for value in objects:
            if issubclass(type(value), numpy.ndarray):
                if value.nbytes <= min(most_bytes, bytes_left) and not _is_shared(value):
                    bytes_left -= value.nbytes
                    self._arrays.append((value, _checksum(value)))
            elif not is_opaque(value) and type(value) is not tuple and may_hold(value):
                self._holders.append((value, self._contents(value)))

    def is_outdated(self) -> bool:
        for holder, then in self._holders:
            if type(holder) is list and len(then) > _LONG:
                if not _are_equal(then, holder):
                    return True
            elif not _are_same(then, self._contents(holder)):
                return True
        return any(_checksum(array) != then for array, then in self._arrays)

    def _contents(self, value: Any) -> list[object]:
        kind, most = type(value), self._most_items
        if kind is list:
            return value[:most]  # type: ignore[no-any-return]
        if kind is dict:
            return [*islice(value, most), *islice(value.values(), most)]
        if kind is set:
            return [*islice(value, most)]
        if kind is types.FunctionType or issubclass(kind, (type, Collection)):
            parts = islice(parts_of(value), most)
            contents = [part for step, part in parts if step[1:] not in self._ignored]
        else:
            contents = [x for name, x in attributes_of(value).items() if name not in self._ignored]
        if kind.__module__ == "torch" and hasattr(kind, "_version"):
            contents.append(value._version)  # PyTorch counts the writes to a tensor.
        return contents


def _are_same(some: list[Any], others: list[Any]) -> bool:
    """The same objects, or equal numbers and texts."""
    if len(some) != len(others):
        return False
    return all(map(is_, some, others)) or all(
        one is other or (type(one) is type(other) and type(one) in IMMUTABLE and one == other)
        for one, other in zip(some, others)
    )


def _are_equal(some: list[Any], others: list[Any]) -> bool:
    """Python passes over identical items without touching them, which spares a fork's pages."""
    try:
        return some == others
    except Exception:  # An array has been replaced, which has no truth value.
        return False


def _is_shared(array: Array) -> bool:
    """Whether its memory is a mapping or the like, in which other processes see every write."""
    owner: Any = array
    while isinstance(owner, numpy.ndarray) and owner.base is not None:
        owner = owner.base
    if isinstance(owner, memoryview):
        owner = owner.obj
    return type(owner).__name__ == "mmap" or hasattr(owner, "_b_base_")  # The second is ctypes'.


def _checksum(array: Array) -> object:
    values = numpy.asarray(array)
    is_plain = values.flags.c_contiguous and values.dtype.kind in "biufc"
    return values.shape, zlib.crc32(values.data if is_plain else values.tobytes())
