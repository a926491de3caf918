"""How changes are written: as records that JSON can hold, with the arrays beside them.

Each node is stored once and is referred to by name, so two references to one object are still that
after a resume. In a record, a number, a text or None stands for itself. Any other value is a list
that begins with a tag, such as ``["tuple", ...]``.
"""

from __future__ import annotations

import collections
import enum
import pathlib
import sys
import types
from typing import Any, NamedTuple

import chainer
import numpy

from chainer_ext.data.batches import is_gpu_array
from chainer_ext.training.checkpoint._serializers import Saver
from chainer_ext.training.checkpoint.attributes import _plain
from chainer_ext.training.checkpoint.attributes._baseline import (
    WEIGHTS,
    Baseline,
    Change,
    Frozen,
    contents_now,
    step_to,
)
from chainer_ext.training.checkpoint.attributes._plain import Kind
from chainer_ext.training.checkpoint.attributes._records import (
    Arrays,
    Record,
    Shared,
    class_named,
    name_of,
)

_JSONS = frozenset({type(None), bool, int, float, str})
_ITEM_BYTES = 32  # About what an item of a container takes.


class Problem(NamedTuple):
    """Why a holder cannot be saved."""

    text: str
    #: Whether the run has put in something to call, an optimizer or an iterator.
    is_swap: bool = False


