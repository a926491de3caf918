"""Turns a task into a batch, in whichever thread or process an executor runs it."""

from __future__ import annotations

import functools
import inspect
from typing import Any, NamedTuple

import chainer

from chainer_ext.batching import Columns, ConvertedBatch, concat_examples, concat_rows, join_columns
from chainer_ext.core import Converter, Dataset, Example, Indices, Layout, Task, call_user_code
from chainer_ext.sources._columns import plain_arrays, select
from chainer_ext.sources._refills import RefillGuard, SharedTables
from chainer_ext.sources._sink import BadExample, Failure, Result, Sink
from chainer_ext.sources._sources import (
    DirectSource,
    Source,
    is_stored,
    scope_of,
    source_for,
    with_note,
)


class LoadOptions(NamedTuple):
    converter: Converter | None
    #: The rank that keys the random streams.
    rank: int
    #: Whether an example that raises is left out or replaced.
    tolerates_errors: bool


class Loader:
    """Chooses how to read a dataset, and runs the iterator's converter.

    Args:
        changes: Whether the dataset may rewrite the memory of examples that it has returned.

    Attributes:
        stacks: Whether the converter is ``concat_examples``, which can work a column at a time.
    """

    def __init__(self, dataset: Dataset, options: LoadOptions, changes: bool) -> None:
        self.dataset, self.options, self._changes = dataset, options, changes
        self.guard = RefillGuard(changes or None, SharedTables())
        self._source = source_for(dataset)(dataset, options.rank, options.tolerates_errors)
        function, keywords = options.converter, {}
        if type(function) is functools.partial and not function.args:
            keywords, function = function.keywords, function.func
        is_concat = function is concat_examples or function is chainer.dataset.concat_examples
        self.stacks = is_concat and set(keywords) <= {"padding"}
        self._arrays = plain_arrays(dataset) if self.stacks else ()
        self._padding = keywords.get("padding")
        self._arguments = (None,) if _takes_device(options.converter) else ()

    def __reduce__(self) -> tuple[object, ...]:
        return Loader, (self.dataset, self.options, self._changes)

    def choose(self, task: Task) -> Source:
        """The dataset is looked at anew for each batch, so that edits to it count."""
        try:
            selection = select(self.dataset, task.indices)
        except Exception:  # An index is out of range, say, which the dataset will report itself.
            return self._source
        if selection and task.convert and self.stacks:
            return DirectSource(lambda sink: sink.add_columns(selection.stack()), self._source)
        if selection:
            return DirectSource(lambda sink: sink.add_selection(selection), self._source)
        if is_stored(self.dataset):
            examples = map(self.dataset.__getitem__, task.indices.tolist())
            return DirectSource(lambda sink: sink.add_stored(list(examples)), self._source)
        return self._source

    def load(self, task: Task, sink: Sink) -> Result:
        if task.convert and self.stacks and (arrays := self._gather(task.indices)) is not None:
            return Result(ConvertedBatch(arrays, len(task.indices)))
        try:
            self.choose(task).read(task, sink)
        except Exception as error:
            return Result.failed(error)
        return self.finish(task, sink.contents(), sink.bad_examples)

    def _gather(self, rows: Indices) -> Example | None:
        """The converted batch, if it can be gathered from columns without an error.

        A gather is so quick that the way through a source and a sink would add a tenth to it.
        """
        try:
            if self._arrays and vars(self.dataset)["_datasets"] is self._arrays:
                return tuple([x.take(rows, 0) for x in self._arrays])
            selection = select(self.dataset, rows)
            return selection and join_columns(selection.stack(), self._padding)
        except Exception:  # The longer way meets the error again, and names the example.
            return None

    def finish(self, task: Task, rows: Columns | list[Example], bad: list[BadExample]) -> Result:
        """Converts what has been read, if the task asks for that and anything is left."""
        if self.guard.tables.arrays and self.guard.tables.have_changed():
            return self.load(task, Sink(self.guard))
        try:
            batch: Any = self._convert(rows, task, bad) if task.convert and rows else rows
        except Exception as error:
            names_an_example = self.stacks and not bad and isinstance(error.__cause__, ValueError)
            if names_an_example:
                return Result([], bad, Failure(error))
            return Result([], bad, Failure(with_note(error, f"while converting {task}")))
        return Result(batch, bad)

    def _convert(
        self, rows: Columns | list[Example], task: Task, bad: list[BadExample]
    ) -> ConvertedBatch:
        length = len(rows.columns[0] if isinstance(rows, Columns) else rows)
        converter = self.options.converter
        if self.stacks or converter is None:
            arrays = concat_rows(rows, self._padding, None if bad else task.indices)
            return ConvertedBatch(arrays, length)
        rows = rows.rows() if isinstance(rows, Columns) else rows
        scope = scope_of("converter", task.spans[0], self.options.rank)
        fields = Layout.of(rows[0]).split(rows[0])
        axes = tuple(getattr(field, "ndim", isinstance(field, list)) for field in fields)
        arrays = call_user_code(scope, converter, rows, *self._arguments)
        return ConvertedBatch(arrays, length, axes)


def _takes_device(converter: Converter | None) -> bool:
    """Tells Chainer's ``converter(batch, device)`` from a function of the batch alone."""
    is_chainers = isinstance(converter, getattr(chainer.dataset, "Converter", ()))
    if is_chainers or hasattr(converter, "__is_decorated_converter"):  # The second is Chainer 6's.
        return True
    try:
        others = list(inspect.signature(converter or len).parameters.values())[1:2]
    except ValueError:  # Some built-in functions have no signature.
        return False
    return any(
        other.kind in (other.POSITIONAL_ONLY, other.POSITIONAL_OR_KEYWORD)
        and (other.name == "device" or other.default is other.empty)
        for other in others
    )
