"""Copies of examples, which are safe from a dataset that refills its memory."""

from __future__ import annotations

import argparse
import array
import copy
import sys
from collections import UserDict, UserList, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import MappingProxyType, SimpleNamespace
from typing import Any

import chainer
import numpy

from chainer_ext.protocols import Array, Example
from chainer_ext.user_code.inspection._walk import attributes_of

_NUMPYS_NUMBERS = {numpy.dtype(code).type for code in "?bhilqBHILQefdgFDG"}
IMMUTABLE = frozenset(_NUMPYS_NUMBERS | {bool, int, float, complex, str, bytes, type(None)})
_FLAT = IMMUTABLE | {numpy.ndarray}
#: Classes that keep their contents in attributes.
_RECORDS = (SimpleNamespace, argparse.Namespace, UserDict, UserList)
#: NumPy gives up the GIL to copy over 500 items, and a loading thread must then queue for it. Up to
#: so many bytes that takes far longer than the copy, so we fill a bytearray, with the GIL held.
#: The benchmark's remote row gains a tenth by that in `_copy_array`, and another in `stack_copies`.
_SMALL = 1 << 16


def copy_example(example: Example) -> Example:
    """Copies arrays, tensors, containers, dataclasses and namespaces, however nested.

    Read-only arrays and other objects are passed on as they are.
    """
    kind = type(example)
    if kind in IMMUTABLE:
        return example
    # The usual examples need no copier, which would take a quarter off the threads' augment row.
    if kind is numpy.ndarray and example.flags.writeable and not example.dtype.hasobject:
        return _copy_array(example)
    if kind is tuple and _FLAT.issuperset(map(type, example)):
        return tuple(map(copy_example, example))
    return _Copier(copies_everything=False).copy(example)


def _copy_array(values: Array) -> Array:
    is_small = values.size > 500 and values.nbytes <= _SMALL
    is_plain = type(values) is numpy.ndarray and values.dtype.kind in "biufc"
    if is_small and is_plain and values.flags.c_contiguous:
        return numpy.ndarray(values.shape, values.dtype, bytearray(values.data))
    return values.copy("K")


def stack_copies(arrays: Sequence[Array]) -> Array:
    """Stacks plain arrays of numbers that have one shape and one dtype."""
    first = arrays[0]
    if first.nbytes <= _SMALL:
        with suppress(TypeError):  # One of them is not contiguous.
            memory = bytearray().join(arrays)  # type: ignore[arg-type]
            return numpy.ndarray((len(arrays), *first.shape), first.dtype, memory)
    return numpy.array(arrays, first.dtype)


def detach(example: Example) -> Example:
    """Like `copy_example`, but it also copies read-only arrays and all objects that allow it."""
    return _Copier(copies_everything=True).copy(example)


def is_shareable(values: Array) -> bool:
    """Whether an array is read-only, so that it need not be copied."""
    flags = values.flags
    if flags.writeable:
        return False
    # `broadcast_to` and sliding windows give read-only views of memory that may well be refilled.
    owner: Any = values
    while getattr(owner, "base", None) is not None:
        owner = owner.base
    is_refillable = isinstance(owner, numpy.ndarray) and owner.flags.writeable
    is_window = type(values.base).__name__ == "DummyArray" or not flags.forc
    return not (is_window and is_refillable)


