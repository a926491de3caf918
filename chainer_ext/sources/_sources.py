"""The ways to read the examples of a span."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NoReturn, Protocol

import chainer
import numpy

from chainer_ext.core import Dataset, Example, Scope, Span, Task

#: Examples to load: the offset of each in its span, and its index.
Claims = Iterator[tuple[int, numpy.intp]]


class Source(Protocol):
    #: Whether threads can share the examples of a span.
    is_divisible: bool

    def examples(self, span: Span, claims: Claims, scope: Scope) -> Iterator[Example]:
        """Yields the examples. It is consumed behind the gate, within `scope`."""


class ItemSource:
    is_divisible = True

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset

    def examples(self, span: Span, claims: Claims, scope: Scope) -> Iterator[Example]:
        dataset = self.dataset
        try:
            for scope.offset, index in claims:
                yield dataset[index]
        except Exception as error:
            raise_with_note(error, f"while loading index {index} of {type(dataset).__name__}")


class BulkSource(ItemSource):
    is_divisible = False

    def examples(self, span: Span, claims: Claims, scope: Scope) -> Iterator[Example]:
        count = len(span.indices)
        try:
            examples = self.dataset.__getitems__(span.indices.tolist())  # type: ignore[attr-defined]
            if len(examples) != count:
                raise ValueError(
                    f"__getitems__ returned {len(examples)} examples for {count} indices"
                )
            yield from examples
        except Exception as error:
            where = f"{Task([span], False)} of {type(self.dataset).__name__}"
            raise_with_note(error, f"while loading {where}")


def source_for(dataset: Dataset) -> Source:
    """``__getitems__`` counts only if no class below it, nor the object, changes ``dataset[i]``.

    It is not asked of the object: a wrapper's ``__getattr__`` would offer the inner dataset's.
    """
    for names in (getattr(dataset, "__dict__", {}), *map(vars, type(dataset).__mro__)):
        if names.get("__getitems__") is not None:
            return BulkSource(dataset)
        if "__getitems__" in names or "__getitem__" in names or "get_example" in names:
            break
    return ItemSource(dataset)


def is_stored(dataset: Dataset) -> bool:
    """Whether the examples lie ready in containers, so that reading them runs no user code."""
    kind = type(dataset)
    if kind is chainer.datasets.SubDataset and "get_example" not in vars(dataset):
        return is_stored(vars(dataset)["_dataset"])
    if kind is chainer.datasets.TupleDataset:
        return all(map(is_stored, vars(dataset)["_datasets"]))
    return kind in (list, tuple, range, numpy.ndarray)


def raise_with_note(error: Exception, note: str) -> NoReturn:
    if isinstance(error, StopIteration):  # It would pass for the end of the data.
        raise RuntimeError(f"StopIteration was raised {note}") from error
    vars(error)["__notes__"] = [*getattr(error, "__notes__", ()), note]
    raise error
