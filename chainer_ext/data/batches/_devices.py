"""Gathers and transfers, on the host or with CuPy."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import chainer
import numpy

from chainer_ext.protocols import Array, Example, Indices
from chainer_ext.user_code.inspection import nests

#: Indices that are on a GPU already, by its number and their bytes.
Uploads = dict[tuple[int, bytes], Any]

#: From this many rows on, one bounds check beforehand is quicker than `take`'s check of each row.
_MANY = 4096


def is_plain(dtype: numpy.dtype[Any]) -> bool:
    """Whether stacking rows of this dtype is sure to give the same dtype again."""
    return dtype.kind in "biufc" and dtype.isnative and dtype.metadata is None


def is_gpu_array(value: object) -> bool:
    return isinstance(value, chainer.backends.cuda.ndarray)


def to_host(value: Example) -> Example:
    """The NumPy array of a ``Variable`` or of a CuPy array. Anything else as it is."""
    value = value.array if isinstance(value, chainer.Variable) else value
    return value.get() if is_gpu_array(value) else value


def fetch_scalars(nest: Example) -> Example:
    """`nest` with a float for each CuPy scalar, which takes one transfer from each GPU."""
    by_gpu: dict[int, list[Any]] = defaultdict(list)
    for leaf in filter(is_gpu_array, nests.leaves(nest)):
        by_gpu[leaf.device.id].append(leaf)
    floats: dict[int, float] = {}
    for scalars in by_gpu.values():
        with scalars[0].device:
            stacked = chainer.backends.cuda.cupy.stack(scalars).get()
        floats.update(zip(map(id, scalars), stacked.tolist()))
    return nests.map_leaves(lambda leaf: floats.get(id(leaf), leaf), nest) if floats else nest


def get_device(spec: Any) -> Any:
    """``chainer.get_device``, with None passed through and plain errors for a missing GPU."""
    if spec is None or isinstance(spec, chainer.backend.Device):
        return spec
    if isinstance(spec, (int, numpy.integer)):
        spec = "@numpy" if spec < 0 else f"@cupy:{spec}"
    if isinstance(spec, str) and (spec.isdigit() or spec.startswith("@cupy")):
        try:
            import cupy
        except ImportError as error:
            raise RuntimeError(
                f"device {spec!r} needs CuPy, which cannot be imported: install chainer_ext with "
                "its extra [cuda12] or [cuda13], or pass device=-1 for the CPU"
            ) from error
        if not _has_gpu(cupy):
            raise RuntimeError(
                f"device {spec!r} needs a GPU, but CuPy finds no CUDA device: check the driver "
                "and CUDA_VISIBLE_DEVICES, or pass device=-1 for the CPU"
            )
    return chainer.get_device(spec)


def send(nest: Example, device: Any) -> Example:
    """Moves the arrays in `nest` to a device from `get_device`. Other leaves stay as they are."""
    if device is None:
        return nest

    def move(leaf: Example) -> Example:
        on_host = isinstance(leaf, numpy.ndarray)
        if on_host and device.xp is numpy:
            return leaf
        if on_host and is_plain(leaf.dtype) and isinstance(device, chainer.backend.GpuDevice):
            return _upload(leaf, device.device)
        return device.send(leaf) if isinstance(leaf, chainer.get_array_types()) else leaf

    return nests.map_leaves(move, nest)


def _upload(array: Array, gpu: Any) -> Any:
    """CuPy stages the copy in pinned memory, and holds that until the stream has passed it."""
    import cupy

    with gpu:
        return cupy.asarray(array, order="C")


def _has_gpu(cupy: Any) -> bool:
    try:
        return bool(cupy.cuda.is_available())
    except RuntimeError:  # CuPy 13, if there is no driver.
        return False


def gather(array: Any, rows: Indices, uploads: Uploads | None = None) -> Any:
    """These rows of a NumPy or CuPy array, as a new array on its device.

    The columns of a batch share one `uploads`, so that their rows go to each GPU once.
    """
    if not isinstance(array, numpy.ndarray):
        check_bounds(rows, len(array))
        uploads = {} if uploads is None else uploads
        with array.device as gpu:
            key = gpu.id, rows.tobytes()
            if key not in uploads:
                uploads[key] = _upload(rows, gpu)
            return array[uploads[key]]
    if type(array) is numpy.memmap:
        array = numpy.asarray(array)  # Or the result would be a memmap of no file.
    flags = array.flags
    if not (flags.c_contiguous and flags.aligned):
        return array[rows]  # `take` is quicker, but would first copy the whole array.
    if len(rows) < _MANY:
        return array.take(rows, 0)
    check_bounds(rows, len(array))
    return array.take(rows, 0, None, "wrap")


def check_bounds(rows: Indices, length: int) -> None:
    """Raises NumPy's IndexError where a gather would silently wrap around."""
    for row in (rows.min(), rows.max()) if len(rows) else ():
        if not -length <= row < length:
            raise IndexError(f"index {row} is out of bounds for {length} rows")
