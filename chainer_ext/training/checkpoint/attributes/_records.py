"""The form in which changes are stored. docs/formats.md describes it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy

from chainer_ext.data.batches import to_host
from chainer_ext.protocols import Array

#: The entry that has the JSON of all holders. Their arrays lie below it.
KEY = "chainer_ext/attributes"
#: Smaller arrays share one entry of the file, since a replay buffer may have millions.
SMALL = 1 << 14


class Record(NamedTuple):
    """One node. It is named by its path, or by ``#1``, ``#2``, ... if the run has made it."""

    kind: str
    #: What it takes to make the node anew: its class, and the arguments of that.
    class_name: str
    arguments: list[Any]
    #: For a dict or an object, ``[key, value]`` for each item, or ``[key]`` for one that is left to
    #: the script. For an array, `Arrays.add`'s result. For weights, the key that they lie under.
    contents: Any
    #: For a dict or an object, the script's keys that the run has removed. For a list, its length
    #: in the script. For weights, those that are a model's own arrays.
    detail: Any = None


class Shared:
    """The objects that a resumed run has too, such as the model. A record only names them."""

    def __init__(self, find: Callable[[], dict[str, Any]]) -> None:
        self._find = find

    @cached_property
    def by_name(self) -> dict[str, Any]:
        """Most saves need none, so they are looked for on demand."""
        return self._find()

    @cached_property
    def names(self) -> dict[int, str]:
        """By id. The first name of an object counts."""
        items = reversed(self.by_name.items())
        return {id(value): name for name, value in items if value is not None}


class Arrays:
    """Collects the arrays of a save."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._small = bytearray()
        self.entries: dict[str, Any] = {}

    def add(self, array: Any) -> list[Any]:
        """Returns its shape, its dtype, its entry, and its offset there if it shares that."""
        dtype = numpy.lib.format.dtype_to_descr(array.dtype)
        if array.nbytes >= SMALL:
            key = f"{self._prefix}/{len(self.entries)}"
            self.entries[key] = array
            return [array.shape, dtype, key, None]
        offset = len(self._small)
        self._small += to_host(array).tobytes()
        return [array.shape, dtype, f"{self._prefix}/small", offset]

    def all_entries(self) -> dict[str, Any]:
        small = {f"{self._prefix}/small": numpy.frombuffer(self._small, "u1")}
        return {**self.entries, **(small if self._small else {})}


class StoredArrays:
    """The inverse of `Arrays`."""

    def __init__(self, entries: Mapping[str, Array]) -> None:
        self.entries = entries
        self._shared_entries: dict[str, Array] = {}

    @staticmethod
    def form(contents: list[Any]) -> tuple[tuple[int, ...], numpy.dtype[Any]]:
        shape, dtype = contents[:2]
        if isinstance(dtype, list):  # JSON has turned the fields of a record into lists.
            dtype = [tuple(field) for field in dtype]
        return tuple(shape), numpy.lib.format.descr_to_dtype(dtype)

    def read(self, contents: list[Any]) -> Array:
        shape, dtype = self.form(contents)
        key, offset = contents[2:]
        if offset is None:
            return self.entries[key]
        if 0 in shape:
            return numpy.empty(shape, dtype)
        if key not in self._shared_entries:
            self._shared_entries[key] = self.entries[key]
        return numpy.ndarray(shape, dtype, self._shared_entries[key], offset).copy()


def name_of(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def class_named(name: str) -> Any:
    """None unless the script has defined or imported it. Nothing is imported for it."""
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for step in path.split("."):
        found = getattr(found, step, None)
    return found if isinstance(found, type) else None
