"""Helpers for saving and loading."""

from __future__ import annotations

import json

import chainer
import numpy

from chainer_ext.protocols import Array, Serializer, T


def is_loading(serializer: Serializer) -> bool:
    return isinstance(serializer, chainer.Deserializer)


def as_bytes(value: object) -> Array:
    """The value as JSON, in an array that every serializer can store. Arrays become lists."""
    text = json.dumps(value, default=lambda array: array.tolist())
    return numpy.frombuffer(text.encode(), "u1")


def optional(serializer: Serializer, key: str, value: T, missing: T) -> T:
    """Saves or loads `value`; gives `missing` if the snapshot has no such key."""
    try:
        return serializer(key, value)
    except KeyError:
        return missing


def whole_number(serializer: Serializer, key: str, value: int, minimum: int = 0) -> int:
    """Saves or loads an integer, and refuses any other value by its key."""
    if not is_loading(serializer):
        serializer(key, value)
    elif (found := serializer(key, None)) is not None:
        array = numpy.asarray(found)
        if array.size != 1 or array.dtype.kind not in "iu" or array.item() < minimum:
            raise ValueError(f"the snapshot is damaged: {key} is {array!r}")
        return int(array.item())
    return int(value)
