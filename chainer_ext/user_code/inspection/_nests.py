"""Nests: values within tuples, lists and dicts, as examples and converted batches are.

A list may be a container or a single value, such as a sentence or a column of sentences. It is a
container unless the caller's `is_leaf` says otherwise.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from itertools import repeat
from typing import Any, NamedTuple

import numpy

from chainer_ext.protocols import Example

IsLeaf = Callable[[Example], bool]


class Layout(NamedTuple):
    """The top level of a nest: how a sequence of fields makes an example."""

    kind: type | None  # tuple, dict, or None for a single bare field.
    keys: tuple[Any, ...] = ()

    @classmethod
    def of(cls, example: Example) -> Layout:
        kind = type(example)
        if kind is dict:
            return cls(dict, tuple(example))
        return cls(tuple if kind is tuple else None)

    def split(self, example: Example) -> Sequence[Example]:
        if self.kind is None:
            return (example,)
        return example if self.kind is tuple else [example[key] for key in self.keys]

    def join(self, fields: Sequence[Example]) -> Example:
        if self.kind is None:
            return fields[0]
        return tuple(fields) if self.kind is tuple else dict(zip(self.keys, fields))

    def rows(self, columns: Sequence[Sequence[Example]]) -> Sequence[Example]:
        if self.kind is None:
            return columns[0]
        if self.kind is tuple:
            return list(zip(*columns))
        return list(map(dict, map(zip, repeat(self.keys), zip(*columns))))

    def columns(self, rows: Sequence[Example]) -> list[Sequence[Example]] | None:
        """The inverse of `rows`, or None unless all rows have this layout and one length."""
        if self.kind is None:
            return [rows]
        if set(map(type, rows)) != {self.kind} or len(set(map(len, rows))) != 1:
            return None
        if self.kind is tuple:
            return list(zip(*rows))
        is_alike = all(row.keys() == set(self.keys) for row in rows)
        return [[row[key] for row in rows] for key in self.keys] if is_alike else None


def _is_container(value: object, is_leaf: IsLeaf | None) -> bool:
    is_named_tuple = isinstance(value, tuple) and hasattr(value, "_make")
    is_nest = is_named_tuple or isinstance(value, dict) or type(value) in (tuple, list)
    return is_nest and not (is_leaf and is_leaf(value))


def map_leaves(function: Callable[[Any], Any], nest: Any, is_leaf: IsLeaf | None = None) -> Any:
    """A nest of the same structure, with `function` applied to each leaf."""
    if not _is_container(nest, is_leaf):
        return function(nest)
    if not isinstance(nest, dict):
        make = getattr(nest, "_make", type(nest))
        return make([map_leaves(function, item, is_leaf) for item in nest])
    result = copy.copy(nest)
    for key, value in nest.items():  # Not by `update`, which adds in a Counter.
        if (mapped := map_leaves(function, value, is_leaf)) is not value:
            result[key] = mapped
    return result


def leaves(nest: Any, is_leaf: IsLeaf | None = None) -> Iterator[Any]:
    """What `map_leaves` would visit. A container is entered once, so it may hold itself."""
    todo, entered = [nest], {}
    while todo:
        part = todo.pop()
        if not _is_container(part, is_leaf):
            yield part
        elif id(part) not in entered:
            entered[id(part)] = part
            todo += list(part.values() if isinstance(part, dict) else part)[::-1]


def call_with(function: Callable[..., Example], arrays: Example) -> Example:
    """Passes a converted batch as Chainer's updaters do."""
    if isinstance(arrays, dict):
        return function(**arrays)
    return function(*arrays if isinstance(arrays, tuple) else [arrays])


def is_list(value: object) -> bool:
    return isinstance(value, list)


def is_number_list(value: object) -> bool:
    """Whether this is a list of numbers, as tokenizers give, or an empty one."""
    kinds = set(map(type, value)) if isinstance(value, list) else {object}
    return all(issubclass(kind, (int, float, numpy.number, numpy.bool_)) for kind in kinds)
