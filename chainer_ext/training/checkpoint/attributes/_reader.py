"""How changes are read: the inverse of `_writer`. Nothing that the script has made is changed."""

from __future__ import annotations

import collections
import importlib
import pathlib
from collections.abc import Mapping
from typing import Any

import chainer
import numpy

from chainer_ext.training.checkpoint import _models
from chainer_ext.training.checkpoint._serializers import below
from chainer_ext.training.checkpoint.attributes import _plain
from chainer_ext.training.checkpoint.attributes._plain import Kind
from chainer_ext.training.checkpoint.attributes._records import (
    Record,
    Shared,
    StoredArrays,
    class_named,
)
from chainer_ext.user_code import randomness


class Reader:
    """Raises ``ValueError`` for a record that does not fit the script.

    Args:
        existing: The script's objects, by their paths. Every other node is made anew.
    """

    def __init__(
        self,
        records: Mapping[str, Record],
        existing: Mapping[str, Any],
        shared: Shared,
        arrays: StoredArrays,
        package: str,
    ) -> None:
        self._records, self._shared, self._arrays = records, shared, arrays
        self._objects = dict(existing)
        self._package = package

    def contents(self, record: Record, script: Mapping[Any, Any]) -> Any:
        """As `_plain.contents_of` gives them. `script` is what a dict or object holds by itself."""
        if record.kind == Kind.ARRAY:
            return self._arrays.read(record.contents)
        if record.kind not in (Kind.DICT, Kind.OBJECT):
            return [self.decode(item) for item in record.contents]
        contents = {}
        for encoded_key, *value in record.contents:
            key = self.decode(encoded_key)
            if value:
                contents[key] = self.decode(value[0])
            elif key in script:
                contents[key] = script[key]
        removed = [self.decode(key) for key in record.detail or ()]
        new_in_script = {k: x for k, x in script.items() if k not in contents and k not in removed}
        return {**contents, **new_in_script}

    def misfit_of_weights(self, link: Any, record: Record) -> str | None:
        return _models.misfit(link, below(self._arrays.entries, record.contents))

    def load_weights(self, link: Any, record: Record) -> None:
        """Each parameter shares a model's array if it did in the saved run, and only then."""
        for path, weight in _plain.weights_of(link).items():
            if not isinstance(weight, chainer.Parameter):
                continue
            if path in record.detail:
                weight.array = self._shared.by_name.get(record.detail[path], weight.array)
            elif id(weight.array) in self._shared.names:
                weight.array = weight.array.copy()
        _models.load_link(link, below(self._arrays.entries, record.contents))

    def decode(self, encoded: Any) -> Any:
        if not isinstance(encoded, list):
            return encoded
        tag, first, *rest = encoded
        if tag == "node":
            return self._objects[first] if first in self._objects else self._make(first)
        if tag == "shared":
            if first not in self._shared.by_name:
                raise ValueError(f"the script has no {first}")
            return self._shared.by_name[first]
        if tag == "tuple":
            cls, items = _class(first), map(self.decode, rest)
            return frozenset(items) if cls is frozenset else tuple.__new__(cls, items)
        if tag == "scalar":
            return numpy.ndarray((), first, bytes.fromhex(rest[0]))[()]
        if tag == "enum":
            return _class(first).__members__[rest[0]]
        if tag == "complex":
            return complex(first, rest[0])
        if tag == "module":
            has_cupy = first == "cupy" and chainer.backends.cuda.available
            return importlib.import_module("cupy") if has_cupy else numpy
        return bytes.fromhex(first) if tag == "bytes" else pathlib.Path(first)

    def _make(self, name: str) -> Any:
        if name not in self._records:
            raise ValueError(f"the script has no {name}")
        record = self._records[name]
        kind = Kind(record.kind)
        if kind is Kind.ARRAY:
            node = self._objects[name] = _on_gpu(self.contents(record, {}), *record.arguments)
        elif kind is Kind.WEIGHTS:
            node = self._objects[name] = self._make_link(record)
        else:
            # It has its name before it is filled, since it may hold itself.
            node = self._objects[name] = self._make_empty(record)
            _plain.set_contents(node, kind, self.contents(record, {}))
        return node

    def _make_link(self, record: Record) -> Any:
        original, device = record.arguments
        link = self.decode(original).copy("copy")
        if chainer.backends.cuda.available or not device.startswith("@cupy"):
            link.to_device(device)
        if problem := self.misfit_of_weights(link, record):
            raise ValueError(problem)
        self.load_weights(link, record)
        return link

    def _make_empty(self, record: Record) -> Any:
        cls = _class(record.class_name)
        if record.kind == Kind.GENERATOR:
            return randomness.generator_like(cls, record.contents[0])
        if _plain.kind_of_class(cls, self._package) != record.kind:
            raise ValueError(f"{record.class_name} is no longer plain data")
        if record.kind == Kind.VARIABLE:
            return chainer.Variable(requires_grad=record.arguments[0])
        node = cls.__new__(cls)
        if isinstance(node, collections.deque):
            collections.deque.__init__(node, (), *record.arguments)
        elif isinstance(node, collections.defaultdict) and record.arguments:
            node.default_factory = _class(record.arguments[0])
        return node


def _class(name: str) -> Any:
    cls = class_named(name)
    if cls is None:
        raise ValueError(f"the script has no class {name}")
    return cls


def _on_gpu(array: Any, gpu: int | None) -> Any:
    cuda = chainer.backends.cuda
    if gpu is None or not cuda.available:
        return array
    return cuda.to_gpu(array, gpu if gpu < cuda.cupy.cuda.runtime.getDeviceCount() else None)
