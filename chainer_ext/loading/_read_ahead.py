"""Reads the short rows of many batches in one go, from datasets that cannot change.

A call of NumPy costs more than copying a batch of sentences. So the next few thousand rows of the
epoch's order are selected as one block, which is padded once, and each batch is cut from that. The
benchmark's rows tokens, packs and rows show the gain.

A block is good only for the batch that follows the last one, in the same plan. After a reset, a
toggle or a resume that is not so, and a new block is read. Hence no row is handed out twice.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import chainer

from chainer_ext.data.batches import Batch, Column, Columns, ConvertedBatch, Ragged, join_columns
from chainer_ext.data.columns import GATHER_ERRORS, select
from chainer_ext.loading._loader import Loader
from chainer_ext.loading._sink import Result
from chainer_ext.loading._task import EpochPlan, Span, Task
from chainer_ext.protocols import Example
from chainer_ext.user_code.inspection import Layout

_BLOCK_BYTES = 1 << 20  # Half of this is a tenth slower, and twice as much is hardly quicker.
_MOST_ROWS = 1 << 14  # Padding may make a row of a few bytes as long as a kilobyte.
_FEWEST_BATCHES = 16  # Larger batches would lose more by the second copy than they gain.

#: Cuts some rows from one column of a block.
_Cutter = Callable[[slice], Any]


class _Block(NamedTuple):
    plan: EpochPlan
    start: int
    stop: int
    layout: Layout
    cutters: list[_Cutter]


class ReadAhead:
    """For one thread only."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._attributes = vars(loader.dataset)
        self._parts = self._attributes.get("_datasets")
        self._block: _Block | None = None
        #: Where the last batch has ended.
        self._position = 0
        #: How many rows fit into a block. The first batch shows that.
        self._capacity: int | None = None

    @classmethod
    def of(cls, loader: Loader) -> ReadAhead | None:
        """None unless the dataset is frozen, or is joined from frozen ones."""
        dataset = loader.dataset
        is_joined = type(dataset) is chainer.datasets.ConcatenatedDataset
        parts = vars(dataset)["_datasets"] if is_joined else (dataset,)
        is_frozen = type(parts) is tuple and all(map(_is_frozen, parts))
        return cls(loader) if is_frozen else None

    def load(self, task: Task) -> Result | None:
        """None if the task must be loaded in the usual way."""
        loader = self._loader
        if len(task.spans) > 1 or (loader.stacks and not task.convert):
            return None
        span = task.spans[0]
        try:
            block = self._block_for(span)
            if block is None:
                return None
            start = span.position - block.start
            rows = slice(start, start + len(span.indices))
            parts = [cut(rows) for cut in block.cutters]
            if loader.stacks:
                arrays = join_columns(Columns(block.layout, parts), loader.padding)
                return Result(ConvertedBatch(arrays, len(span.indices)))
        except GATHER_ERRORS:  # It may be that of a later batch, so this one is read alone.
            self._block = None
            return None
        fields, columns = zip(*parts)
        return loader.finish(task, Batch.of(block.layout, list(fields), columns), [])

    def _block_for(self, span: Span) -> _Block | None:
        if (
            "get_example" in self._attributes
            or self._attributes.get("_datasets") is not self._parts
        ):
            return None
        start = span.position
        stop = start + len(span.indices)
        follows = start == self._position  # Never true under `shard`.
        self._position = stop
        block = self._block
        if not (follows and block and block.plan is span.plan and stop <= block.stop):
            self._block = None
            is_worthwhile = follows and (self._capacity or 0) >= _FEWEST_BATCHES * (stop - start)
            if span.plan is None or not (is_worthwhile or self._capacity is None):
                return None
            block = self._block = self._read(
                span.plan, start, start + (self._capacity or stop - start)
            )
        return block

    def _read(self, plan: EpochPlan, start: int, stop: int) -> _Block | None:
        rows = plan.indices(start, min(stop, plan.size))
        selection = select(self._loader.dataset, rows)
        if selection is None:
            self._capacity = 0
            return None
        layout, columns = selection.stack()
        self._capacity = min(_BLOCK_BYTES * len(rows) // sum(map(_bytes, columns)), _MOST_ROWS)
        if self._loader.stacks:
            cutters = [_column_cutter(column, self._loader.padding) for column in columns]
        else:
            cutters = list(map(_row_cutter, columns))
        return _Block(plan, start, start + len(rows), layout, cutters)


def _is_frozen(dataset: object) -> bool:
    """Whether its values never change. A subclass may read otherwise, so it inherits no promise."""
    return bool(vars(type(dataset)).get("_is_frozen"))


def _column_cutter(column: Column, padding: object) -> _Cutter:
    """For our converter. The cutter gives a column, which is padded already if that is quicker."""
    if not isinstance(column, Ragged):
        return lambda rows: column[rows].copy()
    if padding is None or isinstance(padding, (tuple, dict)) or not column.has_short_rows:
        return column.cut
    padded = column.padded(padding)
    lengths = column.lengths.tolist()
    return lambda rows: padded[rows, : max(lengths[rows])].copy()


def _row_cutter(column: Column) -> _Cutter:
    """For a batch of rows. The cutter gives a field and a column, as `Batch.of` takes them."""
    if not isinstance(column, Ragged):

        def cut_copy(rows: slice) -> tuple[list[Example], Column]:
            part = column[rows].copy()
            return list(part), part

        return cut_copy

    own = column.compact()  # The user may write into the rows.
    values = own.values
    starts = own.starts.tolist()
    stops = [*starts[1:], len(values)]

    def cut_views(rows: slice) -> tuple[list[Example], Callable[[], Column]]:
        views = [values[start:stop] for start, stop in zip(starts[rows], stops[rows])]
        return views, partial(own.cut, rows)

    return cut_views


def _bytes(column: Column) -> int:
    """About how much a column takes in a block, with the numbers that say where its rows lie."""
    if isinstance(column, Ragged):
        return int(column.lengths.sum()) * column.values.strides[0] + 16 * len(column)
    if isinstance(column, list):  # Objects other than numbers gain nothing, so they fill a block.
        return len(column) * (40 if isinstance(column[0], (int, float)) else _BLOCK_BYTES)
    return column.nbytes + len(column)
