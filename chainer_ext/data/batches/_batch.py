"""What iterators return: a list that remembers its columns, or the output of a converter."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from operator import attrgetter, is_
from typing import Any, NamedTuple, NoReturn, Union

from chainer_ext.data.batches._ragged import Column, Ragged
from chainer_ext.protocols import Example
from chainer_ext.user_code.inspection import Layout, copy_array, nests

_form = attrgetter("shape", "dtype")
_NO_ROWS = (
    "this batch has no rows, because the iterator was given a converter. Use batch.arrays, "
    "or give the updater or evaluator converter=chainer_ext.concat_examples"
)


class Columns(NamedTuple):
    """A batch with each field stacked. This is how a worker sends one, and it arrives as rows."""

    layout: Layout
    columns: list[Column]

    def rows(self) -> Batch:
        columns = [each.compact() if isinstance(each, Ragged) else each for each in self.columns]
        return Batch.of(self.layout, [list(column) for column in columns], columns)

    def __reduce__(self) -> tuple[object, ...]:
        return _as_rows, tuple(self)


def _as_rows(layout: Layout, columns: list[Column]) -> Batch:
    return Columns(layout, columns).rows()


class Batch(list[Example]):
    """A list of examples that can also give its columns, as long as nobody has edited it.

    The arrays in the rows are views of the memory that the columns come from, so writing into one
    keeps both in step. Any other edit is found by comparing with what was served: C code changes
    a list without calling its methods, so these cannot be trusted to tell.
    """

    _layout: Layout
    _fields: list[Sequence[Example]]
    _rows: Sequence[Example]
    _columns: Sequence[Column | Callable[[], Column]] | None = None
    _forms: list[tuple[Sequence[Example], object]] | None = None

    @classmethod
    def of(
        cls,
        layout: Layout,
        fields: list[Sequence[Example]],
        columns: Sequence[Column | Callable[[], Column]],
    ) -> Batch:
        """`fields` holds each column as the values for the rows.

        Each of `columns` is the memory that those values lie in, or a function that stacks them.
        """
        rows = layout.rows(fields)
        batch = cls(rows)
        batch._layout = layout
        batch._fields = fields
        batch._rows = rows
        batch._columns = columns
        return batch

    def take_columns(self, copies: Callable[[object], bool] | None = None) -> Columns | None:
        """The columns, or None if the rows must be stacked. Once only, so no two results alias.

        A column shares its memory with the rows, unless `copies` is true of it.
        """
        columns, self._columns = self._columns, None
        if columns is None or not self._is_untouched():
            return None
        taken = []
        for column in columns:
            if callable(column):
                column = column()
            elif copies and copies(column):
                column = copy_array(column)
            taken.append(column)
        return Columns(self._layout, taken)

    def _is_untouched(self) -> bool:
        rows = self._rows
        if len(self) != len(rows) or not all(map(is_, list.__iter__(self), rows)):
            return False
        if self._layout.kind is dict:
            values = chain.from_iterable(map(dict.values, rows))
            if set(map(tuple, rows)) != {self._layout.keys}:
                return False
            if not all(map(is_, values, chain.from_iterable(zip(*self._fields)))):
                return False
        return all(list(map(_form, arrays)) == forms for arrays, forms in self._forms or ())

    def _expose(self) -> None:
        """Notes the shapes before a row is handed out, since ``x.shape = ...`` is an edit too."""
        if self._columns is None or self._forms is not None:
            return
        self._forms = []
        for values, column in zip(self._fields, self._columns):
            # A list holds the very objects of the rows, and so follows every edit to them.
            if getattr(values[0], "ndim", 0) and not isinstance(column, list):
                self._forms.append((values, [_form(values[0])] * len(values)))

    def __iter__(self) -> Iterator[Any]:
        self._expose()
        return super().__iter__()

    def __reversed__(self) -> Iterator[Any]:
        self._expose()
        return super().__reversed__()

    def __getitem__(self, index: Any) -> Any:
        self._expose()
        return super().__getitem__(index)

    def copy(self) -> list[Any]:
        return self[:]  # type: ignore[no-any-return]

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self[:],)


class ConvertedBatch:
    """A batch that the iterator's ``converter`` has already turned into arrays.

    Attributes:
        arrays: What the converter returned.
    """

    __slots__ = ("_axes", "_length", "arrays")

    def __init__(self, arrays: Any, length: int, axes: tuple[int, ...] = ()) -> None:
        """`axes` has the number of axes of each field of an example, where that is known."""
        self.arrays, self._length, self._axes = arrays, length, axes

    def __len__(self) -> int:
        return self._length

    def __reduce__(self) -> tuple[Any, ...]:
        return ConvertedBatch, (self.arrays, self._length, self._axes)

    def __getitem__(self, rows: slice) -> ConvertedBatch:
        if not isinstance(rows, slice):
            raise TypeError(_NO_ROWS)

        def is_column(part: object) -> bool:
            """Whether this is a list with an entry for each example, as sequence models use."""
            if not isinstance(part, list) or len(part) != self._length:
                return False
            shapes = [getattr(item, "shape", ()) for item in part]
            if any(shape[:1] != (self._length,) for shape in shapes):
                return True
            # It may also be a list of fields, if there are as many as examples. Fields differ
            # in dtype, or each has one axis more than in an example.
            is_mixed = len({(item.dtype, item.ndim) for item in part}) > 1
            return not is_mixed and tuple(len(shape) - 1 for shape in shapes) != self._axes

        def cut(leaf: Any) -> Any:
            shape = getattr(leaf, "shape", ())
            if shape and shape[0] != self._length:
                raise ValueError(
                    f"cannot slice a batch of {self._length} examples: "
                    f"the converter returned an array of shape {shape}"
                )
            return leaf[rows] if shape or is_column(leaf) else leaf

        arrays = nests.map_leaves(cut, self.arrays, is_column)
        return ConvertedBatch(arrays, len(range(self._length)[rows]), self._axes)

    def __iter__(self) -> NoReturn:
        raise TypeError(_NO_ROWS)

    def __repr__(self) -> str:
        return f"ConvertedBatch({self.arrays!r}, {self._length})"


AnyBatch = Union[list[Example], ConvertedBatch]
