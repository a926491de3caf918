"""Examples kept as flat columns."""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import Any

import chainer
import numpy

from chainer_ext.core import Example, Indices, Layout, checks, nests
from chainer_ext.packed._format import Field, open_folder
from chainer_ext.sources import SELECTORS, Copies, Selection


class PackedDataset(chainer.dataset.DatasetMixin):  # type: ignore[misc]
    """The examples that `pack` has read. They come back as they were, as copies.

    Args:
        path: A folder that `pack` wrote. It is mapped into memory, and shared by all processes.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._set_up(*open_folder(Path(path).absolute()))

    def _set_up(self, structure: Any, fields: list[Field], length: int) -> None:
        """`structure` is an example with the number of each field in place of its value."""
        self._structure, self._fields, self._length = structure, fields, length
        layout = Layout.of(structure)
        is_flat = fields and list(layout.split(structure)) == list(range(len(fields)))
        self._layout = layout if is_flat else None

    @classmethod
    def _in_memory(cls, structure: Any, fields: list[Field], length: int) -> PackedDataset:
        dataset = cls.__new__(cls)
        dataset._set_up(structure, fields, length)
        return dataset

    def __len__(self) -> int:
        return self._length

    def get_example(self, i: int) -> Example:
        index = checks.position(i, self._length)
        return nests.map_leaves(lambda number: self._fields[number].get(index), self._structure)

    @property
    def lengths(self) -> Indices:
        """Shape (n, k): a column for each array whose length varies, for `LengthBatchSampler`."""
        ragged = [f.offsets for f in self._fields if f.kind == "array" and f.offsets is not None]
        lengths = numpy.empty((self._length, len(ragged)), numpy.intp)
        for column, offsets in zip(lengths.T, ragged):
            numpy.subtract(offsets[1:], offsets[:-1], out=column)
        return lengths

    def _select(self, rows: Indices) -> Selection | None:
        is_inside = rows.view(numpy.uintp).max() < self._length
        if self._layout is None or "get_example" in vars(self) or not is_inside:
            return None
        return Selection(
            self._layout, [Copies(functools.partial(f.stack, rows)) for f in self._fields]
        )


SELECTORS[PackedDataset] = PackedDataset._select
