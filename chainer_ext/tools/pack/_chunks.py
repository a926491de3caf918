"""Turns a batch of examples into flat values, a field at a time. Workers can do this part."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy

from chainer_ext import messages
from chainer_ext.data.packed._format import NUMBERS
from chainer_ext.protocols import Array, Example
from chainer_ext.tools.pack._values import plain_column, plain_copy
from chainer_ext.user_code.inspection import Layout, nests

#: Names the example in a row of the batch, for an error.
Where = Callable[[int], str]

#: The form of Python's ints and floats, which may share a field.
NUMBER = ("number",)
_JSON_NUMBERS = {int, float, type(None)}
_KINDS: dict[type, str] = {
    **{kind: kind.__name__ for kind in (bool, int, float, complex, str, bytes, list)},
    **{numpy.str_: "str", numpy.bytes_: "bytes", numpy.ndarray: "array", numpy.memmap: "array"},
}


@dataclass
class Chunk:
    """One field of a batch."""

    #: The kind of its values, and for NumPy's also their dtype and number of axes.
    form: tuple[Any, ...]
    #: Its first value, as an error would describe it.
    shown: str
    length: int
    #: The values end to end. Lists that are all empty have none, and so no dtype.
    pieces: list[Array]
    #: A row for each value that has a size. -1 stands for an axis that an empty list leaves open.
    shapes: Array | None = None
    #: Names the first example that has a None, which stands as NaN if the field has floats.
    missing: str | None = None
    has_floats: bool = False


def encode(examples: Sequence[Example], where: Where) -> Example:
    """A nest like the first example, with a `Chunk` in place of each value."""
    model = plain_copy(examples[0])
    chunks = (_encode(values, where) for _, values in columns(model, examples, where))
    return nests.map_leaves(lambda _: next(chunks), model, is_value)


def size_of(chunks: Example) -> int:
    """The bytes of the values in what `encode` has made."""
    return sum(piece.nbytes for chunk in nests.leaves(chunks) for piece in chunk.pieces)


def is_value(value: Example) -> bool:
    return type(value) not in (tuple, dict)


def columns(
    model: Example, rows: Sequence[Example], where: Where
) -> Iterator[tuple[Example, Sequence[Example]]]:
    """Each leaf of the nest `model`, with what the `rows` have in its place."""
    layout = Layout.of(model)
    rows = plain_column(rows)
    if layout.kind is None:
        yield model, rows
        return
    for key in layout.keys:
        if type(key) not in (str, int):
            raise TypeError(f"{where(0)} has a key that is {show(key)}, not a string")
    found = layout.columns([model, *rows])
    if found is None:
        odd = next(row for row, x in enumerate(rows) if layout.columns([model, x]) is None)
        raise unlike(where(odd), rows[odd], show(model))
    for column in found:
        yield from columns(column[0], column[1:], where)


def _form(value: Example) -> tuple[Any, ...]:
    kind = _KINDS.get(type(value)) or ("scalar" if isinstance(value, numpy.generic) else None)
    if kind not in ("array", "scalar"):
        return (kind,)
    is_storable = value.dtype.itemsize and not value.dtype.hasobject
    return (kind, value.dtype, value.ndim) if is_storable else (None,)


def show(value: Example) -> str:
    if isinstance(value, Chunk):
        return value.shown
    if type(value) is numpy.ndarray:
        return f"a ndarray of dtype {value.dtype} and shape {value.shape}"
    if type(value) is dict:
        return f"a dict with keys {messages.brief(list(value))}"
    return f"a tuple of {len(value)}" if type(value) is tuple else f"a {type(value).__name__}"


def unlike(example: str, value: Example, first: str) -> TypeError:
    if isinstance(value, Chunk) or not is_value(value) or _form(value)[0]:
        return TypeError(
            f"{example} has {show(value)} where the first has {first}: only the sizes of arrays, "
            "lists and text may vary in a packed dataset"
        )
    return _unstorable(example, show(value))


def _unstorable(example: str, what: str) -> TypeError:
    return TypeError(
        f"{example} has {what}, but pack keeps only arrays, numbers, lists of numbers, strings and "
        "bytes, alone or in tuples or dicts"
    )


def _encode(values: Sequence[Example], where: Where) -> Chunk:
    first = values[0]
    types = set(map(type, values))
    if types <= _JSON_NUMBERS:
        return _encode_numbers(values, types, where)
    form = _form(first)
    kind = form[0]
    is_alike = len(form) == 1 and len(types) == 1
    for row, each in enumerate(map(_form, values[:1] if is_alike else values)):
        if {type(first), type(values[row])} <= _JSON_NUMBERS:
            continue  # The odd one comes later.
        if each != form or kind is None:
            raise unlike(where(row), values[row], show(first))
    chunk = Chunk(form, show(first), len(values), [])
    if kind == "list":
        _encode_lists(chunk, values, where)
    elif kind in ("str", "bytes"):
        texts = values if kind == "bytes" else [x.encode("utf-8", "surrogatepass") for x in values]
        chunk.pieces = [numpy.frombuffer(b"".join(texts), "u1")]
        chunk.shapes = numpy.array([list(map(len, texts))], "<i8").T
    elif kind == "array" and first.ndim:
        chunk.shapes = numpy.array([value.shape for value in values], "<i8")
        chunk.pieces = list(values)
        if first.nbytes < 4096:  # Small arrays are quicker to join than to write one by one.
            chunk.pieces = [numpy.concatenate(values, None, dtype=first.dtype)]
    else:
        chunk.pieces = [numpy.array(values, NUMBERS.get(kind) or first.dtype)]
    return chunk


def _encode_numbers(values: Sequence[Example], types: set[type], where: Where) -> Chunk:
    """JSON has one kind of number, so whole numbers among floats are floats, and None is NaN."""
    chunk = Chunk(NUMBER, show(values[0]), len(values), [], has_floats=float in types)
    if type(None) in types:
        chunk.missing = where(list(values).index(None))
    if types == {int}:
        with suppress(OverflowError):
            chunk.pieces = [numpy.array(values, "<i8")]
            return chunk
    for row, value in enumerate(values if int in types else ()):
        if type(value) is int and not -(2**63) <= value < 2**63:
            raise TypeError(f"{where(row)} has an int beyond 64 bits")
        if type(value) is int and types != {int} and float(value) != value:
            raise TypeError(f"{where(row)} has an integer that its field's floats would round")
    chunk.pieces = [numpy.array(values, "<f8")]
    return chunk


def _encode_lists(chunk: Chunk, lists: Sequence[list[Any]], where: Where) -> None:
    if all(each and type(each[0]) is int for each in lists):
        with suppress(struct.error):  # Tokens, for which this takes a third of NumPy's time.
            data = b"".join([struct.pack(f"<{len(each)}q", *each) for each in lists])
            chunk.pieces = [numpy.frombuffer(data, "<i8")]
            chunk.shapes = numpy.array([list(map(len, lists))], "<i8").T
            return
    arrays = {row: _as_array(chunk, each, where(row)) for row, each in enumerate(lists) if each}
    for row, array in arrays.items():
        if chunk.shapes is None:
            chunk.shapes = empty_shapes(len(lists), array.ndim)
        if array.ndim != chunk.shapes.shape[1]:
            raise TypeError(f"{where(row)} has lists {array.ndim} deep, unlike those before it")
        chunk.shapes[row] = array.shape
    if filled := {row: array for row, array in arrays.items() if array.size}:
        dtype = numpy.result_type(*{array.dtype for array in filled.values()})
        chunk.pieces = [
            numpy.concatenate([widen(x, dtype, where(row)) for row, x in filled.items()], None)
        ]


def empty_shapes(count: int, axes: int) -> Array:
    """Those of empty lists, which leave all but the first axis open."""
    shapes = numpy.full((count, axes), -1, "<i8")
    shapes[:, 0] = 0
    return shapes


def _as_array(chunk: Chunk, numbers: list[Any], example: str) -> Array:
    flat = numbers if nests.is_number_list(numbers) else list(nests.leaves(numbers))
    types = set(map(type, flat))
    chunk.has_floats |= any(issubclass(each, (float, numpy.floating)) for each in types)
    if type(None) in types:
        chunk.missing = chunk.missing or example
        numbers = nests.map_leaves(lambda x: numpy.nan if x is None else x, numbers)
        flat = list(nests.leaves(numbers))
    array = numpy.array(None)
    if nests.is_number_list(flat):
        with suppress(ValueError):  # The inner lists are of unequal lengths.
            array = numpy.array(numbers)
    if array.dtype.kind not in "biufc":
        raise _unstorable(example, f"a list of other things, {messages.brief(numbers)}")
    if array.dtype.kind in "fc" and (abs(array) >= 2**53).any():
        for given, kept in zip(flat, array.ravel().tolist()):
            if isinstance(given, (int, numpy.integer)) and int(given) != kept:
                raise TypeError(f"{example} has an integer that {array.dtype} would round")
    if int in types and array.dtype.kind == "i":  # NumPy 1 gives 32 bits on Windows.
        return array.astype("<i8")
    return array


def widen(array: Array, dtype: numpy.dtype[Any], example: str) -> Array:
    """The same values in a dtype that NumPy has promoted theirs to."""
    wide = array.astype(dtype, copy=False)
    if array.dtype.kind in "iu" and dtype.kind in "fc":
        with numpy.errstate(invalid="ignore"):
            if not numpy.array_equal(wide.real.astype(array.dtype), array):
                raise TypeError(
                    f"{example} needs {dtype}, which would round an integer of its field"
                )
    return wide
