"""Appends batches of examples to flat columns."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import numpy

from chainer_ext.core import Array, Example, Layout, checks, nests
from chainer_ext.packed._dataset import PackedDataset
from chainer_ext.packed._format import NUMBERS, Field
from chainer_ext.packed._memory import MemoryFile

HEADER = 4096  # Bytes kept free for the header of a .npy file, whose shape is known last.
_KINDS: dict[type, str] = {
    **{kind: kind.__name__ for kind in (bool, int, float, complex, str, bytes)},
    **{numpy.str_: "str", numpy.bytes_: "bytes", numpy.ndarray: "array", numpy.memmap: "array"},
}
#: The kind of a value, its dtype, and its shape with None for the first axis of an array.
_Form = tuple[Any, ...]


def _form(value: Example) -> _Form:
    kind = _KINDS.get(type(value)) or ("scalar" if isinstance(value, numpy.generic) else None)
    if kind not in ("array", "scalar"):
        return (kind,)
    if value.dtype.hasobject or not value.dtype.itemsize:
        return (None,)
    return (kind, value.dtype, value.shape[1:]) if value.ndim else (kind, value.dtype)


def _is_value(value: Example) -> bool:
    return type(value) not in (tuple, dict)


def _show(value: Example) -> str:
    if type(value) is numpy.ndarray:
        return f"a ndarray of dtype {value.dtype} and shape {value.shape}"
    if type(value) is dict:
        return f"a dict with keys {checks.brief(list(value))}"
    return f"a tuple of {len(value)}" if type(value) is tuple else f"a {type(value).__name__}"


def _unlike(index: int, value: Example, first: str) -> TypeError:
    if type(value) in (tuple, dict) or _form(value)[0]:
        return TypeError(
            f"the example at index {index} has {_show(value)} where the first has {first}: only "
            "the first axis of an array may vary in a packed dataset"
        )
    return TypeError(
        f"the example at index {index} has {_show(value)}, but pack keeps only arrays, numbers, "
        "strings and bytes, alone or in tuples or dicts"
    )


class _FieldWriter:
    def __init__(self, first: Example, new_file: Callable[[], Any]) -> None:
        self._form, self._first = _form(first), _show(first)
        self.kind, *rest = self._form
        if self.kind is None:
            raise _unlike(0, first, "")
        self._dtype = numpy.dtype(rest[0] if rest else NUMBERS.get(self.kind, "u1"))
        self._is_sized = len(rest) == 2 or self.kind in ("str", "bytes")
        self._tail = rest[1] if len(rest) == 2 else ()
        self._sizes: set[int] = set()  # At most two, which shows that they vary.
        self._end = 0
        self.files = new_file(), new_file()
        for file in self.files:
            file.write(bytes(HEADER))
        self.files[1].write(bytes(8))

    def extend(self, values: Sequence[Example], start: int) -> None:
        is_plain = len(self._form) == 1 and len(set(map(type, values))) == 1
        for offset, form in enumerate(map(_form, values[:1] if is_plain else values)):
            if form != self._form:
                raise _unlike(start + offset, values[offset], self._first)
        if self.kind == "int" and not -(2**63) <= min(values) <= max(values) < 2**63:
            offset = next(i for i, value in enumerate(values) if not -(2**63) <= value < 2**63)
            raise TypeError(f"the example at index {start + offset} has an int beyond 64 bits")
        if not self._is_sized:
            self.files[0].write(numpy.array(values, self._dtype).view("u1").data)
            return
        if self.kind == "str":
            values = [text.encode("utf-8", "surrogatepass") for text in values]
        if self.kind != "array":
            self.files[0].write(b"".join(values))
        elif values[0].nbytes < 4096:
            self.files[0].write(_bytes_of(numpy.concatenate(values, dtype=self._dtype)))
        else:
            for value in values:
                self.files[0].write(_bytes_of(value))
        sizes = list(map(len, values))
        self._sizes = {min(*self._sizes, *sizes, sizes[0]), max(*self._sizes, *sizes, sizes[0])}
        ends = numpy.cumsum(sizes, dtype="<i8") + self._end
        self.files[1].write(ends.data)
        self._end = int(ends[-1])

    def forms(self, length: int) -> list[tuple[numpy.dtype[Any], tuple[int, ...]]]:
        """The dtype and the shape of the values, and those of the offsets if they are needed."""
        if not self._is_sized or (self.kind == "array" and len(self._sizes) == 1):
            return [(self._dtype, (length, *self._sizes, *self._tail))]
        return [(self._dtype, (self._end, *self._tail)), (numpy.dtype("<i8"), (length + 1,))]


def _bytes_of(array: Array) -> memoryview:
    return array.ravel().view("u1").data


class Packer:
    """Packs in memory. Use it in a ``with`` block."""

    def __init__(self) -> None:
        self._writers: list[_FieldWriter] = []
        self._open_files = ExitStack()
        self._length = 0

    def __enter__(self) -> Packer:
        return self

    def __exit__(self, *exception: object) -> None:
        with suppress(OSError):  # Flushing what is thrown away can fail again on a full disk.
            self._open_files.close()

    def _new_file(self) -> Any:
        return MemoryFile()

    @property
    def size(self) -> int:
        """The bytes of values so far."""
        return sum(writer.files[0].tell() - HEADER for writer in self._writers)

    def extend(self, examples: Sequence[Example]) -> None:
        if not self._length:
            self._structure = nests.map_leaves(self._add_field, examples[0], _is_value)
        self._extend(self._structure, examples)
        self._length += len(examples)

    def _add_field(self, value: Example) -> int:
        self._writers.append(_FieldWriter(value, self._new_file))
        return len(self._writers) - 1

    def _extend(self, structure: Example, values: Sequence[Example]) -> None:
        layout = Layout.of(structure)
        if layout.kind is None:
            return self._writers[structure].extend(values, self._length)
        for key in (key for key in layout.keys if type(key) not in (str, int)):
            raise TypeError(f"the example at index 0 has a key that is {_show(key)}, not a string")
        columns = layout.columns([structure, *values])
        if columns is None:
            odd = next(i for i, x in enumerate(values) if layout.columns([structure, x]) is None)
            raise _unlike(self._length + odd, values[odd], _show(structure))
        for column in columns:
            self._extend(column[0], column[1:])

    def finish(self) -> PackedDataset:
        fields = []
        for writer in self._writers:
            forms = zip(writer.files, writer.forms(self._length))
            values, *offsets = [file.freeze(*form, HEADER) for file, form in forms]
            fields.append(Field(writer.kind, values, offsets[0] if offsets else None))
        return PackedDataset._in_memory(self._structure, fields, self._length)
