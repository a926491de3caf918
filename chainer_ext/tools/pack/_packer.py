"""Appends chunks to flat columns in memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy

from chainer_ext.data.packed import PackedDataset
from chainer_ext.data.packed._format import Contents, Field, Record
from chainer_ext.protocols import Array, Example
from chainer_ext.systems import system
from chainer_ext.tools.pack._chunks import (
    NUMBER,
    Chunk,
    Where,
    columns,
    empty_shapes,
    unlike,
    widen,
)
from chainer_ext.user_code.inspection import nests

HEADER = 4096  # Bytes kept free for the header of a .npy file, whose shape is known last.
_INT64 = numpy.dtype("<i8")


class Written(NamedTuple):
    """An array that lies in a file, after `HEADER`."""

    file: Any
    dtype: numpy.dtype[Any]
    shape: tuple[int, ...]


class _FieldWriter:
    """Writes one field. Only at the end do the shapes show whether it needs offsets."""

    def __init__(self, first: Chunk, new_file: Callable[[], Any]) -> None:
        self._form = first.form
        self._first = first.shown
        self._new_file = new_file
        self._values = self._open()
        self._shapes = self._open()
        self._missing: str | None = None
        self._has_floats = False
        self._dtype: numpy.dtype[Any] | None = None
        #: The least and the greatest size along each axis.
        self._bounds: Array | None = None
        #: How many empty lists came before the first that shows the number of axes.
        self._blanks = 0

    @property
    def kind(self) -> str:
        if self._form == NUMBER:
            return "float" if self._has_floats else "int"
        return "array" if self._form == ("list",) else str(self._form[0])

    def _open(self) -> Any:
        file = self._new_file()
        file.write(bytes(HEADER))
        return file

    def append(self, chunk: Example, where: Where) -> None:
        if not isinstance(chunk, Chunk) or chunk.form != self._form:
            raise unlike(where(0), chunk, self._first)
        self._missing = self._missing or chunk.missing
        self._has_floats |= chunk.has_floats
        for piece in chunk.pieces:
            if self._dtype is None:
                self._dtype = piece.dtype
            elif piece.dtype != self._dtype:  # Only numbers and lists of them can differ so.
                self._promote(numpy.promote_types(self._dtype, piece.dtype), where(0))
                piece = widen(piece, self._dtype, where(0))
            self._values.write(piece.ravel().view("u1").data)
        if chunk.shapes is not None:
            self._append_shapes(chunk.shapes, where)
        elif self._form == ("list",):
            self._blanks += chunk.length

    def _promote(self, dtype: numpy.dtype[Any], example: str) -> None:
        """Writes the values so far again, if a field of integers turns out to hold floats too."""
        if self._dtype is not None and dtype != self._dtype:
            old, self._values = self._values, self._open()
            for part in _read_back(old, self._dtype, 1):
                self._values.write(widen(part, dtype, example).tobytes())
        self._dtype = dtype

    def _append_shapes(self, shapes: Array, where: Where) -> None:
        if self._bounds is None:
            self._bounds = numpy.array([[2**62], [0]]).repeat(shapes.shape[1], 1)
        if shapes.shape[1] != self._bounds.shape[1]:
            raise TypeError(f"{where(0)} has lists {shapes.shape[1]} deep, unlike those before it")
        if self._blanks:
            shapes = numpy.concatenate([empty_shapes(self._blanks, shapes.shape[1]), shapes])
            self._blanks = 0
        lowest, highest = self._bounds
        self._bounds = numpy.array([
            numpy.minimum(lowest, shapes.min(0, where=shapes >= 0, initial=2**62)),
            numpy.maximum(highest, shapes.max(0, initial=0)),
        ])  # fmt: skip
        self._shapes.write(shapes.astype(_INT64).tobytes())

    def finish(self, length: int) -> list[Written]:
        """The values; the offsets too if sizes vary; and the shapes if more than the first does."""
        if self._missing and not self._has_floats:
            raise TypeError(f"{self._missing} has a None, which only a field of floats can hold")
        dtype = numpy.dtype(float) if self._dtype is None else self._dtype
        if self._blanks:
            axes = 1 if self._bounds is None else self._bounds.shape[1]
            self._append_shapes(numpy.empty((0, axes), _INT64), str)
        if self._bounds is None:
            return [Written(self._values, dtype, (length,))]
        lowest, highest = self._bounds.tolist()
        if lowest == highest and self.kind == "array":
            return [Written(self._values, dtype, (length, *highest))]
        is_ragged = lowest[1:] == highest[1:]
        offsets, shapes = self._open(), self._open()
        end = 0
        offsets.write(bytes(8))
        for part in _read_back(self._shapes, _INT64, len(highest)):
            ends = end + (part[:, 0] if is_ragged else part.clip(0).prod(1)).cumsum()
            offsets.write(ends.astype(_INT64).tobytes())
            shapes.write(b"" if is_ragged else part.clip(0).tobytes())
            end = int(ends[-1])
        return [
            Written(self._values, dtype, (end, *highest[1:]) if is_ragged else (end,)),
            Written(offsets, _INT64, (length + 1,)),
            Written(shapes, _INT64, (length, len(highest))),
        ][: 2 if is_ragged else 3]


def _read_back(file: Any, dtype: numpy.dtype[Any], width: int) -> Iterator[Array]:
    """What has been written, in rows of `width`, a little at a time."""
    end, step = file.tell(), (1 << 16) * width * dtype.itemsize
    file.seek(HEADER)
    for start in range(HEADER, end, step):
        yield numpy.frombuffer(file.read(min(step, end - start)), dtype).reshape(-1, width)


class Packer:
    """Takes chunks, and then gives a `PackedDataset`.

    Attributes:
        scratch: A folder in which workers may leave what they have read. Without one they send it.
    """

    scratch: Path | None = None

    def __init__(self) -> None:
        self._writers: list[_FieldWriter] = []
        self.length = 0

    def _new_file(self) -> Any:
        return system.MemoryFile()

    def append(self, chunks: Example, length: int, where: Where) -> None:
        """Takes what `encode` has made of `length` examples."""
        if not self.length:
            self._structure = nests.map_leaves(self._add_field, chunks)
        for number, (chunk,) in columns(self._structure, [chunks], where):
            self._writers[number].append(chunk, where)
        self.length += length

    def _add_field(self, chunk: Chunk) -> int:
        self._writers.append(_FieldWriter(chunk, self._new_file))
        return len(self._writers) - 1

    def finish(self, record: Record) -> PackedDataset:
        fields = []
        for writer in self._writers:
            arrays = list(map(_frozen, writer.finish(self.length)))
            fields.append(Field(writer.kind, *arrays))
        return PackedDataset._of(Contents(self._structure, fields, self.length, record))


def _frozen(written: Written) -> Array:
    array: Array = numpy.ndarray(written.shape, written.dtype, written.file.freeze(), HEADER)
    array.flags.writeable = False
    return array
