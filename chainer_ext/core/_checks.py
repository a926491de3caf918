"""Argument checks whose errors name the argument and its value."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Sequence
from typing import Any, SupportsIndex

from chainer_ext.core._types import T


def whole(name: str, value: Any, minimum: int = 1) -> int:
    """Returns `value`, a Python or NumPy integer of at least `minimum`, as an int."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value!r}")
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
