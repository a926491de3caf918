"""Turns a task into a batch, in whichever thread or process an executor runs it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import chainer

from chainer_ext import checks
from chainer_ext.data.batches import (
    Columns,
    ConvertedBatch,
    concat_examples,
    concat_rows,
    join_columns,
)
from chainer_ext.data.columns import GATHER_ERRORS, plain_arrays, select
from chainer_ext.loading._held_objects import HeldObjects
from chainer_ext.loading._refills import Refills, Witnesses, copy_fields
from chainer_ext.loading._sink import BadExample, ColumnSink, Failure, Result, Sink
from chainer_ext.loading._sources import (
    DirectSource,
    Source,
    is_stored,
    scope_of,
    source_for,
    with_note,
)
from chainer_ext.loading._task import Task
from chainer_ext.protocols import Converter, Dataset, Example, Indices
from chainer_ext.user_code.calling import call_user_code
from chainer_ext.user_code.inspection import Layout
from chainer_ext.user_code.randomness import HeldGenerators


class LoadOptions(NamedTuple):
    converter: Converter | None
    #: The rank that keys the random streams.
    rank: int
    #: Whether an example that raises is left out or replaced.
    tolerates_errors: bool
    #: Copies every example that user code computes. By default, few datasets need that.
    copy: Callable[[Example], Example] | None = None
    #: Whether the generators that the dataset and the converter hold are seeded for each batch.
    seeds_held: bool = True


class Loader:
    """Chooses how to read a dataset, and runs the iterator's converter.

    Attributes:
        stacks: Whether the converter is ``concat_examples``, which can work a column at a time.
        padding: That converter's.
    """

    def __init__(
        self,
        dataset: Dataset,
        options: LoadOptions,
        held_objects: HeldObjects | None = None,
        refills: Refills | None = None,
    ) -> None:
        self.dataset, self.options = dataset, options
        self.held_objects = held_objects or HeldObjects(
            dataset=dataset, converter=options.converter
        )
        self._seeded = self.held_objects.generators if options.seeds_held else HeldGenerators()
        self.take_keys()
        self._source = source_for(dataset)(
            dataset, options.rank, options.tolerates_errors, self._seeded
        )
        self._has_run_user_code = False
        self._refills = refills or Refills()
        #: An epoch's hook may overwrite the arrays of which the epoch's last batch holds views.
        self._has_hook = any(each._changes_each_epoch for each in self.held_objects.epoch_datasets)

        function, keywords = options.converter, {}
        if type(function) is functools.partial and not function.args:
            keywords, function = function.keywords, function.func
        is_concat = function is concat_examples or function is chainer.dataset.concat_examples
        self.stacks = is_concat and set(keywords) <= {"padding"}
        self._arrays = plain_arrays(dataset) if self.stacks else ()
        self.padding = keywords.get("padding")
        self._arguments = (None,) if _takes_device(options.converter) else ()

    def __reduce__(self) -> tuple[object, ...]:
        return Loader, (self.dataset, self.options), {"keys": self._seeded.take_keys()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._seeded.set_keys(state["keys"])

    def take_keys(self) -> None:
        """Called in the trainer's process, before workers copy the generators."""
        if len(self._seeded) > checks.MAX_GENERATORS:
            raise ValueError(
                f"the dataset holds {len(self._seeded):,} random generators, but at most "
                f"{checks.MAX_GENERATORS:,} can be seeded for each batch: draw from "
                "chainer_ext.current_rng(), which is a generator for each example"
            )
        self._seeded.take_keys()

    @property
    def copy(self) -> Callable[[Example], Example] | None:
        """What copies an example that user code has computed, or None if it is passed on."""
        needs_copies = self._has_hook or self._refills.are_seen
        return self.options.copy or (copy_fields if needs_copies else None)

    def new_witnesses(self) -> Witnesses | None:
        return None if self.copy else self._refills.new_witnesses()

    def new_sink(self, task: Task) -> Sink:
        """One for a batch that the caller's thread reads."""
        if self.options.copy or (task.convert and self.stacks):
            return ColumnSink(task, self.options.copy or copy_fields)
        # Nothing is read after the only example, so nothing can change it.
        return Sink(task, self.copy, self.new_witnesses() if len(task.indices) > 1 else None)

    def choose(self, task: Task) -> Source:
        """The dataset is looked at anew for each batch, so that edits to it count."""
        try:
            selection = select(self.dataset, task.indices)
        except GATHER_ERRORS:
            return self._source
        if selection and task.convert and self.stacks:
            return DirectSource(lambda sink: sink.add_columns(selection.stack()), self._source)
        if selection:
            return DirectSource(lambda sink: sink.add_selection(selection), self._source)
        if is_stored(self.dataset):
            examples = map(self.dataset.__getitem__, task.indices.tolist())
            return DirectSource(lambda sink: sink.add_stored(list(examples)), self._source)
        return self._source

    def load(self, task: Task, new_sink: Callable[[Task], Sink] | None = None) -> Result:
        if task.convert and self.stacks:
            arrays = self._gather(task.indices)
            if arrays is not None:
                return Result(ConvertedBatch(arrays, len(task.indices)))
        source, sink = self.choose(task), (new_sink or self.new_sink)(task)
        try:
            source.read(task, sink)
        except Exception as error:
            return Result.failed(error)
        if sink.witnesses is not None and sink.witnesses.any_has_changed():
            self._refills.are_seen = True
            return self.load(task)
        result = self.finish(task, sink.contents(), sink.bad_examples, sink.is_sent)
        runs_user_code = source is self._source or (task.convert and not self.stacks)
        if runs_user_code and self.options.seeds_held and not self._has_run_user_code:
            self._has_run_user_code = True
            # A generator that is made at the first read was not seeded for it.
            if self.held_objects.look_again() and not self.held_objects.streams:
                return self.load(task, new_sink)
        return result

    def _gather(self, rows: Indices) -> Example | None:
        """The converted batch, if it can be gathered from columns without an error.

        The way through a source and a sink would add a tenth to the benchmark's arrays row.
        """
        try:
            if self._arrays and vars(self.dataset)["_datasets"] is self._arrays:
                return tuple([x.take(rows, 0) for x in self._arrays])
            selection = select(self.dataset, rows)
            return selection and join_columns(selection.stack(), self.padding)
        except GATHER_ERRORS:
            return None

    def finish(
        self,
        task: Task,
        rows: Columns | list[Example],
        bad: list[BadExample],
        is_sent: bool = False,
    ) -> Result:
        """Converts what has been read, if the task asks for that and anything is left."""
        if not (task.convert and rows):
            batch: Any = rows.rows() if isinstance(rows, Columns) and not is_sent else rows
            return Result(batch, bad)
        try:
            return Result(self._convert(rows, task, bad), bad)
        except Exception as error:
            names_an_example = self.stacks and not bad and isinstance(error.__cause__, ValueError)
            if names_an_example:
                return Result([], bad, Failure(error))
            return Result([], bad, Failure(with_note(error, f"while converting {task}")))

    def _convert(
        self, rows: Columns | list[Example], task: Task, bad: list[BadExample]
    ) -> ConvertedBatch:
        length = len(rows.columns[0] if isinstance(rows, Columns) else rows)
        converter = self.options.converter
        if self.stacks or converter is None:
            arrays = concat_rows(rows, self.padding, None if bad else task.indices)
            return ConvertedBatch(arrays, length)
        rows = rows.rows() if isinstance(rows, Columns) else rows
        scope = scope_of("converter", task.spans[0], self.options.rank, self._seeded)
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
