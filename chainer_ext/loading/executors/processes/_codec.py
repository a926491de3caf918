"""Carries a result to the trainer: a pickle whose large arrays lie in a buffer.

Arrays are described here and not by NumPy, whose pickles arrive read-only if the source was, turn
to native byte order, and lose the attributes of subclasses.
"""

from __future__ import annotations

import importlib
import io
import math
import pickle
import sys
from contextlib import suppress
from itertools import repeat
from typing import Any

import numpy
import numpy.ma

from chainer_ext.loading import Failure
from chainer_ext.loading.executors.processes import _shipping
from chainer_ext.loading.executors.processes._buffers import BufferWriter
from chainer_ext.loading.executors.processes._errors import Portable
from chainer_ext.protocols import Array

#: Smaller arrays travel inside the pickle, so that keeping some labels pins no buffer.
_SMALL = 4096
#: Larger pickles travel in the buffer, so that a worker need not wait for the trainer to read.
_LARGE = 32768
#: Stands for the buffer: the only out-of-band buffer, which `decode` supplies as often as asked.
_BUFFER = pickle.PickleBuffer(bytearray(1))


class Frozen:
    """A value encoded ahead of the result that it is part of. It arrives as that value."""

    __slots__ = ("data",)

    def __init__(self, data: bytes) -> None:
        self.data = data

    def __reduce__(self) -> tuple[object, ...]:
        return decode, (self.data, _BUFFER)


class ResultPickler(pickle.Pickler):
    """Builds the result of one task."""

    def __init__(self, buffer: BufferWriter) -> None:
        self._stream = io.BytesIO()
        super().__init__(self._stream, 5, buffer_callback=lambda other: other is not _BUFFER)
        self._buffer = buffer
        self._placed: dict[int, tuple[Array, int]] = {}

    def empty(self, shape: tuple[int, ...], dtype: numpy.dtype[Any]) -> Array:
        """An array to fill, which will be sent without a copy."""
        size = math.prod(shape) * dtype.itemsize
        place = self._buffer.allocate(shape, dtype) if size >= _SMALL else None
        if place is None:
            return numpy.empty(shape, dtype)
        self._placed[id(place[0])] = place
        return place[0]

    def freeze(self, value: object) -> Frozen:
        """Encodes `value` now, so that later changes to it do not travel."""
        self._stream.seek(0)
        self._stream.truncate()
        try:
            self.dump(value)
        finally:
            self.clear_memo()
        return Frozen(self._stream.getvalue())

    def encode(self, result: object) -> bytes | slice:
        data = self.freeze(result).data
        place = len(data) > _LARGE and self._buffer.allocate((len(data),), numpy.dtype("u1"))
        if not place:
            return data
        place[0].data[:] = data
        return slice(place[1], place[1] + len(data))

    def reducer_override(self, value: Any) -> Any:
        kind: Any = type(value)
        if kind is numpy.ndarray or kind is numpy.memmap:
            return NotImplemented if value.dtype.hasobject else self._reduce_array(value)
        if kind is Failure:
            return Failure, (Portable(value.error),)
        if kind is numpy.ma.MaskedArray or kind.__reduce__ is numpy.ndarray.__reduce__:
            if kind.__reduce_ex__ is numpy.ndarray.__reduce_ex__:
                return _subclass, (numpy.asarray(value), kind, getattr(value, "__dict__", {}))
        elif hasattr(kind, "__cuda_array_interface__"):
            if not hasattr(value, "__cuda_array_interface__"):  # PyTorch's tensors, on the CPU.
                return _reduce_tensor(value)
            raise TypeError(
                "GPU arrays cannot come from worker processes: "
                "use SerialIterator, or return NumPy arrays"
            )
        return _shipping.reduce_shipped(value)

    def _reduce_array(self, array: Array) -> Any:
        shape, dtype = array.shape, array.dtype
        if not dtype.itemsize:
            return NotImplemented
        name = dtype.char if dtype.isbuiltin == 1 and dtype.kind in "biufc" else dtype
        order: Any = "F" if array.flags.fnc else "C"
        place = self._placed.get(id(array))
        if place is None and array.nbytes >= _SMALL:
            place = self._buffer.allocate(shape, dtype, order)
            if place is not None:
                place[0][...] = array
        if place is None:
            return numpy.ndarray, (shape, name, bytearray(array.tobytes(order)), 0, None, order)
        return numpy.ndarray, (shape, name, _BUFFER, place[1], None, order)


def _reduce_tensor(tensor: Any) -> Any:
    """Its own pickle is slow, and holds all of the storage that it is a view of."""
    if type(tensor) is getattr(sys.modules.get("torch"), "Tensor", None) and not vars(tensor):
        with suppress(TypeError, RuntimeError):  # A dtype that NumPy lacks, or a gradient.
            return _tensor, (tensor.numpy(),)
    return NotImplemented


def _tensor(array: Array) -> object:
    return importlib.import_module("torch").from_numpy(array)


def _subclass(array: Array, kind: type[Any], attributes: dict[str, Any]) -> Any:
    result = array.view(kind)
    if attributes:
        vars(result).update(attributes)
    return result


def decode(encoded: bytes | slice, memory: Array) -> Any:
    data = memory[encoded].data if isinstance(encoded, slice) else encoded
    return pickle.loads(data, buffers=repeat(memory))
