"""All that touches CuPy. Only `_upload` and the last lines of `gather` need a GPU to run."""

from __future__ import annotations

from collections import deque
from typing import Any, Literal

import chainer
import numpy
from numpy.typing import NDArray

from chainer_ext.batching._structure import is_plain, map_leaves

#: (event, pinned buffer) of copies that may be running. CuPy's pool hands a buffer out again as
#: soon as it is dropped, so each is held here until its event has passed.
_in_flight: deque[tuple[Any, Any]] = deque()

#: From this many rows on, one bounds check beforehand is quicker than `take`'s check of each row.
_MANY = 4096


def is_gpu_array(value: Any) -> bool:
    return isinstance(value, chainer.backends.cuda.ndarray)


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
        if not cupy.cuda.is_available():
            raise RuntimeError(
                f"device {spec!r} needs a GPU, but CuPy finds no CUDA device: check the driver "
                "and CUDA_VISIBLE_DEVICES, or pass device=-1 for the CPU"
            )
    return chainer.get_device(spec)


def send(nest: Any, device: Any) -> Any:
    """Moves the arrays in `nest` to a device from `get_device`. Other leaves stay as they are."""
    if device is None:
        return nest

    def move(leaf: Any) -> Any:
        on_host = isinstance(leaf, numpy.ndarray)
        if on_host and device.xp is numpy:
            return leaf
        if on_host and is_plain(leaf.dtype) and isinstance(device, chainer.backend.GpuDevice):
            return _upload(leaf, device.device)
        return device.send(leaf) if isinstance(leaf, chainer.get_array_types()) else leaf

    return map_leaves(move, nest)


def _upload(array: NDArray[Any], gpu: Any) -> Any:
    import cupy
    import cupyx

    while _in_flight and _in_flight[0][0].done:
        _in_flight.popleft()
    with gpu:
        result = cupy.empty(array.shape, array.dtype)
        if array.size:
            pinned = cupyx.empty_pinned(array.shape, array.dtype)
            pinned[...] = array
            stream = cupy.cuda.get_current_stream()
            result.set(pinned, stream)
            _in_flight.append((stream.record(), pinned))
    return result


def gather(columns: list[Any], rows: NDArray[Any]) -> list[Any]:
    """The given rows of each column, as new arrays on that column's device."""
    gathered = []
    uploaded: dict[int, Any] = {}
    mode: Literal["raise", "wrap"] = "raise"
    if len(rows) >= _MANY:
        check_bounds(rows, min(map(len, columns)))
        mode = "wrap"
    for column in columns:
        if type(column) is numpy.memmap:
            column = numpy.asarray(column)  # Or the result would be a memmap of no file.
        if isinstance(column, numpy.ndarray):
            # `take` is quicker, but first copies the whole of a column that is not contiguous.
            direct = column.flags.c_contiguous and column.flags.aligned
            gathered.append(column.take(rows, 0, None, mode) if direct else column[rows])
            continue
        if mode == "raise":
            check_bounds(rows, len(column))
        with column.device as gpu:
            if gpu.id not in uploaded:
                uploaded[gpu.id] = _upload(rows, gpu)
            gathered.append(column[uploaded[gpu.id]])
    return gathered


def check_bounds(rows: NDArray[Any], length: int) -> None:
    """Raises NumPy's IndexError where a gather would silently wrap around."""
    for row in (rows.min(), rows.max()) if len(rows) else ():
        if not -length <= row < length:
            raise IndexError(f"index {row} is out of bounds for {length} rows")
