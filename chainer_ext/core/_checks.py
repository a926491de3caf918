"""Argument checks whose errors name the argument and its value."""

from __future__ import annotations

import math
import numbers
import operator
import reprlib
import sys
import warnings
from collections.abc import Sequence
from typing import Any, SupportsIndex

import numpy

from chainer_ext.core._types import Array, Indices, T

# Limits far above real use. Beyond them a slip of the hand would fill the memory.
MAX_WORKERS = 4096
MAX_PREFETCH = 2**16
MAX_BATCH = 2**28
MAX_EPOCHS_IN_STEP = 2**20
MAX_RANKS = 2**16
MAX_EPOCH = 2**32


def brief(value: object, longest: int = 200) -> str:
    """Shows a user's value in a message, without printing their data."""
    if getattr(value, "shape", ()):
        return f"a {type(value).__name__} of shape {value.shape}"  # type: ignore[attr-defined]
    shortener = reprlib.Repr()
    shortener.maxother = shortener.maxstring = longest // 2
    shortener.maxlevel = 2
    return shortener.repr(value)[:longest]


def whole(name: str, value: Any, minimum: int = 1, maximum: float = math.inf) -> int:
    """Returns `value`, a Python or NumPy integer within the bounds, as an int."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value!r}")
    if value > maximum:
        raise ValueError(f"{name} must be at most {maximum:,}, not {value!r}")
    return operator.index(value)


def above(name: str, value: Any, bound: float = 0) -> float:
    """Returns `value`, a finite number greater than `bound`, as a float."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    number = float(str(value) if hasattr(value, "dtype") else value)  # float32(1.1) means 1.1.
    if not bound < number < math.inf:
        raise ValueError(f"{name} must be finite and greater than {bound}, not {value!r}")
    return number


def timeout(name: str, value: float | None) -> float | None:
    return value if value is None or value in (0, math.inf) else above(name, value)


def one_of(name: str, value: object, choices: Sequence[str]) -> str:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return str(value)


def callable_or_none(name: str, value: T) -> T:
    if value is not None and not callable(value):
        raise TypeError(f"{name} must be callable or None, not {value!r}")
    return value


def position(index: SupportsIndex, length: int) -> int:
    """Returns `index`, which may count from the end, as a position in ``range(length)``."""
    number = operator.index(index)
    if not -length <= number < length:
        raise IndexError(f"index {number} is out of range for a dataset of {length} items")
    return number % length


def weights(name: str, values: object) -> Array:
    """Returns finite numbers from 0 up, not all 0, as a new array of float64."""
    array = numpy.asarray(values)
    if array.ndim != 1 or array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must be a sequence of numbers, not {brief(values)}")
    array = array.astype(numpy.float64)
    for index in numpy.flatnonzero(~(numpy.isfinite(array) & (array >= 0)))[:1]:
        raise ValueError(
            f"{name} must be finite and at least 0, but entry {index} is {array[index]}"
        )
    if not array.any():
        raise ValueError(f"{name} must have an entry above 0")
    return array


def list_indices(indices: Indices) -> str:
    more = f" and {len(indices) - 256} more" if len(indices) > 256 else ""
    return f"indices {indices[:256].tolist()}{more}"


def add_note(error: BaseException, note: str) -> None:
    """As the method of that name, which Python has from 3.11 on."""
    vars(error)["__notes__"] = [*getattr(error, "__notes__", ()), note]


def warn(message: str) -> None:
    """Gives a ``RuntimeWarning`` that points at the line which has called this package."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("chainer_ext."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, RuntimeWarning, stacklevel=level)
