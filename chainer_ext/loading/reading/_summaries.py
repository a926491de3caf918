"""Sums an example up in a few numbers, which tell it from another. Rounding is no difference."""

from __future__ import annotations

import dataclasses
import os
import zlib
from collections.abc import Iterator, Mapping, Sequence
from types import SimpleNamespace

import chainer
import numpy

from chainer_ext.data.batches import is_gpu_array
from chainer_ext.protocols import Array, Example
from chainer_ext.user_code.inspection import nests

_FLOATS = 1 << 14  # Of a larger array, only so many evenly spaced values count.
_SIGNAL = 1024  # From so many values on, an array may be a picture or a sound.

#: A checksum of all that has no rounding. Then, for each array of floats, a weighted sum of its
#: values and how far rounding may move that.
Summary = list[float]


def summaries_differ(some: Sequence[Summary | None], others: Sequence[Summary | None]) -> bool:
    """Whether two summaries are of different data. A missing one counts as equal to any."""
    return any(_differ(one, other) for one, other in zip(some, others) if one and other)


def _differ(one: Summary, other: Summary) -> bool:
    if one[0] != other[0]:
        return True
    gaps = [abs(a - b) for a, b in zip(one[1::2], other[1::2])]
    return any(gap > max(a, b) for gap, a, b in zip(gaps, one[2::2], other[2::2]))


def summarize(examples: Sequence[Example], *, across_machines: bool = False) -> list[Summary]:
    """Checkpoints store these numbers, so the way to compute them must stay as it is.

    Args:
        across_machines: Forgives what may differ when a job is started again elsewhere: the folder
            of a path, the order of a dict, and a decoder's rounding in a picture or a sound.
    """
    return [_summary(example, across_machines) for example in examples]


def _summary(example: Example, across_machines: bool) -> Summary:
    checksum, sums = 0, []
    for value in _values(example, across_machines):
        if isinstance(value, numpy.ndarray):
            is_signal = across_machines and value.size >= _SIGNAL
            is_picture = is_signal and value.dtype == numpy.uint8 and value.ndim > 1
            if value.dtype.kind in "fc" or is_picture:
                sums += _weighted_sum(value, is_signal)
                value = f"floats{value.shape}"
            else:
                is_whole = value.dtype.kind in "biu"  # The dtype's width does not count.
                value = (value.astype("<i8") if is_whole else value).tobytes()
        text = value if isinstance(value, bytes) else value.encode(errors="replace")
        checksum = zlib.crc32(text, checksum)
    return [checksum, *sums]


def _weighted_sum(values: Array, is_signal: bool) -> list[float]:
    """The sum, and how far rounding may move it."""
    epsilon = float(numpy.finfo(values.dtype).eps) if values.dtype.kind in "fc" else 0.0
    some = values.flat[:: values.size // _FLOATS + 1]
    some = numpy.nan_to_num(some.real + some.imag, posinf=0, neginf=0).astype(float)
    slack = max(1e-4, 8 * epsilon) * float(some @ some) ** 0.5
    if is_signal:
        slack += 0.03 * float(numpy.linalg.norm(some - some.mean()))
    return [float(some @ numpy.random.RandomState(0).standard_normal(len(some))), slack]


def _values(example: Example, across_machines: bool) -> Iterator[str | bytes | Array]:
    """The arrays, numbers and texts in an example. Of other objects, only the class counts."""

    def is_leaf(value: object) -> bool:
        return nests.is_number_list(value) or (across_machines and isinstance(value, dict))

    for leaf in nests.leaves(example, is_leaf):
        leaf = leaf.array if isinstance(leaf, chainer.Variable) else leaf
        leaf = leaf.get() if is_gpu_array(leaf) else leaf
        is_array = hasattr(leaf, "__array__") or hasattr(leaf, "__array_interface__")
        if isinstance(leaf, (str, bytes, os.PathLike)):
            text = os.fspath(leaf)
            yield os.path.basename(text) if across_machines and os.path.isabs(text) else text
        elif is_array or isinstance(leaf, (int, float, list)):
            array = numpy.asarray(leaf)
            if not (array.dtype.hasobject or array.dtype.names):
                yield array
            elif array.ndim or array.dtype.names:
                yield from _values(tuple(array.tolist()), across_machines)
        elif dataclasses.is_dataclass(leaf):
            fields = [getattr(leaf, field.name) for field in dataclasses.fields(leaf)]
            yield from _values(fields, across_machines)
        elif across_machines and isinstance(leaf, (Mapping, SimpleNamespace)):
            items = leaf if isinstance(leaf, Mapping) else vars(leaf)
            yield from _values(tuple(items[key] for key in sorted(items, key=str)), True)
        else:
            yield type(leaf).__name__
