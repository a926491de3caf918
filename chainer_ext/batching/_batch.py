"""What iterators return: a list that remembers its columns, or the output of a converter."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from operator import attrgetter, is_
from typing import Any, NoReturn

from chainer_ext.batching._structure import Layout, map_leaves

_form = attrgetter("shape", "dtype")


class Batch(list[Any]):
    """A list of examples that can also give its columns, as long as nobody has edited it.

    The arrays in the rows are views of the memory that the columns come from, so writing into one
    keeps both in step. Any other edit is found by comparing with what was served: C code changes
    a list without calling its methods, so these cannot be trusted to tell.
    """

    __slots__ = ("_columns", "_fields", "_forms", "_rows", "layout")
    layout: Layout
    _fields: list[Sequence[Any]]
    _rows: Sequence[Any]
    _forms: list[tuple[Sequence[Any], Any]] | None

    def __init__(self, rows: Any = ()) -> None:
        super().__init__(rows)
        self._columns: Callable[[], list[Any]] | None = None

    @classmethod
    def of(
        cls, layout: Layout, fields: list[Sequence[Any]], columns: Callable[[], list[Any]]
    ) -> Batch:
        """`fields` holds each column as the values for the rows; `columns` gives them stacked."""
        rows = layout.rows(fields)
        batch = cls(rows)
        batch.layout, batch._fields, batch._rows, batch._columns = layout, fields, rows, columns
        batch._forms = None
        return batch

    def take_columns(self) -> list[Any] | None:
        """The columns, or None if the rows must be stacked. Once only, so no two results alias."""
        columns, self._columns = self._columns, None
        return columns() if columns is not None and self._is_untouched() else None

    def _is_untouched(self) -> bool:
        rows = self._rows
        if len(self) != len(rows) or not all(map(is_, list.__iter__(self), rows)):
            return False
        if self.layout.kind is dict:
            values = chain.from_iterable(map(dict.values, rows))
            if set(map(tuple, rows)) != {self.layout.keys}:
                return False
            if not all(map(is_, values, chain.from_iterable(zip(*self._fields)))):
                return False
        return all(set(map(_form, views)) == {form} for views, form in self._forms or ())

    def _expose(self) -> None:
        """Notes the shapes before a row is handed out, since ``x.shape = ...`` is an edit too."""
        if self._columns is not None and self._forms is None:
            self._forms = [(f, _form(f[0])) for f in self._fields if getattr(f[0], "ndim", 0)]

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

    __slots__ = ("_length", "arrays")

    def __init__(self, arrays: Any, length: int) -> None:
        self.arrays = arrays
        self._length = length

    def __len__(self) -> int:
        return self._length

    def __reduce__(self) -> tuple[Any, ...]:
        return ConvertedBatch, (self.arrays, self._length)

    def __getitem__(self, rows: slice) -> ConvertedBatch:
        if not isinstance(rows, slice):
            self.__iter__()
        return ConvertedBatch(self._slice(self.arrays, rows), len(range(self._length)[rows]))

    def _slice(self, part: Any, rows: slice) -> Any:
        def cut(leaf: Any) -> Any:
            shape = getattr(leaf, "shape", ())
            if shape and shape[0] != self._length:
                raise ValueError(
                    f"cannot slice a batch of {self._length} examples: "
                    f"the converter returned an array of shape {shape}"
                )
            return leaf[rows] if shape else leaf

        # A list with an entry for each example is a ragged column, as sequence models use.
        if isinstance(part, list) and len(part) == self._length:
            return part[rows]
        if type(part) is tuple:
            return tuple(self._slice(item, rows) for item in part)
        if type(part) is dict:
            return {key: self._slice(item, rows) for key, item in part.items()}
        return map_leaves(cut, part)

    def __iter__(self) -> NoReturn:
        raise TypeError(
            "this batch has no rows, because the iterator was given a converter: pass "
            "converter=chainer_ext.concat_examples to the updater or evaluator, or use .arrays"
        )

    def __repr__(self) -> str:
        return f"ConvertedBatch({self.arrays!r}, {self._length})"
