"""Reads the short rows of many batches in one go, from datasets that cannot change.

A call of NumPy costs more than copying a batch of sentences. So the next few thousand rows of the
epoch's order are selected as one block, which is padded once, and each batch is cut from that. The
benchmark's rows tokens, packs and rows show the gain.

A block is good only for the batch that follows the last one, in the same plan. After a reset, a
toggle or a resume that is not so, and a new block is read. Hence no row is handed out twice.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import chainer

from chainer_ext.batching import Batch, Column, Columns, ConvertedBatch, Ragged, join_columns
from chainer_ext.objects import Layout
from chainer_ext.ordering import EpochPlan, Span, Task
from chainer_ext.sources._columns import select
from chainer_ext.sources._loader import Loader
from chainer_ext.sources._sink import Result

#: The types of dataset whose values never change.
FROZEN: set[type] = set()
_BLOCK_BYTES = 1 << 18  # A block stays in the processor's cache.
_FEWEST_BATCHES = 4  # A block that holds fewer is not worth making.


class _Block(NamedTuple):
    plan: EpochPlan
    start: int
    stop: int
    layout: Layout
    #: For each column, a function that cuts some rows from it.
    cutters: list[Callable[[slice], Column]]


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
        is_frozen = type(parts) is tuple and all(type(part) in FROZEN for part in parts)
        return cls(loader) if is_frozen else None

    def load(self, task: Task) -> Result | None:
        """None if the task must be loaded in the usual way."""
        loader = self._loader
        if len(task.spans) > 1 or (loader.stacks and not task.convert):
            return None
        span = task.spans[0]
        try:
            columns = self._columns(span)
            if columns is None:
                return None
            if loader.stacks:
                arrays = join_columns(columns, loader.padding)
                return Result(ConvertedBatch(arrays, len(span.indices)))
        except Exception:  # The usual way meets the error again, unless a later row is to blame.
            self._block = None
            return None
        rows = Batch.of(columns.layout, list(map(list, columns.columns)), columns.columns)
        return loader.finish(task, rows, [])

    def _columns(self, span: Span) -> Columns | None:
        if (
            "get_example" in self._attributes
            or self._attributes.get("_datasets") is not self._parts
        ):
            return None
        start = span.position
        stop = start + len(span.indices)
        follows = start == self._position  # It never does under `shard`.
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
            if block is None:
                return None
        rows = slice(start - block.start, stop - block.start)
        return Columns(block.layout, [cut(rows) for cut in block.cutters])

    def _read(self, plan: EpochPlan, start: int, stop: int) -> _Block | None:
        rows = plan.indices(start, min(stop, plan.size))
        selection = select(self._loader.dataset, rows)
        if selection is None:
            self._capacity = 0
            return None
        layout, columns = selection.stack()
        self._capacity = _BLOCK_BYTES * len(rows) // sum(map(_bytes, columns))
        return _Block(plan, start, start + len(rows), layout, list(map(self._cutter, columns)))

    def _cutter(self, column: Column) -> Callable[[slice], Column]:
        if not isinstance(column, Ragged):
            return lambda rows: column[rows].copy()
        padding = self._loader.padding if self._loader.stacks else None
        if padding is None:  # The user gets the rows, and may write into them.
            return column.compact().cut
        if isinstance(padding, (tuple, dict)) or not column.has_short_rows:
            return column.cut
        padded = column.padded(padding)
        lengths = column.lengths.tolist()
        return lambda rows: padded[rows, : max(lengths[rows])].copy()


def _bytes(column: Column) -> int:
    if isinstance(column, Ragged):
        return int(column.lengths.sum()) * column.values.strides[0] + 16 * len(column)
    if isinstance(column, list):  # Objects other than numbers gain nothing, so they fill a block.
        return len(column) * (40 if isinstance(column[0], (int, float)) else _BLOCK_BYTES)
    return column.nbytes + len(column)
