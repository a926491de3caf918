"""Chainer's serializers, as a checkpoint needs them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import chainer
import numpy
from chainer.serializers import npz

from chainer_ext.protocols import Array

Entries = Mapping[str, Array]
_ARRAYS = chainer.get_array_types()


class Renamed(Entries):
    """Some of the `entries` under other names. `keys` has the old key for each new one."""

    def __init__(self, entries: Entries, keys: dict[str, str]) -> None:
        self._entries, self._keys = entries, keys

    def __getitem__(self, key: str) -> Array:
        return self._entries[self._keys[key]]

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


def below(entries: Entries, path: str) -> Entries:
    """The entries under a path, by their keys within it. No array is read for that."""
    prefix = f"{path}/"
    return Renamed(entries, {key[len(prefix) :]: key for key in entries if key.startswith(prefix)})


class Saver(npz.DictionarySerializer):  # type: ignore[misc]
    """Stores Python's integers in 64 bits, also where NumPy's default has 32.

    `Restorer` takes any other width for a NumPy scalar.
    """

    def __getitem__(self, key: str) -> Saver:
        return Saver(self.target, f"{self.path}{key.strip('/')}/")

    def __call__(self, key: str, value: Any) -> Any:
        is_narrow = type(value) is int and numpy.asarray(value).itemsize < 8
        super().__call__(key, numpy.int64(value) if is_narrow else value)
        return value


class Copier(npz.DictionarySerializer):  # type: ignore[misc]
    """Keeps a copy of each value on its own device, so that it does not wait for a GPU."""

    def __init__(self, target: dict[str, object] | None = None, path: str = "") -> None:
        super().__init__(target, path)
        self._children: dict[str, Copier] = {}

    def __getitem__(self, key: str) -> Copier:
        if key not in self._children:
            self._children[key] = Copier(self.target, f"{self.path}{key.strip('/')}/")
        return self._children[key]

    def __call__(self, key: str, value: Any) -> Any:
        kept = value
        if type(value) is numpy.ndarray:
            kept = value.copy()
        elif isinstance(value, _ARRAYS):
            with chainer.using_device(chainer.backend.get_device_from_array(value)):
                kept = value.copy()
        self.target[self.path + key.lstrip("/")] = kept
        return value


def on_host(values: dict[str, object]) -> dict[str, Array]:
    serializer = Saver()
    for key, value in values.items():
        serializer(key, value)
    return {key: numpy.asarray(value) for key, value in serializer.target.items()}


class Restorer(npz.NpzDeserializer):  # type: ignore[misc]
    """Loads `saved`. A key that is new in the script keeps its value from `fresh`.

    Attributes:
        new_keys: Those that were read from `fresh`.
    """

    def __init__(self, saved: Entries, fresh: Entries, path: str = "") -> None:
        super().__init__(saved, path)
        self._fresh = fresh
        self.new_keys: list[str] = []

    def __getitem__(self, key: str) -> Restorer:
        child = Restorer(self.npz, self._fresh, f"{self.path}{key.strip('/')}/")
        child.new_keys = self.new_keys
        return child

    def __call__(self, key: str, value: Any) -> Any:
        name = self.path + key.lstrip("/")
        # An iterator tells the kind of its snapshot by the keys that are missing.
        is_iterators = all(self.path + x in self.npz for x in ("current_position", "epoch"))
        if name not in self.npz and name in self._fresh and not is_iterators:
            self.new_keys.append(name)
            return Restorer(self._fresh, {}, self.path)(key, value)
        stored = self.npz[name]
        is_number = isinstance(value, (int, float, numpy.number)) and not isinstance(value, bool)
        if is_number and not stored.shape and stored.dtype.kind in "iuf":
            if stored.dtype != numpy.asarray(value).dtype:  # A sum that began as 0, say.
                return stored.item() if stored.itemsize == 8 else stored[()]
        elif getattr(value, "shape", stored.shape) != stored.shape and not stored.dtype.hasobject:
            raise ValueError(f"{name} has shape {stored.shape} there, and {value.shape} here")
        # Not by our base, which would read the array from its file a second time.
        result = npz.NpzDeserializer({key.lstrip("/"): stored})(key, value)
        return result.copy() if result is stored else result
