"""Gives a ``serialize`` method to whatever the user has named in ``extra``."""

from __future__ import annotations

from typing import Any, NamedTuple

import chainer

from chainer_ext.protocols import Serializer
from chainer_ext.serializing import is_loading
from chainer_ext.training.checkpoint import _plain
from chainer_ext.training.checkpoint._serializers import Copier
from chainer_ext.user_code import randomness


def as_serializable(name: str, value: Any) -> object:
    is_global = value is randomness.NUMPY_GLOBAL or value is randomness.PYTHON_GLOBAL
    if is_global or (randomness.is_generator(value) and not randomness.is_cupys(value)):
        return randomness.SavedGenerator(value)
    has_method = hasattr(type(value), "serialize") or "serialize" in getattr(value, "__dict__", ())
    if has_method and not isinstance(value, type):
        return value
    if isinstance(value, (dict, list)):
        return _SavedNest(f"extra[{name!r}]", value)
    is_array = isinstance(value, chainer.get_array_types())
    if is_array and not value.dtype.hasobject and getattr(value.flags, "writeable", True):
        return _SavedArray(value)
    raise TypeError(
        f"extra[{name!r}] is a {type(value).__name__}, which cannot be loaded in place. It must be "
        "a dict or a list, an array that can be written, a random generator, or have a serialize "
        "method. Keep a single number in a dict"
    )


class _SavedArray(NamedTuple):
    array: Any

    def serialize(self, serializer: Serializer) -> None:
        serializer("array", self.array)


class _SavedNest:
    def __init__(self, name: str, nest: dict[Any, Any] | list[Any]) -> None:
        self._name, self._nest = name, nest
        #: The keys that the script has set. They tell a new key from one that the run has deleted.
        self._first_keys = list(nest) if isinstance(nest, dict) else []
        _plain.save(name, nest, Copier())  # An error comes now, and not at the first save.

    def serialize(self, serializer: Serializer) -> None:
        nest = self._nest
        if not is_loading(serializer):
            _plain.save(self._name, nest, serializer)
            _plain.save(self._name, self._first_keys, serializer["first_keys"])
            return
        saved = _plain.load(serializer)
        if isinstance(saved, dict) != isinstance(nest, dict) or saved is None:
            raise TypeError(f"a {type(saved).__name__} was saved")
        if isinstance(nest, dict):
            known = {*saved, *_plain.load(serializer["first_keys"])}
            saved.update({k: nest[k] for k in self._first_keys if k not in known and k in nest})
        _plain.fill(nest, saved)
