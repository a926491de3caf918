"""The ways to read the examples of a span."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import chain
from typing import Any, NoReturn, Protocol

import chainer
import numpy

from chainer_ext.core import (
    BadExample,
    Dataset,
    Example,
    Failure,
    Indices,
    Scope,
    Span,
    add_note,
    describe,
)

_MIXINS_GETITEM = chainer.dataset.DatasetMixin.__getitem__
#: Examples to load: the offset of each in its span, and its index.
Claims = Iterator[tuple[int, numpy.intp]]


class Source(Protocol):
    #: Whether threads can share the examples of a span.
    is_divisible: bool

    def examples(
        self, span: Span, claims: Claims, scope: Scope, bad: list[BadExample]
    ) -> Iterator[Example]:
        """Yields the examples, or adds them to `bad`. It is consumed behind the gate."""

    def example(self, index: numpy.intp) -> Example: ...


class ItemSource:
    is_divisible = True

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset

    def examples(
        self, span: Span, claims: Claims, scope: Scope, bad: list[BadExample]
    ) -> Iterator[Example]:
        dataset: Any = self.dataset
        # For an integer, Chainer's own `__getitem__` only passes it on.
        passes_on = getattr(type(dataset), "__getitem__", None) is _MIXINS_GETITEM
        read = dataset.get_example if passes_on else None
        try:
            for scope.offset, index in claims:
                yield dataset[index] if read is None else read(index)
        except Exception as error:
            self._blame(error, index)

    def example(self, index: numpy.intp) -> Example:
        try:
            return self.dataset[index]
        except Exception as error:
            self._blame(error, index)

    def _blame(self, error: Exception, index: numpy.intp) -> NoReturn:
        raise_with_note(error, f"while loading index {index} of {type(self.dataset).__name__}")


class BulkSource:
    is_divisible = False

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset

    def examples(
        self, span: Span, claims: Claims, scope: Scope, bad: list[BadExample]
    ) -> Iterator[Example]:
        yield from self._read(span.indices)

    def example(self, index: numpy.intp) -> Example:
        return self._read(numpy.array([index]))[0]

    def _read(self, indices: Indices) -> list[Example]:
        try:
            found = self.dataset.__getitems__(indices.tolist())  # type: ignore[attr-defined]
            if isinstance(found, Mapping):
                raise TypeError("__getitems__ must return a list of examples, not a dict")
            examples = list(found)
            if len(examples) != len(indices):
                raise ValueError(
                    f"__getitems__ returned {len(examples)} examples for {len(indices)} indices"
                )
        except Exception as error:
            where = f"{describe(indices)} of {type(self.dataset).__name__}"
            raise_with_note(error, f"while loading {where}")
        return examples


class TolerantSource:
    """Tries the spares of an example that raises, and leaves it out if there are none."""

    def __init__(self, source: Source) -> None:
        self._source, self.is_divisible = source, source.is_divisible

    def example(self, index: numpy.intp) -> Example:
        return self._source.example(index)

    def examples(
        self, span: Span, claims: Claims, scope: Scope, bad: list[BadExample]
    ) -> Iterator[Example]:
        if not self.is_divisible:
            with suppress(Exception):  # One by one shows which are to blame.
                yield from self._source.examples(span, claims, scope, bad)
                return
        for scope.offset, index in claims:
            spares = () if span.spares is None else span.spares[scope.offset]
            for candidate in chain([index], spares):
                try:
                    example = self.example(candidate)
                except Exception as error:
                    position = span.position + scope.offset
                    bad.append(BadExample(span.key, position, int(candidate), Failure(error)))
                    scope.generator = None
                else:
                    yield example
                    break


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
    add_note(error, note)
    raise error