class _Copier:
    def __init__(self, copies_everything: bool) -> None:
        self._copies_everything = copies_everything
        #: The copy of each container by the original's id, since one may hold itself.
        self._copies: dict[int, Any] = {}

    def copy(self, value: Any) -> Any:
        kind = type(value)
        if kind in IMMUTABLE:
            return value
        if isinstance(value, numpy.ndarray):
            return self._array(value)
        if kind is tuple:
            return tuple([self.copy(item) for item in value])
        if id(value) in self._copies:
            return self._copies[id(value)]
        if isinstance(value, tuple) and hasattr(kind, "_make"):
            return kind._make([self.copy(item) for item in value])
        if isinstance(value, (dict, list, deque, *_RECORDS)) or _is_dataclass(kind):
            return self._container(value)
        if kind is MappingProxyType:
            return MappingProxyType({key: self.copy(item) for key, item in value.items()})
        if kind is chainer.Variable and value.creator_node is None:
            values = self.copy(value.array)
            return kind(values, name=value.name, requires_grad=value.requires_grad)
        return self._leaf(value)

    def _array(self, values: Array) -> Array:
        if not self._copies_everything and is_shareable(values):
            return values
        result = _copy_array(values)
        if result.dtype == object:
            for place, item in enumerate(values.flat):
                result[numpy.unravel_index(place, values.shape)] = self.copy(item)
        return result

    def _container(self, value: Any) -> Any:
        twin = self._copies[id(value)] = _shallow_copy(value)
        # The methods of the base classes, since a subclass may forbid assignments.
        if isinstance(twin, dict):
            for key, item in list(dict.items(twin)):
                dict.__setitem__(twin, key, self.copy(item))
        elif isinstance(twin, (list, deque)) and not IMMUTABLE.issuperset(map(type, twin)):
            assign: Callable[..., None] = (list if isinstance(twin, list) else deque).__setitem__
            for place, item in enumerate(value):
                assign(twin, place, self.copy(item))
        if type(twin) not in (dict, list):
            for name, item in attributes_of(value).items():
                if (
                    isinstance(name, str)
                    and name != "__dict__"
                    and (own := self.copy(item)) is not item
                ):
                    object.__setattr__(twin, name, own)
        return twin

    def _leaf(self, value: Any) -> Any:
        if isinstance(value, numpy.void):  # A record is a view of its array.
            return value.copy()
        if isinstance(value, (bytearray, array.array, set)):
            return copy.copy(value)
        if isinstance(value, memoryview):
            return memoryview(numpy.array(value))  # type: ignore[arg-type]
        if isinstance(value, chainer.backends.cuda.ndarray):
            with value.device:
                return value.copy()
        if issubclass(type(value), getattr(sys.modules.get("torch"), "Tensor", ())):
            return value.clone()
        if self._copies_everything:
            with suppress(Exception):  # A handle, a lock or a module is shared.
                return copy.deepcopy(value)
        return value


def _is_dataclass(kind: type) -> bool:
    return hasattr(kind, "__dataclass_fields__") or hasattr(kind, "__attrs_attrs__")


def _shallow_copy(value: Any) -> Any:
    with suppress(Exception):
        twin = copy.copy(value)
        if twin is not value:
            return twin
    # A dict that is frozen, or that answers for attributes, defeats the module `copy`.
    kind: Any = type(value)
    twin = kind.__new__(kind)
    if isinstance(value, dict):
        dict.update(twin, value)
    elif isinstance(value, list):
        list.extend(twin, value)
    for name, item in attributes_of(value).items():
        object.__setattr__(twin, name, item)
    return twin


def is_tensor(value: object) -> bool:
    """Whether this is a tensor of PyTorch, which is not imported for that."""
    return issubclass(type(value), getattr(sys.modules.get("torch"), "Tensor", ()))


def copy_array(value: Any) -> Any:
    """A copy of an array of NumPy, CuPy or PyTorch. Anything else as it is."""
    if isinstance(value, numpy.ndarray):
        return value.copy("K")
    if isinstance(value, numpy.void):  # A record is a view of its array.
        return value.copy()
    if isinstance(value, chainer.backends.cuda.ndarray):
        with value.device:
            return value.copy()
    return value.clone() if is_tensor(value) else value


def owner_of(array: Array) -> Array:
    """The array whose memory `array` is a view of, or itself."""
    owner = array
    base: Any = array.base
    while base is not None:
        if isinstance(base, numpy.ndarray):
            owner = base
        base = getattr(base, "base", None)  # `as_strided` puts an object of its own in between.
    return owner
