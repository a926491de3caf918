"""Turns a task into a batch, in the trainer's process or in a worker."""

from __future__ import annotations

import inspect
from collections.abc import Iterator

import chainer
import numpy

from chainer_ext.batching import (
    ConvertedBatch,
    Stacked,
    Stacker,
    concat_examples,
    detach,
    join_columns,
    to_batch,
)
from chainer_ext.core import (
    Converter,
    Dataset,
    Example,
    ResultWriter,
    Scope,
    Span,
    Task,
    call_user_code,
    seeding,
)
from chainer_ext.sources._columns import select
from chainer_ext.sources._refills import RefillGuard
from chainer_ext.sources._shared import SplitTask, WholeTask
from chainer_ext.sources._sources import is_stored, raise_with_note, source_for


class Loader:
    """Reads from a dataset, and runs the iterator's converter.

    Args:
        changes: Whether the dataset may rewrite the memory of examples that it has returned.
    """

    def __init__(self, dataset: Dataset, converter: Converter | None, changes: bool) -> None:
        self.dataset = dataset
        self.converter = converter
        self.source = source_for(dataset)
        self._only_stacks = converter in (concat_examples, chainer.dataset.concat_examples)
        self._arguments = (None,) if converter is not None and _takes_device(converter) else ()
        self._changes = changes
        self.guard = RefillGuard(changes or None, {})

    def __reduce__(self) -> tuple[object, ...]:
        return Loader, (self.dataset, self.converter, self._changes)

    def load(self, task: Task) -> list[Example] | ConvertedBatch:
        """The batch, read in this thread."""
        indices = task.indices
        batch: list[Example] = []
        if selection := select(self.dataset, indices):
            if task.convert and self._only_stacks:
                return ConvertedBatch(selection.layout.join(selection.stack()), len(indices))
            batch = selection.batch()
        elif is_stored(self.dataset):
            batch = [self.dataset[index] for index in indices.tolist()]
        else:
            for span in task.spans:
                if batch and not self.source.is_divisible:  # The next call may reuse their memory.
                    batch = detach(batch)
                scope, examples = self._examples(span)
                batch += call_user_code(scope, self.guard.collect, examples, scope)
        return self.convert(batch, task) if task.convert else batch

    def write(self, task: Task, writer: ResultWriter) -> Stacked | ConvertedBatch:
        """The batch, read in a worker process, in a form that `rebuild` takes."""
        indices = task.indices
        if selection := select(
            self.dataset, indices
        ):  # Gathered, so no converter sees the dataset.
            return self._convert_stacked((selection.layout, selection.stack()), task)

        def freeze(example: Example, row: int) -> Example:
            try:
                return detach(example) if task.convert else writer.freeze(example)
            except Exception as error:
                raise TypeError(
                    f"the example at index {indices[row]}, a {type(example).__name__}, "
                    f"cannot be sent from a worker: {error}"
                ) from error

        # Stack in shared memory only what will be sent as it is.
        is_final = self._only_stacks or not task.convert
        stacker = Stacker(len(indices), writer.empty if is_final else numpy.empty, freeze)
        for scope, examples in map(self._examples, task.spans):
            call_user_code(scope, stacker.extend, examples)
        return self._convert_stacked(stacker.result(), task)

    def _convert_stacked(self, stacked: Stacked, task: Task) -> Stacked | ConvertedBatch:
        if not task.convert:
            return stacked
        if self._only_stacks and isinstance(stacked, tuple):
            return ConvertedBatch(join_columns(*stacked), len(stacked[1][0]))
        return self.convert(to_batch(stacked), task)

    def rebuild(self, result: Stacked | ConvertedBatch) -> list[Example] | ConvertedBatch:
        return result if isinstance(result, ConvertedBatch) else to_batch(result)

    def share(self, task: Task) -> SplitTask | WholeTask:
        """The task, for threads."""
        splits = self.source.is_divisible and not select(self.dataset, task.indices)
        return SplitTask(self, task) if splits else WholeTask(self, task)

    def _examples(self, span: Span) -> tuple[Scope, Iterator[Example]]:
        scope = self.scope("examples", span)
        # The indices are NumPy's integers, as Chainer passes them.
        return scope, self.source.examples(span, enumerate(span.indices.flat), scope)

    def scope(self, purpose: str, span: Span) -> Scope:
        (seed, epoch, restarts), rank = span.key, seeding.launcher_rank()
        return Scope(purpose, (seed, rank, epoch, restarts, span.position), epoch, rank)

    def convert(self, batch: list[Example], task: Task) -> ConvertedBatch:
        assert self.converter is not None
        length = len(batch)
        try:
            if self._only_stacks:
                return ConvertedBatch(concat_examples(batch), length)
            scope = self.scope("converter", task.spans[0])
            arrays = call_user_code(scope, self.converter, batch, *self._arguments)
        except Exception as error:
            raise_with_note(error, f"while converting {task}")
        return ConvertedBatch(arrays, length)


def _takes_device(converter: Converter) -> bool:
    """Tells Chainer's ``converter(batch, device)`` from a function of the batch alone."""
    if isinstance(converter, chainer.dataset.Converter):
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
