"""Compares a source with a pack, a batch at a time."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy

from chainer_ext import messages
from chainer_ext.data.packed._format import Contents, Field, stored_dtype
from chainer_ext.protocols import Array, Example
from chainer_ext.systems import MappedFile, system
from chainer_ext.tools.pack._chunks import NUMBER, Chunk, Where, size_of
from chainer_ext.user_code.inspection import Layout, nests

#: By the bytes of a float, how far another machine's rounding may move it: a share of its own size,
#: and a share of its field's usual size, up to 1.
_ROUNDING = {2: (2e-3, 2e-3), 4: (2e-6, 1e-5)}
_ROUNDING_OF_DOUBLES = (1e-13, 1e-8)
_RELEASE_BYTES = 4 << 20


class Difference(Exception):
    """Ends the reading of the source, and says how it differs."""


class Comparison:
    """Takes chunks as a `Packer` does, and raises `Difference` at the first that the pack lacks."""

    def __init__(self, contents: Contents, scratch: Path) -> None:
        self.scratch: Path | None = scratch
        self.length = 0
        self._contents = contents
        #: For each field, the dtype that the values so far would be packed in.
        self._dtypes: dict[int, numpy.dtype[Any]] = {}
        self._unreleased = 0

    def append(self, chunks: Example, length: int, where: Where) -> None:
        structure, fields, total, _ = self._contents
        if self.length + length > total:
            raise Difference(f"the source has more than the pack's {total:,} examples")
        if _keys(chunks) != _keys(structure):
            raise Difference(f"{where(0)} has other fields, or has them in another order")
        for number, chunk in enumerate(nests.leaves(chunks)):
            self._compare(number, chunk, where)
        self.length += length
        self._unreleased += size_of(chunks) + 16 * length
        if self._unreleased > _RELEASE_BYTES:
            self._unreleased = 0
            for field in fields:
                _release(field)

    def finish(self, skipped: list[int]) -> None:
        _, fields, total, record = self._contents
        if self.length < total:
            raise Difference(f"the source has {self.length:,} examples, and the pack {total:,}")
        for number, dtype in self._dtypes.items():
            if stored_dtype(dtype) != str(fields[number].values.dtype):
                raise _other_dtype(dtype, fields[number])
        if record.skipped not in (None, skipped):
            raise Difference(f"the examples that raise are now {messages.brief(skipped)}")

    def _compare(self, number: int, chunk: Chunk, where: Where) -> None:
        field = self._contents.fields[number]
        kinds = {NUMBER: ("int", "float"), ("list",): ("array",)}.get(chunk.form, chunk.form[:1])
        if field.kind not in kinds:
            raise Difference(f"{where(0)} has {chunk.shown}, where the pack has {field.kind}")
        values, shapes = _rows(field, self.length, self.length + chunk.length)
        given = chunk.shapes
        if given is None:  # Numbers, which have no axis, or lists that are all empty.
            given = numpy.zeros((chunk.length, int(chunk.form == ("list",))), int)
            shapes = shapes[:, :1]
        if given.shape != shapes.shape:
            raise Difference(f"{where(0)} has another number of axes")
        is_resized = ((given != shapes) & (given >= 0)).any(1)
        if is_resized.any():
            raise Difference(f"{where(int(is_resized.argmax()))} has a value of another size")

        start = 0
        for piece in chunk.pieces:
            self._note_dtype(number, piece.dtype, may_widen=len(chunk.form) == 1)
            place = _first_difference(piece.ravel(), values[start : start + piece.size])
            if place is not None:
                row = shapes.prod(1).cumsum().searchsorted(start + place, "right")
                raise Difference(f"{where(int(row))} has other values")
            start += piece.size

    def _note_dtype(self, number: int, dtype: numpy.dtype[Any], may_widen: bool) -> None:
        field = self._contents.fields[number]
        stored = field.values.dtype
        if may_widen and stored.kind in "biufc":  # Later numbers may yet call for the stored dtype.
            self._dtypes[number] = numpy.promote_types(dtype, self._dtypes.get(number, dtype))
        elif dtype != stored and stored_dtype(dtype) != str(stored):
            raise _other_dtype(dtype, field)


def _other_dtype(dtype: numpy.dtype[Any], field: Field) -> Difference:
    return Difference(f"the source has {dtype} where the pack has {field.values.dtype}")


def _keys(nest: Example) -> object:
    layout = Layout.of(nest)
    return layout.kind and (layout, list(map(_keys, layout.split(nest))))


def _rows(field: Field, start: int, stop: int) -> tuple[Array, Array]:
    """The values of these examples end to end, and the shape of each."""
    _, values, offsets, shapes = field
    other_axes = numpy.tile(numpy.array(values.shape[1:], "<i8"), (stop - start, 1))
    if offsets is None:
        return values[start:stop].ravel(), other_axes
    flat = values[offsets[start] : offsets[stop]].ravel()
    if shapes is not None:
        return flat, shapes[start:stop]
    return flat, numpy.column_stack([numpy.diff(offsets[start : stop + 1]), other_axes])


def _first_difference(given: Array, stored: Array) -> int | None:
    """Floats may differ by rounding, and all else not at all."""
    if given.dtype.names:
        places = []
        for name in given.dtype.names:
            place = _first_difference(given[name].ravel(), stored[name].ravel())
            if place is not None:
                places.append(place * given.size // given[name].size)
        return min(places, default=None)
    differs = given != stored
    if differs.any() and given.dtype.kind in "fcmM":
        places_to_check = numpy.flatnonzero(differs)
        differs[places_to_check] = ~_are_alike(given[differs], stored[differs], stored)
    return int(differs.argmax()) if differs.any() else None


def _are_alike(given: Array, stored: Array, neighbours: Array) -> Array:
    """Whether each pair of unequal values is missing on both sides, or apart by rounding alone."""
    are_alike: Array = (given != given) & (stored != stored)
    if are_alike.all() or stored.dtype.kind not in "fc":
        return are_alike
    own_share, usual_share = _ROUNDING.get(stored.real.dtype.itemsize, _ROUNDING_OF_DOUBLES)
    with numpy.errstate(all="ignore"):
        # A value near 0 that is the difference of larger ones has their rounding errors.
        sizes = abs(neighbours[numpy.isfinite(neighbours)])
        usual_size = min(float(numpy.median(sizes)), 1.0) if sizes.size else 0.0
        is_near = abs(given - stored) <= own_share * abs(stored) + usual_share * usual_size
        # Ids, counts and times are often kept as floats. They are not rounded.
        are_whole = (given.real % 1 == 0) & (stored.real % 1 == 0)
    are_alike |= is_near & ~are_whole & numpy.isfinite(stored)
    return are_alike


def _release(field: Field) -> None:
    """Drops the pages that were read, which would otherwise count as this process's memory."""
    for array in field[1:]:
        memory: Any = array
        while isinstance(memory, numpy.ndarray):
            memory = memory.base
        if isinstance(memory, MappedFile):
            system.release_pages(memory)
