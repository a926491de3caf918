"""A look at a dataset before a long run."""

from __future__ import annotations

import math
import os
from collections import Counter, defaultdict
from typing import Any, Union

import numpy

from chainer_ext import checks, messages
from chainer_ext.data.columns import as_dataset, is_indexed
from chainer_ext.loading.reading import Reader, workers_for
from chainer_ext.messages import progress_bar
from chainer_ext.protocols import Dataset, Indices
from chainer_ext.tools._fields import Tally
from chainer_ext.tools._plot import plot
from chainer_ext.tools._values import Arity, Value, values_of

#: What is to be said of an example, or else what it has raised.
Inspection = Union[list[Union[Value, Arity]], str]

_SHOWN = 10  # Problems in the text.
_PICTURES = 16
_PICTURES_OF_PROBLEMS = 8


class Report:
    """What `describe` has found. Print it.

    Attributes:
        problems: For the index of each example that looks wrong, the reason.
    """

    def __init__(self, size: int, indices: Indices) -> None:
        self.problems: dict[int, str] = {}
        self._size, self._indices = size, indices
        self._fields: dict[str, Tally] = {}
        self._arities: dict[str, Counter[object]] = defaultdict(Counter)
        self._read = numpy.zeros(len(indices), bool)

    def _add(self, row: int, values: Inspection) -> None:
        if isinstance(values, str):
            self.problems[int(self._indices[row])] = values
            return
        self._read[row] = True
        for value in values:
            if isinstance(value, Arity):
                self._arities[value.name][value.size] += 1
                continue
            if value.name not in self._fields:
                self._fields[value.name] = Tally(value.name)
            self._fields[value.name].add(row, value)

    def _sequences(self) -> set[str]:
        """The tuples whose size varies too much for their items to be fields."""
        found = set()
        for name, sizes in self._arities.items():
            # A tree has a bare leaf in the place of some tuples.
            tally = self._fields.get(name or "example")
            leaves = len(tally.rows) - sizes[None] if tally else 0
            counts = [*sizes.values(), leaves]
            is_split = sizes.keys() != {None}
            if is_split and (len(sizes) > 3 or max(counts) < 0.75 * sum(counts)):
                found.add(name)
        return found

    def _judge(self) -> None:
        read = numpy.flatnonzero(self._read)
        for field in list(self._fields.values()):
            for row, reason in field.problems(read):
                self.problems.setdefault(int(self._indices[row]), reason)
            if 2 * len(field.rows) < len(read):  # It is no field, but a fault of a few examples.
                del self._fields[field.name]
        self.problems = dict(sorted(self.problems.items()))

    def __repr__(self) -> str:
        count = len(self._indices)
        lines = [f"{self._size:,} examples", ""]
        if count < self._size:
            lines[0] += f", of which {count:,} were read"
        rows: list[tuple[str, ...]] = [("field", "type", "dtype", "shape", "range", "mean")]
        rows += [field.cells() for field in self._fields.values()]
        widths = [max(map(len, column)) for column in zip(*rows)]
        lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        if remarks := [line for field in self._fields.values() for line in field.remarks()]:
            lines += ["", *remarks]
        lines += ["", f"Problems: {len(self.problems):,}" if self.problems else "No problems."]
        lines += [f"  example {i}: {self.problems[i]}" for i in list(self.problems)[:_SHOWN]]
        if len(self.problems) > _SHOWN:
            lines.append("  and more, in .problems")
        return "\n".join(lines)

    def _add_pictures(self, row: int, values: Inspection) -> None:
        for value in () if isinstance(values, str) else values:
            if isinstance(value, Arity) or value.thumbnail is None:
                continue
            if value.name in self._fields:
                self._fields[value.name].pictures[row] = value.thumbnail

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Draws lengths, label counts and pictures, and marks the problems. It needs matplotlib.

        Args:
            path: A file to write.

        Returns:
            Without a `path`, matplotlib's figure, which a notebook shows.
        """
        return plot(list(self._fields.values()), self._indices, list(self.problems), path)


@checks.known_keywords
def describe(dataset: Any, n: int | None = None, *, n_processes: int | None = None) -> Report:
    """Reads a dataset, and says what its fields hold and which examples look wrong.

    An example is a problem if it raises; if it holds a NaN or an infinity; if its type, dtype or
    number of axes is unlike most; or if its shape differs where 99% agree.

    Args:
        dataset: Whatever `make_iterators` takes.
        n: How many examples to read, spread over the dataset. By default, all.
        n_processes: By default, one for each usable CPU. 0 reads in this process.

    Returns:
        A report to print. Its ``problems`` maps indices to reasons, and ``plot()`` draws it.
    """
    dataset = as_dataset("dataset", dataset, is_described=True)
    if not is_indexed(dataset):
        raise TypeError(
            f"dataset must have __len__ and __getitem__, but is {messages.brief(dataset)}. "
            "For a generator or a stream, pass chainer_ext.pack(dataset)"
        )
    size = len(dataset)
    if not size:
        raise ValueError("dataset is empty, so there is nothing to describe")
    count = size if n is None else min(checks.whole("n", n), size)
    indices = numpy.linspace(0, size - 1, count).round().astype(numpy.intp)
    workers = workers_for(dataset, n_processes)
    report = _read(dataset, indices, workers, set())
    if sequences := report._sequences():  # Only the whole dataset tells tokens from fields.
        report = _read(dataset, indices, workers, sequences)
    report._judge()

    if report.problems and any(field.pictures for field in report._fields.values()):
        rows = indices.searchsorted(list(report.problems)[:_PICTURES_OF_PROBLEMS])
        inspected = _Inspected(dataset, indices, 1, sequences)
        with Reader(inspected, rows, 1, workers=workers, copy=_same) as reader:
            for (row,), (values,), _ in reader:
                report._add_pictures(int(row), values)
    return report


def _read(dataset: Dataset, indices: Indices, workers: Any, sequences: set[str]) -> Report:
    report, count = Report(len(dataset), indices), len(indices)
    inspected = _Inspected(dataset, indices, math.ceil(count / _PICTURES), sequences)
    batch_size = max(min(count // 64, 256), 1)
    with Reader(inspected, None, batch_size, workers=workers, copy=_same) as reader:
        with progress_bar("describe", count, delay=2) as bar:
            for rows, batch, _ in reader:
                for row, values in zip(rows.tolist(), batch):
                    report._add(row, values)
                bar.update(len(batch))
    return report


def _same(values: object) -> object:
    return values


class _Inspected:
    """Gives what is to be said of each example, or else what it has raised."""

    def __init__(
        self, dataset: Dataset, indices: Indices, rows_per_picture: int, sequences: set[str]
    ) -> None:
        self._sequences = sequences
        self._dataset = dataset
        self._indices = indices
        self._rows_per_picture = rows_per_picture

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, row: int) -> Inspection:
        try:
            example = self._dataset[self._indices[row]]
        except Exception as error:
            return f"raises {type(error).__name__}: {error}"[:300]
        return list(values_of(example, "", row % self._rows_per_picture == 0, self._sequences))
