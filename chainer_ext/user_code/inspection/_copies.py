"""Copies of arrays."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import chainer
import numpy

from chainer_ext.protocols import Array

_NUMPYS_NUMBERS = {numpy.dtype(code).type for code in "?bhilqBHILQefdgFDG"}
IMMUTABLE = frozenset(_NUMPYS_NUMBERS | {bool, int, float, complex, str, bytes, type(None)})
#: NumPy gives up the GIL to copy over 500 items, and a loading thread must then queue for it. Up to
#: so many bytes that takes far longer than the copy, so we fill a bytearray, with the GIL held.
#: The benchmark's remote row gains a tenth by that.
_SMALL = 1 << 16


def is_tensor(value: object) -> bool:
    """Whether this is a tensor of PyTorch, which is not imported for that."""
    return issubclass(type(value), getattr(sys.modules.get("torch"), "Tensor", ()))


def copy_array(value: Any) -> Any:
    """A copy of an array of NumPy, CuPy or PyTorch. Anything else as it is."""
    if isinstance(value, numpy.ndarray):
        return value.copy("K")
    if isinstance(value, numpy.void):  # A record is a view of its array.
        return value.copy()
    if isinstance(value, chainer.backends.cuda.ndarray):
        with value.device:
            return value.copy()
    return value.clone() if is_tensor(value) else value


def stack_copies(arrays: Sequence[Array]) -> Array:
    """Stacks plain arrays of numbers that have one shape and one dtype."""
    first = arrays[0]
    if first.nbytes <= _SMALL:
        with suppress(TypeError):  # One of them is not contiguous.
            memory = bytearray().join(arrays)  # type: ignore[arg-type]
            return numpy.ndarray((len(arrays), *first.shape), first.dtype, memory)
    return numpy.array(arrays, first.dtype)


def owner_of(array: Array) -> Array:
    """The array whose memory `array` is a view of, or itself."""
    owner = array
    base: Any = array.base
    while base is not None:
        if isinstance(base, numpy.ndarray):
            owner = base
        base = getattr(base, "base", None)  # `as_strided` puts an object of its own in between.
    return owner
