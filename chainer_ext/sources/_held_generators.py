"""Finds a random generator that a dataset holds. We cannot seed it, so its draws would repeat."""

from __future__ import annotations

import random
import types
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

import numpy

from chainer_ext.core import seeding

_MOST_OBJECTS = 5000
_MOST_ITEMS = 32  # Of a container. A long one holds examples, not transforms.
_ENTRY_POINTS = ("__getitem__", "__getitems__", "get_example", "__call__")
_PLUMBING = ("multiprocessing", "tempfile", "threading", "logging", "concurrent")  # Draw names.
_GENERATORS = (numpy.random.RandomState, numpy.random.Generator, random.Random)


def warn_of_held_generator(**roots: object) -> None:
    seen: dict[int, object] = {id(x): x for x in (seeding.NUMPY_GLOBAL, seeding.PYTHON_GLOBAL)}
    todo = deque(roots.items())
    while todo and len(seen) < _MOST_OBJECTS:
        path, value = todo.popleft()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if _is_generator(type(value)):
            return warnings.warn(
                f"{path} is a random generator that the iterator cannot seed, so its draws repeat "
                "in each worker and after a resume: draw from chainer_ext.current_rng() instead",
                RuntimeWarning,
                stacklevel=5,
            )
        todo += _held(path, value)


def _is_generator(kind: type) -> bool:
    is_torchs = (kind.__module__, kind.__name__) == ("torch._C", "Generator")
    return is_torchs or (issubclass(kind, _GENERATORS) and kind is not random.SystemRandom)


def _held(path: str, value: object) -> Iterator[tuple[str, object]]:
    """What `value` refers to, found without running any of its code."""
    kind = type(value)
    if kind in (list, tuple):
        items = islice(value, _MOST_ITEMS)  # type: ignore[call-overload]
        yield from ((f"{path}[{number}]", item) for number, item in enumerate(items))
    elif issubclass(kind, dict):
        items = islice(dict.items(value), _MOST_ITEMS)  # type: ignore[arg-type]
        yield from ((f"{path}[{key!r}]", item) for key, item in items)
    elif kind is types.FunctionType:
        yield from _held_by_function(value)  # type: ignore[arg-type]
    elif str(kind.__module__).partition(".")[0] in _PLUMBING:
        return
    elif not issubclass(kind, (type, types.ModuleType, numpy.ndarray)):
        yield from ((f"{path}.{name}", item) for name, item in _attributes(value))


def _attributes(value: object) -> Iterator[tuple[str, object]]:
    with suppress(AttributeError):
        yield from object.__getattribute__(value, "__dict__").items()
    for kind in type(value).__mro__:
        for name, member in vars(kind).items():
            # Slots, the arguments of a partial, and the object of a bound method.
            if type(member) is types.MemberDescriptorType or name == "__self__":
                with suppress(AttributeError):
                    yield name, member.__get__(value)
            elif name in _ENTRY_POINTS or not (name.startswith("__") or hasattr(member, "__get__")):
                yield name, member


def _held_by_function(function: types.FunctionType) -> Iterator[tuple[str, object]]:
    code, where = function.__code__, f"{function.__qualname__}'s "
    for name, cell in zip(code.co_freevars, function.__closure__ or ()):
        with suppress(ValueError):
            yield where + name, cell.cell_contents
    yield where + "defaults", [*(function.__defaults__ or ()), function.__kwdefaults__]
    for name in filter(function.__globals__.__contains__, code.co_names):
        yield where + name, function.__globals__[name]