class Writer:
    """Writes the changes of one holder.

    Args:
        key: That of the holder. The links that it holds are saved below it, by their paths.
        most_bytes: Beyond these it gives up.
    """

    def __init__(
        self,
        baseline: Baseline,
        shared: Shared,
        frozen: Frozen,
        key: str,
        arrays: Arrays,
        most_bytes: float,
    ) -> None:
        self._baseline, self._shared, self._frozen = baseline, shared, frozen
        self._key, self._arrays = key, arrays
        self._bytes_left = most_bytes
        self._names = {id(x): path for path, x in reversed(baseline.by_path.items())}
        #: The nodes that the run has made. They are held, so that no id is used twice.
        self._new: list[object] = []
        self._link_keys: set[str] = set()
        self.records: dict[str, Record] = {}
        self.problems: list[Problem] = []
        #: Whether it has met a Variable with axes, of which the first is likely the batch.
        self.has_batches = False

    def refuse(self, path: str, text: str, is_swap: bool = False) -> None:
        self.problems.append(Problem(f"{path or 'it'} {text}", is_swap))

    def write(self, change: Change) -> None:
        path, (value, kind, first), contents, keys = change
        if kind is Kind.TUPLE:
            self.refuse(path, "is a long tuple whose items have changed")
        elif kind is Kind.WEIGHTS:
            self.records[path] = self._weights(value, path.removesuffix(WEIGHTS))
        elif keys is None:
            length = len(first) if isinstance(first, list) else None
            self._add(path, path, value, kind, contents, detail=length)
        else:
            removed = [self._encode(key, path) for key in first if key not in contents]
            self._add(path, path, value, kind, contents, contents.keys() - set(keys), removed)

    def _add(
        self,
        name: str,
        path: str,
        node: Any,
        kind: Kind,
        contents: Any,
        left_to_script: Any = (),
        detail: object = None,
    ) -> None:
        self._bytes_left -= contents.nbytes if kind is Kind.ARRAY else _ITEM_BYTES * len(contents)
        if self._bytes_left < 0:
            return self.refuse(path, "has too many changes to be saved")
        if kind is Kind.ARRAY:
            stored = self._arrays.add(contents)
        elif isinstance(contents, dict):
            stored = []
            for number, (key, value) in enumerate(contents.items()):
                item = [self._encode(key, path)]
                if key not in left_to_script:
                    item.append(self._encode_part(value, path, key, number))
                stored.append(item)
        else:
            stored = self._encode_all(contents, path)
        if type(node) is chainer.Variable and node.array is not None and node.ndim:
            self.has_batches = True
        arguments = self._arguments(node, kind, path, is_needed=name != path)
        self.records[name] = Record(kind.value, name_of(type(node)), arguments, stored, detail)

    def _arguments(self, node: Any, kind: Kind, path: str, is_needed: bool) -> list[Any]:
        """What its class must be given to make it anew."""
        if kind is Kind.ARRAY:
            return [_gpu_of(node)]
        if kind is Kind.VARIABLE:
            return [node.requires_grad]
        if isinstance(node, collections.deque):
            return [node.maxlen]
        if isinstance(node, collections.defaultdict) and node.default_factory is not None:
            factory: Any = node.default_factory
            if isinstance(factory, type) and class_named(name_of(factory)) is factory:
                return [name_of(factory)]
            if is_needed:
                self.refuse(path, "is a new defaultdict whose default comes from a function")
        return []

    def _encode_all(self, items: Any, path: str) -> list[Any]:
        if _JSONS.issuperset(map(type, items)):
            return list(items)
        return [self._encode_part(item, path, number, number) for number, item in enumerate(items)]

    def _encode_part(self, value: Any, path: str, key: object, number: int) -> Any:
        if type(value) in _JSONS:
            return value
        return self._encode(value, f"{path}/{step_to(key, number)}".lstrip("/"))

    def _encode(self, value: Any, path: str) -> Any:
        cls = type(value)
        if cls in _JSONS:
            return value
        if (encoded := _encode_constant(value)) is not None:
            self._bytes_left -= sys.getsizeof(value) if cls is bytes else 0
            return encoded
        is_named_tuple = isinstance(value, tuple) and hasattr(cls, "_make") and _has_name(cls)
        if cls in (tuple, frozenset) or is_named_tuple:
            return ["tuple", name_of(cls), *self._encode_all(value, path)]
        if id(value) in self._names:
            return ["node", self._names[id(value)]]
        if id(value) in self._shared.names:
            return ["shared", self._shared.names[id(value)]]
        return self._encode_new(value, path)

    def _encode_new(self, value: Any, path: str) -> Any:
        """An object that the run has made."""
        cls = type(value)
        kind = _plain.kind_of(value, self._baseline.package)
        if isinstance(value, chainer.Link):
            return self._encode_new_link(value, path)
        if kind in (None, Kind.TUPLE) or cls is chainer.Parameter or not _has_name(cls):
            is_swap = callable(value) or isinstance(
                value, (chainer.Optimizer, chainer.dataset.Iterator)
            )
            return self.refuse(path, f"holds a {cls.__name__}", is_swap)
        if cls is numpy.ndarray and self._shared.names.get(id(value.base), "").endswith("/array"):
            return self.refuse(path, "holds a view of a parameter, which a copy would not follow")
        assert kind is not None
        name = self._new_name(value)
        self._add(name, path, value, kind, contents_now(value, kind, self._frozen))
        return ["node", name]

    def _encode_new_link(self, link: Any, path: str) -> Any:
        """As from ``self.best = model.copy("copy")``. A resume copies that model too."""
        candidates = [*self._shared.by_name.values(), *self._baseline.by_path.values()]
        alike = (x for x in candidates if type(x) is type(link) and _shapes(x) == _shapes(link))
        original = next(alike, None)
        if original is None:
            text = f"holds a {type(link).__name__} that is no copy of another link"
            return self.refuse(path, text, is_swap=True)
        name = self._new_name(link)
        arguments = [self._encode(original, path), str(link.device)]
        self.records[name] = self._weights(link, path)._replace(arguments=arguments)
        return ["node", name]

    def _weights(self, link: Any, path: str) -> Record:
        """They are saved as a model's are, so that `load_weights` finds them."""
        arrays = _plain.contents_of(link, Kind.WEIGHTS)
        self._bytes_left -= sum(getattr(array, "nbytes", 0) for array in arrays.values())
        if self._bytes_left < 0:
            self.refuse(path, "has too many changes to be saved")
        key = f"{self._key}/{path}"
        while key in self._link_keys:  # It lies in a container that the run has since replaced.
            key += "'"
        self._link_keys.add(key)
        link.serialize(Saver(self._arrays.entries, f"{key}/"))
        names = self._shared.names
        of_models = {
            name: names[id(array)]
            for name, array in arrays.items()
            if hasattr(array, "nbytes") and id(array) in names
        }
        return Record(Kind.WEIGHTS.value, name_of(type(link)), [], key, of_models)

    def _new_name(self, value: object) -> str:
        self._new.append(value)
        name = self._names[id(value)] = f"#{len(self._new)}"
        return name


def _encode_constant(value: Any) -> list[Any] | None:
    """None unless this is a value that has no parts and cannot change."""
    cls = type(value)
    if cls is bytes:
        return ["bytes", value.hex()]
    if cls is complex:
        return ["complex", value.real, value.imag]
    if isinstance(value, numpy.generic) and not value.dtype.names:
        return ["scalar", value.dtype.str, numpy.asarray(value).tobytes().hex()]
    if isinstance(value, pathlib.Path):
        return ["path", str(value)]
    if isinstance(value, enum.Enum) and _has_name(cls) and value.name in cls.__members__:
        return ["enum", name_of(cls), value.name]
    if cls is types.ModuleType and value.__name__ in ("numpy", "cupy"):  # As in `self.xp`.
        return ["module", value.__name__]
    return None


def _has_name(cls: type) -> bool:
    """Not so for a class that is defined within a function."""
    return class_named(name_of(cls)) is cls


def _gpu_of(array: Any) -> int | None:
    return int(array.device.id) if is_gpu_array(array) else None


def _shapes(link: Any) -> list[tuple[str, tuple[int, ...]]]:
    return sorted((path, parameter.shape) for path, parameter in link.namedparams(False))
