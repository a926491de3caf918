"""Helpers for saving and loading."""

from __future__ import annotations

import json
from typing import Any

import chainer
import numpy

from chainer_ext.core._types import Serializer, T


def is_loading(serializer: Serializer) -> bool:
    return isinstance(serializer, chainer.Deserializer)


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


class SavedGenerator:
    """Gives one of NumPy's generators a ``serialize`` method."""

    def __init__(self, generator: Any) -> None:
        self._generator = generator

    def serialize(self, serializer: Serializer) -> None:
        bits = getattr(self._generator, "bit_generator", None)
        state = self._generator.get_state(legacy=False) if bits is None else bits.state
        # Padded, since arrays are loaded into one of the same size.
        text = json.dumps(state, default=numpy.ndarray.tolist).ljust(8192).encode()
        state = json.loads(serializer("generator", numpy.frombuffer(text, "u1").copy()).tobytes())
        if bits is None:
            self._generator.set_state(state)
        else:
            bits.state = state
