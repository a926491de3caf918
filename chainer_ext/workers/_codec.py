"""Carries a result to the trainer: a pickle whose large arrays lie in a slab.

Arrays are described here and not by NumPy, whose pickles arrive read-only if the source was, turn
to native byte order, and lose the attributes of subclasses.
"""

from __future__ import annotations

import io
import math
import pickle
from itertools import repeat
from typing import Any, NamedTuple

import numpy
import numpy.ma
from numpy.typing import NDArray

from chainer_ext.workers import _shipping
from chainer_ext.workers._slabs import SlabWriter

#: Smaller arrays travel inside the pickle, so that keeping some labels pins no slab.
_SMALL = 4096
#: Larger pickles travel in the slab, so that a worker need not wait for the trainer to read.
_LARGE = 32768
#: Stands for the slab: the only out-of-band buffer, which `decode` supplies as often as asked.
_SLAB = pickle.PickleBuffer(bytearray(1))


class Failure(NamedTuple):
    """The result of a task that raised."""

    error: BaseException


class Frozen:
    """A value encoded ahead of the result that it is part of. It arrives as that value."""

    __slots__ = ("data",)

    def __init__(self, data: bytes) -> None:
        self.data = data

    def __reduce__(self) -> tuple[Any, ...]:
        return decode, (self.data, _SLAB)


class Outbox(pickle.Pickler):
    """Where a job builds the result of one task."""

    def __init__(self, slab: SlabWriter) -> None:
        self._stream = io.BytesIO()
        super().__init__(self._stream, 5, buffer_callback=lambda buffer: buffer is not _SLAB)
        self._slab = slab
        self._placed: dict[int, tuple[NDArray[Any], int]] = {}

    def empty(self, shape: tuple[int, ...], dtype: numpy.dtype[Any]) -> NDArray[Any]:
        """An array to fill, which will be sent without a copy."""
        size = math.prod(shape) * dtype.itemsize
        place = self._slab.allocate(shape, dtype) if size >= _SMALL else None
        if place is None:
            return numpy.empty(shape, dtype)
        self._placed[id(place[0])] = place
        return place[0]

    def freeze(self, value: Any) -> Frozen:
        """Encodes `value` now, so that later changes to it do not travel."""
        self._stream.seek(0)
        self._stream.truncate()
        try:
            self.dump(value)
        finally:
            self.clear_memo()
        return Frozen(self._stream.getvalue())

    def encode(self, result: Any) -> bytes | slice:
        data = self.freeze(result).data
        place = len(data) > _LARGE and self._slab.allocate((len(data),), numpy.dtype("u1"))
        if not place:
            return data
        place[0].data[:] = data
        return slice(place[1], place[1] + len(data))

    def reducer_override(self, value: Any) -> Any:
        kind: Any = type(value)
        if kind is numpy.ndarray or kind is numpy.memmap:
            return NotImplemented if value.dtype.hasobject else self._reduce_array(value)
        if kind is numpy.ma.MaskedArray or kind.__reduce__ is numpy.ndarray.__reduce__:
            if kind.__reduce_ex__ is numpy.ndarray.__reduce_ex__:
                return _subclass, (numpy.asarray(value), kind, getattr(value, "__dict__", {}))
        elif hasattr(kind, "__cuda_array_interface__"):
            raise TypeError(
                "GPU arrays cannot come from worker processes: "
                "use ToggleableShufflingSerialIterator, or return NumPy arrays"
            )
        return _shipping.reduce_shipped(value)

    def _reduce_array(self, array: NDArray[Any]) -> Any:
        shape, dtype = array.shape, array.dtype
        if not dtype.itemsize:
            return NotImplemented
        name = dtype.char if dtype.isbuiltin == 1 and dtype.kind in "biufc" else dtype
        order: Any = "F" if array.flags.fnc else "C"
        place = self._placed.get(id(array))
        if place is None and array.nbytes >= _SMALL:
            place = self._slab.allocate(shape, dtype, order)
            if place is not None:
                place[0][...] = array
        if place is None:
            return numpy.ndarray, (shape, name, bytearray(array.tobytes(order)), 0, None, order)
        return numpy.ndarray, (shape, name, _SLAB, place[1], None, order)


def _subclass(array: NDArray[Any], kind: type[Any], attributes: dict[str, Any]) -> Any:
    result = array.view(kind)
    if attributes:
        vars(result).update(attributes)
    return result


def decode(encoded: bytes | slice, memory: NDArray[Any]) -> Any:
    data = memory[encoded].data if isinstance(encoded, slice) else encoded
    return pickle.loads(data, buffers=repeat(memory))
