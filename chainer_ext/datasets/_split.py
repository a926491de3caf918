"""The arrays under a bootstrap view, and their split into training and validation rows."""

from __future__ import annotations

from typing import Any

import numpy

from chainer_ext.batching import gather, get_device, is_gpu_array, leaves, map_leaves, send
from chainer_ext.core import Indices, checks, seeding

_CHUNK = 8192  # Rows whose temporaries stay in the processor's cache.


class Split:
    """Features and labels, each an array or a nest of arrays. The seed fixes the split."""

    def __init__(self, features: Any, labels: Any, validation_size: Any, device: Any) -> None:
        data = _as_arrays("features", features), _as_arrays("labels", labels)
        lengths = map_leaves(len, data)
        if len(set(leaves(lengths))) != 1:
            raise ValueError(
                "all columns must have the same number of rows, but features have "
                f"{lengths[0]} and labels have {lengths[1]}"
            )
        self.length: int = next(leaves(lengths))
        self.validation_size = checks.whole(
            "validation_size", 0 if validation_size is None else validation_size, minimum=0
        )
        self.data = send(data, get_device(device))
        self.seed = 0
        self._validation: dict[int, Indices] = {}

    def __getitem__(self, rows: Indices) -> Any:
        return map_leaves(lambda array: gather(array, rows), self.data)

    def validation_rows(self) -> Indices:
        if self.seed not in self._validation:
            rows = numpy.empty(0, numpy.int64)
            if self.validation_size:
                rows = self._permuted(seeding.bits("validation", self.seed), last=rows)
            self._validation = {self.seed: numpy.sort(rows[: self.validation_size])}
        return self._validation[self.seed]

    def training_rows(self, bits: numpy.random.PCG64) -> Indices:
        """The other rows, in random order."""
        rows = self._permuted(bits, last=self.validation_rows())
        return rows[: self.length - self.validation_size]

    def _permuted(self, bits: numpy.random.PCG64, last: Indices) -> Indices:
        """Sorts the rows by random keys, which NumPy 2 does several times faster than a shuffle.

        A row's number is the low bits of its key, so that one array is all the memory it takes.
        """
        width = numpy.uint64(self.length.bit_length())
        keys = numpy.empty(self.length, numpy.uint64)
        for start in range(0, self.length, _CHUNK):
            rows = numpy.arange(start, min(start + _CHUNK, self.length), dtype=numpy.uint64)
            random = bits.random_raw(len(rows)) >> width + numpy.uint64(1)
            numpy.bitwise_or(random << width, rows, out=keys[start : start + _CHUNK])
        keys[last] |= numpy.uint64(1 << 63)
        keys.sort()
        keys &= numpy.uint64((1 << int(width)) - 1)
        return keys.view(numpy.int64)


def _as_arrays(name: str, value: Any) -> Any:
    """Keeps dicts, and lists or tuples of arrays, as they are. Other sequences are one column."""
    if isinstance(value, (dict, list, tuple)) and not value:
        raise ValueError(f"{name} must not be empty, but is {value!r}")
    if isinstance(value, dict):
        return {key: _as_arrays(f"{name}[{key!r}]", item) for key, item in value.items()}
    if isinstance(value, (list, tuple)) and _holds_arrays(value[0]):
        items = [_as_arrays(f"{name}[{i}]", item) for i, item in enumerate(value)]
        return items if isinstance(value, list) else tuple(items)
    array = value if is_gpu_array(value) else numpy.asanyarray(value)
    if array.ndim == 0:
        raise TypeError(
            f"{name} must be an array, or a list, tuple or dict of arrays, not {value!r}"
        )
    return array


def _holds_arrays(value: Any) -> bool:
    return any(getattr(leaf, "ndim", 0) for leaf in leaves(value))
