"""The shapes that examples take: a tuple, a dict or a bare value, and nests of them."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from itertools import repeat
from types import MemberDescriptorType
from typing import Any, NamedTuple

import numpy

from chainer_ext.core import Example


class Layout(NamedTuple):
    """How a flat sequence of fields makes an example, or of columns a converted batch."""

    kind: type | None  # tuple, dict, or None for a single bare field.
    keys: tuple[Any, ...] = ()

    def join(self, fields: Sequence[Any]) -> Any:
        if self.kind is None:
            return fields[0]
        return tuple(fields) if self.kind is tuple else dict(zip(self.keys, fields))

    def rows(self, columns: Sequence[Sequence[Any]]) -> Sequence[Any]:
        if self.kind is None:
            return columns[0]
        if self.kind is tuple:
            return list(zip(*columns))
        return list(map(dict, map(zip, repeat(self.keys), zip(*columns))))

    def spread(self, padding: Any, width: int) -> list[Any]:
        """One padding a column, read from `padding` as Chainer's converter reads it."""
        if self.kind is None or not isinstance(padding, self.kind):
            return [padding] * width
        return [padding[key] for key in self.keys or range(width)]  # type: ignore[index]


def is_plain(dtype: numpy.dtype[Any]) -> bool:
    """Whether stacking rows of this dtype is sure to give the same dtype again."""
    return dtype.kind in "biufc" and dtype.isnative and dtype.metadata is None


def map_leaves(function: Callable[[Any], Any], nest: Any) -> Any:
    """Applies `function` to whatever in `nest` is not a tuple, list or dict."""
    if isinstance(nest, dict):
        result = copy.copy(nest)
        for key, value in nest.items():  # Not by `update`, which adds in a Counter.
            if (mapped := map_leaves(function, value)) is not value:
                result[key] = mapped
        return result
    if type(nest) in (tuple, list):
        return type(nest)([map_leaves(function, item) for item in nest])
    if _is_named_tuple(nest):
        return nest._make([map_leaves(function, item) for item in nest])
    return function(nest)


def leaves(nest: Any) -> Iterator[Any]:
    """What `map_leaves` would visit. A container is entered once, so it may hold itself."""
    todo, entered = [nest], {}
    while todo:
        part = todo.pop()
        if not (isinstance(part, dict) or type(part) in (tuple, list) or _is_named_tuple(part)):
            yield part
        elif id(part) not in entered:
            entered[id(part)] = part
            todo += list(part.values() if isinstance(part, dict) else part)[::-1]


def _is_named_tuple(value: object) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_make")


def attributes_of(value: object) -> dict[str, Any]:
    """Those of an instance, in its dict or its slots."""
    slots = [
        name
        for kind in type(value).__mro__
        if "__slots__" in vars(kind)
        for name, member in vars(kind).items()
        if type(member) is MemberDescriptorType and hasattr(value, name)
    ]
    return {**getattr(value, "__dict__", {}), **{name: getattr(value, name) for name in slots}}


def detach(example: Example, copy_leaf: Callable[[Example], Example] | None = None) -> Example:
    """A copy of `example`, safe from a dataset that refills its memory."""
    try:
        return map_leaves(copy_leaf or _copy, example)
    except Exception:  # It holds itself, or a container that cannot be assigned to.
        return _copy(example)


def _copy(leaf: Example) -> Example:
    if isinstance(leaf, numpy.ndarray) and not leaf.dtype.hasobject:
        return leaf.copy("K")
    try:
        return copy.deepcopy(leaf)
    except Exception:  # A handle, a lock or a module is shared.
        return leaf
