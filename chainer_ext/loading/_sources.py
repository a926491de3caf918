"""The ways to read a batch."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import chainer
import numpy

from chainer_ext import messages
from chainer_ext.data.columns import GATHER_ERRORS
from chainer_ext.loading._sink import BadExample, Claims, Failure, Sink
from chainer_ext.loading._task import Span, Task
from chainer_ext.protocols import Dataset, Example, Indices
from chainer_ext.user_code.calling import Scope, call_user_code
from chainer_ext.user_code.randomness import HeldGenerators

_MIXINS_GETITEM = chainer.dataset.DatasetMixin.__getitem__


class Source(Protocol):
    @property
    def is_divisible(self) -> bool:
        """Whether several threads can read one task into one sink."""

    def read(self, task: Task, sink: Sink) -> None: ...


class DirectSource(NamedTuple):
    """Reads a batch that needs no user code, and so no seeding: columns, or stored examples."""

    add_to: Callable[[Sink], None]
    fallback: Source
    is_divisible: bool = False

    def read(self, task: Task, sink: Sink) -> None:
        try:
            return self.add_to(sink)
        except GATHER_ERRORS:
            sink.clear()  # Reading one by one shows which example is to blame.
        self.fallback.read(task, sink)


class ItemSource:
    """Reads ``dataset[i]``. With `tolerates_errors`, it tries substitutes for one that raises."""

    is_divisible = True

    def __init__(
        self, dataset: Dataset, rank: int, tolerates_errors: bool, held: HeldGenerators
    ) -> None:
        self._dataset: Any = dataset
        self._rank = rank
        self._tolerates_errors = tolerates_errors
        self._held = held

    def read(self, task: Task, sink: Sink) -> None:
        for span in task.spans:
            if claims := sink.claim(span):
                scope = scope_of("examples", span, self._rank, self._held)
                examples = self._examples(span, claims, scope, sink)
                call_user_code(scope, sink.add_examples, examples, scope)

    def _reader(self) -> Callable[[numpy.intp], Example]:
        # For an integer, Chainer's own `__getitem__` only passes it on.
        passes_on = type(self._dataset).__getitem__ is _MIXINS_GETITEM
        return self._dataset.get_example if passes_on else self._dataset.__getitem__  # type: ignore[no-any-return]

    def _examples(self, span: Span, claims: Claims, scope: Scope, sink: Sink) -> Iterator[Example]:
        read = self._reader()
        for scope.offset, index in claims:  # The scope tells `current_rng` which example it is.
            try:
                yield read(index)
                continue
            except Exception as error:
                self._note(error, index, span, scope, sink)
            for substitute in () if span.substitutes is None else span.substitutes[scope.offset]:
                scope.generator = None  # The substitute gets the draws that the example would have.
                try:
                    yield read(substitute)
                    break
                except Exception as error:
                    self._note(error, substitute, span, scope, sink)

    def _note(
        self, error: Exception, index: numpy.intp, span: Span, scope: Scope, sink: Sink
    ) -> None:
        error = with_note(error, f"while loading index {index} of {type(self._dataset).__name__}")
        if not self._tolerates_errors:
            raise error
        position = span.position + (scope.offset or 0)
        sink.bad_examples.append(BadExample(span.key, position, int(index), Failure(error)))


class BulkSource(ItemSource):
    """Reads each span with one call of ``__getitems__``."""

    is_divisible = False

    def _examples(self, span: Span, claims: Claims, scope: Scope, sink: Sink) -> Iterator[Example]:
        try:
            examples = self._read(span.indices)
        except Exception as error:
            if not self._tolerates_errors:
                where = f"{messages.list_indices(span.indices)} of {type(self._dataset).__name__}"
                raise with_note(error, f"while loading {where}")  # noqa: B904
        else:
            yield from examples
            return
        yield from super()._examples(span, claims, scope, sink)

    def _reader(self) -> Callable[[numpy.intp], Example]:
        return lambda index: self._read(numpy.array([index]))[0]

    def _read(self, indices: Indices) -> list[Example]:
        found = self._dataset.__getitems__(indices.tolist())
        if isinstance(found, Mapping):
            raise TypeError("__getitems__ must return a list of examples, not a dict")
        if len(examples := list(found)) != len(indices):
            raise ValueError(
                f"__getitems__ returned {len(examples)} examples for {len(indices)} indices"
            )
        return examples


def scope_of(purpose: str, span: Span, rank: int, held: HeldGenerators) -> Scope:
    seed, epoch, restarts = span.key
    return Scope(purpose, (seed, rank, epoch, restarts, span.position), epoch, rank, held)


def source_for(dataset: Dataset) -> type[ItemSource]:
    """``__getitems__`` counts only if no class below it, nor the object, changes ``dataset[i]``.

    It is not asked of the object: a wrapper's ``__getattr__`` would offer the inner dataset's.
    """
    for names in (getattr(dataset, "__dict__", {}), *map(vars, type(dataset).__mro__)):
        if names.get("__getitems__") is not None:
            return BulkSource
        if "__getitems__" in names or "__getitem__" in names or "get_example" in names:
            break
    return ItemSource


def is_stored(dataset: Dataset) -> bool:
    """Whether the examples lie ready in containers, so that reading them runs no user code."""
    kind = type(dataset)
    if kind is chainer.datasets.SubDataset and "get_example" not in vars(dataset):
        return is_stored(vars(dataset)["_dataset"])
    if kind is chainer.datasets.TupleDataset:
        return all(map(is_stored, vars(dataset)["_datasets"]))
    return kind in (list, tuple, range, numpy.ndarray)


def with_note(error: Exception, note: str) -> Exception:
    if isinstance(error, StopIteration):  # It would pass for the end of the data.
        cause, error = error, RuntimeError(f"StopIteration was raised {note}")
        error.__cause__ = cause
    else:
        messages.add_note(error, note)
    return error
