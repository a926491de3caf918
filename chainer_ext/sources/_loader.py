"""Turns a task into a batch, in the trainer's process or in a worker."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import chainer
import numpy

from chainer_ext.batching import (
    ConvertedBatch,
    Stacked,
    Stacker,
    concat_examples,
    detach,
    join_columns,
    stacking_padding,
    to_batch,
)
from chainer_ext.core import (
    BadExample,
    Converter,
    Dataset,
    Example,
    ResultWriter,
    Salvaged,
    Scope,
    Span,
    Task,
    call_user_code,
)
from chainer_ext.sources._columns import plain_arrays, select
from chainer_ext.sources._refills import RefillGuard
from chainer_ext.sources._shared import SplitTask, WholeTask
from chainer_ext.sources._sources import TolerantSource, is_stored, raise_with_note, source_for


class LoadOptions(NamedTuple):
    converter: Converter | None
    #: The rank that keys the random streams.
    rank: int
    #: Whether an example that raises is left out or replaced.
    tolerates_errors: bool


class Loader:
    """Reads from a dataset, and runs the iterator's converter.

    Args:
        changes: Whether the dataset may rewrite the memory of examples that it has returned.
    """

    def __init__(self, dataset: Dataset, options: LoadOptions, changes: bool) -> None:
        self.dataset, self._options, self._changes = dataset, options, changes
        self.converter = converter = options.converter
        self.source = source_for(dataset)
        if options.tolerates_errors:
            self.source = TolerantSource(self.source)
        self.guard = RefillGuard(changes or None, {})
        #: None unless the converter only stacks and pads, which we can do a column at a time.
        self._padding = stacking_padding(converter)
        #: The commonest case, whose whole cost should be the gather.
        self._arrays = plain_arrays(dataset) if self._padding else ()
        self._arguments = (None,) if converter is not None and _takes_device(converter) else ()

    def __reduce__(self) -> tuple[object, ...]:
        return Loader, (self.dataset, self._options, self._changes)

    def load(self, task: Task) -> object:
        """The batch, read in this thread."""
        indices = task.indices
        if self._arrays and task.convert and self.dataset._datasets is self._arrays:  # type: ignore[attr-defined]
            return ConvertedBatch(tuple([a.take(indices, 0) for a in self._arrays]), len(indices))
        batch: list[Example] | None = None
        bad: list[BadExample] = []
        try:
            if selection := select(self.dataset, indices):
                if task.convert and self._padding:
                    return ConvertedBatch(
                        join_columns(selection.layout, selection.stack(), *self._padding),
                        len(indices),
                    )
                batch = selection.batch()
            elif is_stored(self.dataset):
                batch = [self.dataset[index] for index in indices.tolist()]
        except Exception:
            if not self._options.tolerates_errors:
                raise
        if batch is None:
            batch = []
            for span in task.spans:
                if batch and not self.source.is_divisible:  # The next call may reuse their memory.
                    batch = detach(batch)
                scope, examples = self._examples(span, bad)
                batch += call_user_code(scope, self.guard.collect, examples, scope)
        return self.finish(batch, task, bad)

    def write(self, task: Task, writer: ResultWriter) -> object:
        """The batch, read in a worker process, in a form that `rebuild` takes."""
        indices = task.indices
        stacked: Stacked | None = None
        bad: list[BadExample] = []

        def freeze(example: Example, row: int) -> Example:
            try:
                return detach(example) if task.convert else writer.freeze(example)
            except Exception as error:
                raise TypeError(
                    f"the example at index {indices[row]}, a {type(example).__name__}, "
                    f"cannot be sent from a worker: {error}"
                ) from error

        try:
            if selection := select(self.dataset, indices):  # So no converter sees the dataset.
                stacked = selection.layout, selection.stack()
        except Exception:
            if not self._options.tolerates_errors:
                raise
        if stacked is None:
            # Stack in shared memory only what will be sent as it is.
            is_final = self._padding or not task.convert
            stacker = Stacker(len(indices), writer.empty if is_final else numpy.empty, freeze)
            for span in task.spans:
                scope, examples = self._examples(span, bad)
                call_user_code(scope, stacker.extend, examples)
            stacked = stacker.result()
        if not task.convert:
            return _salvaged(stacked, bad)
        if self._padding and isinstance(stacked, tuple):
            return _salvaged(
                ConvertedBatch(join_columns(*stacked, *self._padding), len(stacked[1][0])), bad
            )
        return self.finish(to_batch(stacked), task, bad)

    def rebuild(self, result: Stacked | ConvertedBatch | Salvaged) -> object:
        if isinstance(result, Salvaged):
            return result._replace(batch=self.rebuild(result.batch))
        return result if isinstance(result, ConvertedBatch) else to_batch(result)

    def share(self, task: Task) -> SplitTask | WholeTask:
        """The task, for threads."""
        with suppress(Exception):  # The threads will meet it again.
            if not self.source.is_divisible or select(self.dataset, task.indices):
                return WholeTask(self, task)
        return SplitTask(self, task)

    def _examples(self, span: Span, bad: list[BadExample]) -> tuple[Scope, Iterator[Example]]:
        scope = self.scope("examples", span)
        # The indices are NumPy's integers, as Chainer passes them.
        return scope, self.source.examples(span, enumerate(span.indices.flat), scope, bad)

    def scope(self, purpose: str, span: Span) -> Scope:
        (seed, epoch, restarts), rank = span.key, self._options.rank
        return Scope(purpose, (seed, rank, epoch, restarts, span.position), epoch, rank)

    def finish(self, batch: list[Example], task: Task, bad: list[BadExample]) -> object:
        """Converts the batch, if the task asks for that and there is anything to convert."""
        if not (task.convert and batch):
            return _salvaged(batch, bad)
        assert self.converter is not None
        length = len(batch)
        try:
            if self._padding:
                arrays = concat_examples(batch, None, *self._padding)
            else:
                scope = self.scope("converter", task.spans[0])
                arrays = call_user_code(scope, self.converter, batch, *self._arguments)
        except Exception as error:
            raise_with_note(error, f"while converting {task}")
        return _salvaged(ConvertedBatch(arrays, length), bad)


def _salvaged(batch: object, bad: list[BadExample]) -> object:
    return Salvaged(batch, bad) if bad else batch


def _takes_device(converter: Converter) -> bool:
    """Tells Chainer's ``converter(batch, device)`` from a function of the batch alone."""
    if isinstance(converter, getattr(chainer.dataset, "Converter", ())) or hasattr(
        converter, "__is_decorated_converter"
    ):
        return True
    try:
        others = list(inspect.signature(converter).parameters.values())[1:2]
    except ValueError:  # Some built-in functions have no signature.
        return False
    return any(
        other.kind in (other.POSITIONAL_ONLY, other.POSITIONAL_OR_KEYWORD)
        and (other.name == "device" or other.default is other.empty)
        for other in others
    )
