"""Argument checks whose errors name the argument and its value."""

from __future__ import annotations

import difflib
import functools
import inspect
import math
import numbers
import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, SupportsIndex, TypeVar, cast

import numpy

from chainer_ext.messages import brief
from chainer_ext.protocols import Array, T

# Limits far above real use. Beyond them a slip of the hand would fill the memory.
MAX_WORKERS = 4096
MAX_PREFETCH = 2**16
MAX_BATCH = 2**28
MAX_EPOCHS_IN_STEP = 2**20
MAX_RANKS = 2**16
MAX_EPOCH = 2**32
MAX_GENERATORS = 1024

_PYTORCHS_KEYWORDS = {
    "num_workers": (
        "n_processes, in MultiprocessIterator and make_iterators. For num_workers=0, use "
        "SerialIterator: MultiprocessIterator takes n_processes=0 for all CPUs"
    ),
    "drop_last": 'last_batch="drop"',
    "collate_fn": "converter",
    "sampler": "order_sampler",
    "generator": "seed",
    "worker_init_fn": "worker_init",
    "prefetch_factor": "n_prefetch",
    "multiprocessing_context": "start_method",
    "timeout": "dataset_timeout",
}

F = TypeVar("F", bound=Callable[..., Any])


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
    is_valid = numpy.isfinite(array) & (array >= 0)
    if not is_valid.all():
        index = is_valid.argmin()
        raise ValueError(
            f"{name} must be finite and at least 0, but entry {index} is {array[index]}"
        )
    if not array.any():
        raise ValueError(f"{name} must have an entry above 0")
    return array


def known_keywords(function: F) -> F:
    """Refuses an unknown keyword by the name that the user has called, and says what was meant."""
    parameters = inspect.signature(function).parameters
    known = [name for name in parameters if name != "self"]

    @functools.wraps(function)
    def checked(*arguments: Any, **keywords: Any) -> Any:
        caller = type(arguments[0]) if "self" in parameters else function
        refuse_unknown(caller.__name__, keywords, known)
        return function(*arguments, **keywords)

    return cast(F, checked)


def refuse_unknown(caller: str, keywords: Iterable[str], known: Collection[str]) -> None:
    for name in keywords:
        if name in known:
            continue
        advice = ""
        if name in _PYTORCHS_KEYWORDS:
            advice = f": that is PyTorch's name, and ours is {_PYTORCHS_KEYWORDS[name]}"
        elif similar := difflib.get_close_matches(name, known, 1):
            advice = f": did you mean {similar[0]!r}?"
        raise TypeError(f"{caller}() got an unexpected keyword argument {name!r}{advice}")
