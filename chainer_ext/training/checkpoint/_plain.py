"""Stores nests of numbers, text and arrays without a pickle: as JSON, with the arrays beside it."""

from __future__ import annotations

import json
from typing import Any

import chainer
import numpy

from chainer_ext.data.batches import is_gpu_array
from chainer_ext.protocols import Serializer
from chainer_ext.serializing import optional

_JSONS = frozenset({type(None), bool, int, float, str})


def save(name: str, value: object, serializer: Serializer) -> None:
    """`name` is what an error calls the value."""
    arrays: list[Any] = []
    text = json.dumps(_encode(name, value, arrays))
    serializer("values", numpy.frombuffer(text.encode(), "u1"))
    for number, array in enumerate(arrays):
        serializer(f"array{number}", array)


def load(serializer: Serializer) -> Any:
    """None if nothing was saved."""
    text: Any = optional(serializer, "values", None, None)
    return None if text is None else _decode(json.loads(text.tobytes()), serializer)


def _encode(name: str, value: Any, arrays: list[Any]) -> Any:
    """A list stands for itself. Anything else that JSON lacks becomes ``{kind: contents}``."""
    if type(value) in _JSONS:
        return value
    if isinstance(value, (list, tuple)):
        items = list(value)
        if not _JSONS.issuperset(map(type, items)):
            items = [_encode(f"{name}[{i}]", item, arrays) for i, item in enumerate(items)]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, dict):
        pairs = [
            [_encode(f"a key of {name}", key, arrays), _encode(f"{name}[{key!r}]", item, arrays)]
            for key, item in value.items()
        ]
        return {"dict": pairs}
    if type(value) is chainer.Variable:
        return {"variable": _encode(name, value.array, arrays)}
    if is_gpu_array(value):
        return {"gpu": [value.device.id, _encode(name, value.get(), arrays)]}
    if isinstance(value, (numpy.ndarray, numpy.generic)) and not value.dtype.hasobject:
        if value.ndim == 0 and not value.dtype.names:  # A list may hold thousands of these.
            kind = "scalar" if isinstance(value, numpy.generic) else "array0"
            return {kind: [value.dtype.str, numpy.asarray(value).tobytes().hex()]}
        arrays.append(value)
        return {"array": len(arrays) - 1}
    raise TypeError(
        f"{name} is a {type(value).__name__}, but a checkpoint holds only numbers, strings, None "
        "and arrays, in dicts and lists. An object with a serialize method needs a name of its own"
    )


def _decode(encoded: Any, serializer: Serializer) -> Any:
    if isinstance(encoded, list):
        return [_decode(item, serializer) for item in encoded]
    if not isinstance(encoded, dict):
        return encoded
    ((kind, contents),) = encoded.items()
    if kind == "array":
        return serializer(f"array{contents}", None)
    if kind in ("scalar", "array0"):
        array = numpy.ndarray((), contents[0], bytearray.fromhex(contents[1]))
        return array[()] if kind == "scalar" else array
    decoded = _decode(contents, serializer)
    if kind == "gpu":
        number, array = decoded
        has_gpu = chainer.backends.cuda.available
        return chainer.backends.cuda.to_gpu(array, number) if has_gpu else array
    return {"tuple": tuple, "dict": dict, "variable": chainer.Variable}[kind](decoded)


def fill(target: Any, saved: Any, filled: set[int] | None = None) -> Any:
    """Puts `saved` into `target` where it fits, since the script may hold on to any part of it."""
    filled = set() if filled is None else filled
    if id(target) in filled:  # It stands in several places, as in `[numpy.zeros(3)] * 2`.
        return saved
    if isinstance(target, dict) and isinstance(saved, dict):
        items = {key: fill(target.get(key), value, filled) for key, value in saved.items()}
        target.clear()
        for key, value in items.items():  # Not by `update`, which adds in a Counter.
            target[key] = value
    elif isinstance(target, list) and isinstance(saved, list):
        start = [fill(old, new, filled) for old, new in zip(target, saved)]
        target[:] = start + saved[len(start) :]
    elif _fits(target, saved):
        target[...] = saved
    else:
        return saved
    filled.add(id(target))
    return target


def _fits(target: Any, saved: Any) -> bool:
    """A number is replaced and not filled, since several names may share the first one."""
    is_array = isinstance(target, chainer.get_array_types()) and type(saved) is type(target)
    if not (is_array and target.ndim and getattr(target.flags, "writeable", True)):
        return False
    return (target.shape, target.dtype) == (saved.shape, saved.dtype)
