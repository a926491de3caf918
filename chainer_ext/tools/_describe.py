"""A look at a dataset before a long run."""

from __future__ import annotations

import os
from typing import Any

import chainer
import numpy

from chainer_ext.core import Indices, checks, progress_bar
from chainer_ext.iterators import MultiprocessIterator, SerialIterator
from chainer_ext.tools._common import as_dataset
from chainer_ext.tools._fields import MOST_FIELDS, Field, Value, values_of
from chainer_ext.tools._plot import plot

_SHOWN = 10  # Problems in the text.
_PICTURES = 16


class Report:
    """What `describe` has found. Print it.

    Attributes:
        problems: For the index of each example that looks wrong, the reason.
    """

    def __init__(self, size: int, indices: Indices) -> None:
        self.problems: dict[int, str] = {}
        self._size, self._indices = size, indices
        self._fields: dict[str, Field] = {}
        self._read = numpy.zeros(len(indices), bool)

    def _add(self, row: int, values: list[Value] | str) -> None:
        if isinstance(values, str):
            self.problems[int(self._indices[row])] = values
            return
        self._read[row] = True
        for value in values:
            if value.name not in self._fields:
                self._fields[value.name] = Field(value.name)
            self._fields[value.name].add(row, value)

    def _judge(self) -> None:
        read = numpy.flatnonzero(self._read)
        for field in list(self._fields.values()):
            for row, reason in field.problems(read):
                self.problems.setdefault(int(self._indices[row]), reason)
            if 2 * len(field.rows) < len(read):  # It is no field, but a fault of a few examples.
                del self._fields[field.name]
        self.problems = dict(sorted(self.problems.items()))

    def __repr__(self) -> str:
        count, lines = len(self._indices), [f"{self._size:,} examples", ""]
        if count < self._size:
            lines[0] += f", of which {count:,} were read"
        rows: list[tuple[str, ...]] = [("field", "type", "dtype", "shape", "range", "mean")]
        rows += [field.cells() for field in self._fields.values()]
        widths = [max(map(len, column)) for column in zip(*rows)]
        lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        lines += ["", f"Problems: {len(self.problems):,}" if self.problems else "No problems."]
        lines += [f"  example {i}: {self.problems[i]}" for i in list(self.problems)[:_SHOWN]]
        return "\n".join(lines + ["  and more, in .problems"] * (len(self.problems) > _SHOWN))

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draws lengths, label counts and pictures into a file. It needs matplotlib."""
        plot(list(self._fields.values()), self._indices, path)


def describe(dataset: Any, n: int | None = None, *, n_processes: int | None = None) -> Report:
    """Reads a dataset, and says what its fields hold and which examples look wrong.

    An example is a problem if it raises; if it holds a NaN or an infinity; if its type, dtype or
    number of axes is unlike most; or if its shape differs where 99% agree.

    Args:
        dataset: Whatever `make_iterators` takes.
        n: How many examples to read, spread over the dataset. By default, all.
        n_processes: By default, one for each usable CPU. 0 reads in this process.

    Returns:
        A report to print. Its ``problems`` maps indices to reasons, and ``plot(path)`` draws it.
    """
    dataset = _by_columns(as_dataset(dataset))
    size = len(dataset)
    count = size if n is None else min(checks.whole("n", n), size)
    indices = numpy.linspace(0, size - 1, count).round().astype(numpy.intp)
    report = Report(size, indices)
    arguments = _Inspected(dataset, indices), max(min(count // 64, 256), 1), False, False
    try:
        iterator = (
            None if n_processes == 0 else MultiprocessIterator(*arguments, n_processes, seed=0)
        )
    except TypeError:  # It holds CuPy arrays, unless `n_processes` is at fault.
        if n_processes is not None:
            raise
        iterator = None
    with (
        iterator or SerialIterator(*arguments, seed=0) as reader,
        progress_bar("describe", count, delay=2) as bar,
    ):
        reader.set_epoch(0)  # So that it ends no epoch of the dataset.
        for batch in reader:
            for row, values in zip(reader.indices.tolist(), batch):
                report._add(row, values)
            bar.update(len(batch))
    report._judge()
    return report


def _by_columns(dataset: Any) -> Any:
    """Serves the rows of a narrow frame as dicts, so that each column gets a line of its own."""
    if type(dataset) is chainer.datasets.TupleDataset:
        return chainer.datasets.TupleDataset(*map(_by_columns, dataset._datasets))
    columns = dataset.labelled_columns() if hasattr(type(dataset), "labelled_columns") else []
    if not 0 < len(by_label := dict(columns)) == len(columns) <= MOST_FIELDS:
        return dataset
    rows = chainer.datasets.TupleDataset(*by_label.values())
    return chainer.datasets.TransformDataset(rows, lambda row: dict(zip(by_label, row)))


class _Inspected:
    """Gives what is to be said of each example, or else what it has raised."""

    def __init__(self, dataset: Any, indices: Indices) -> None:
        self._dataset, self._indices = dataset, indices

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, row: int) -> list[Value] | str:
        try:
            example = self._dataset[self._indices[row]]
        except Exception as error:
            return f"raises {type(error).__name__}: {error}"[:300]
        return list(values_of(example, "", row % -(-len(self) // _PICTURES) == 0))
