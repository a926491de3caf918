"""The shapes that examples take: a tuple, a dict or a bare value, and nests of them."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from itertools import repeat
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
        result.update({key: map_leaves(function, value) for key, value in nest.items()})
        return result
    if type(nest) in (tuple, list):
        return type(nest)([map_leaves(function, item) for item in nest])
    if isinstance(nest, tuple) and hasattr(nest, "_make"):
        return nest._make([map_leaves(function, item) for item in nest])
    return function(nest)


def leaves(nest: Any) -> Iterator[Any]:
    found: list[Any] = []
    map_leaves(found.append, nest)
    return iter(found)


def detach(example: Example) -> Example:
    """A copy of `example`, safe from a dataset that refills its memory."""
    return map_leaves(_copy, example)


def _copy(leaf: Example) -> Example:
    if isinstance(leaf, numpy.ndarray) and not leaf.dtype.hasobject:
        return leaf.copy("K")
    try:
        return copy.deepcopy(leaf)
    except Exception:  # A handle, a lock or a module is shared.
        return leaf
