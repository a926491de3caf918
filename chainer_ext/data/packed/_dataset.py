"""Examples kept as flat columns."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import chainer
import numpy

from chainer_ext import checks, messages
from chainer_ext.data.columns import SELECTORS, Copies, Selection
from chainer_ext.data.packed._format import Contents, open_folder
from chainer_ext.protocols import Array, Example, Indices
from chainer_ext.user_code.inspection import Layout, nests


class PackedDataset(chainer.dataset.DatasetMixin):  # type: ignore[misc]
    """The examples that `pack` has read. They come back as they were, as copies.

    Args:
        path: A folder that `pack` wrote. It is mapped into memory, and shared by all processes.

    Attributes:
        skipped: The indices in the source of the examples that ``on_error="skip"`` has left out.
    """

    #: Lets an iterator read many batches at once.
    _is_frozen = True

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._set_up(open_folder(Path(path).absolute()))

    def _set_up(self, contents: Contents) -> None:
        structure, fields, self._length, record = contents
        self._structure = structure
        self._fields = fields
        self.skipped = list(record.skipped or ())
        layout = Layout.of(structure)
        is_flat = fields and list(layout.split(structure)) == list(range(len(fields)))
        self._layout = layout if is_flat else None

    @classmethod
    def _of(cls, contents: Contents) -> PackedDataset:
        dataset = cls.__new__(cls)
        dataset._set_up(contents)
        return dataset

    def __len__(self) -> int:
        return self._length

    if TYPE_CHECKING:  # Python iterates by `__getitem__`, which type checkers do not know.

        def __iter__(self) -> Iterator[Any]: ...

    def __repr__(self) -> str:
        def show(number: int) -> str:
            return self._fields[number].outline()

        fields = nests.map_leaves(show, self._structure)
        return f"<PackedDataset of {self._length:,} examples: {messages.brief(fields, 400)}>"

    def get_example(self, i: int) -> Example:
        index = checks.position(i, self._length)
        return nests.map_leaves(lambda number: self._fields[number].get(index), self._structure)

    @property
    def lengths(self) -> Indices:
        """Shape (n, k): the ``len`` of each array whose size varies, for `LengthBatchSampler`."""
        columns = [
            numpy.diff(offsets) if shapes is None else shapes[:, 0]
            for kind, _, offsets, shapes in self._fields
            if kind == "array" and offsets is not None
        ]
        return numpy.stack(columns, 1) if columns else numpy.empty((self._length, 0), numpy.intp)

    def values(self, field: str | int | None = None) -> Array:
        """One field's examples end to end. The array is read-only, and nothing is copied.

        Text comes as its UTF-8 bytes, and arrays that vary along several axes come flattened.

        Args:
            field: A key or a position in the examples, or None if they are bare values.
        """
        try:
            number = self._structure if field is None else self._structure[field]
            kind, values, offsets, _ = self._fields[number]
        except (LookupError, TypeError):
            layout = Layout.of(self._structure)
            positions = range(len(layout.split(self._structure)))
            choices = (layout.keys or positions) if layout.kind else [None]
            raise ValueError(
                f"field must be one of {messages.brief(list(choices))}, and hold no tuple or dict, "
                f"but is {field!r}"
            ) from None
        view = values[:]
        if kind == "array" and offsets is None and values.ndim > 1:  # Arrays of one shape.
            view = values.reshape(len(values) * values.shape[1], *values.shape[2:])
        view.flags.writeable = False
        return view

    def _select(self, rows: Indices) -> Selection | None:
        is_inside = rows.view(numpy.uintp).max() < self._length
        if self._layout is None or "get_example" in vars(self) or not is_inside:
            return None
        stacks = [functools.partial(field.stack, rows) for field in self._fields]
        return Selection(self._layout, list(map(Copies, stacks)))


SELECTORS[PackedDataset] = PackedDataset._select
