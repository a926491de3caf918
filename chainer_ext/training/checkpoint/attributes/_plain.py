"""What plain data is: values that can be stored without a pickle, and be built again."""

from __future__ import annotations

import argparse
import collections
import enum
import functools
import json
import pathlib
import types
from typing import Any

import chainer
import numpy

from chainer_ext.data.batches import is_gpu_array
from chainer_ext.data.epochs import OWN_ATTRIBUTES, EpochDataset
from chainer_ext.user_code import inspection, randomness


class Kind(str, enum.Enum):
    """The kinds of node."""

    OBJECT = "object"
    DICT = "dict"
    #: A list, a set or a deque.
    ITEMS = "items"
    #: It cannot change, but what it holds can.
    TUPLE = "tuple"
    ARRAY = "array"
    VARIABLE = "variable"
    GENERATOR = "generator"
    #: The parameters and persistent values of a link. Its other attributes are an OBJECT.
    WEIGHTS = "weights"


#: Classes of Python and Chainer that keep all their state in attributes.
_RECORDS = (types.SimpleNamespace, argparse.Namespace, chainer.Summary, chainer.DictSummary)
#: Those of a link that Chainer manages.
_LINKS_OWN = frozenset({"_device", "_local_link_hooks", "_params", "_persistent"})


def kind_of(value: Any, package: str) -> Kind | None:
    """None if it is no node. The classes of `package` count as the user's own."""
    if type(value) is numpy.ndarray or is_gpu_array(value):
        return None if value.dtype.hasobject else Kind.ARRAY
    cls: Any = type(value)
    return kind_of_class(cls, package) or _kind_of_generator(value)


def _kind_of_generator(value: object) -> Kind | None:
    is_readable = randomness.is_generator(value) and not randomness.is_cupys(value)
    return Kind.GENERATOR if is_readable else None


@functools.lru_cache(maxsize=1024)
def kind_of_class(cls: type, package: str) -> Kind | None:
    if issubclass(cls, (list, set, collections.deque)):
        return Kind.ITEMS
    if issubclass(cls, dict):
        return Kind.DICT
    if issubclass(cls, tuple):
        return Kind.TUPLE
    if issubclass(cls, chainer.Variable):
        return Kind.VARIABLE
    if issubclass(cls, (chainer.dataset.Iterator, chainer.Optimizer, enum.Enum, type)):
        return None
    if issubclass(cls, EpochDataset):
        # A resume runs an epoch's hook again, which restores what that has changed.
        is_replayed = cls.on_epoch_end is not EpochDataset.on_epoch_end
        is_saved = cls.serialize.__module__.partition(".")[0] != "chainer_ext"
        return None if is_replayed or is_saved or inspection.is_plumbing(cls) else Kind.OBJECT
    is_chainers_dataset = cls.__module__.startswith("chainer.datasets")
    if issubclass(cls, chainer.Link) or cls in _RECORDS or is_chainers_dataset:
        return Kind.OBJECT
    if inspection.is_plumbing(cls) or cls.__new__ is not object.__new__:  # It may have state in C.
        return None
    is_dataset = issubclass(cls, chainer.dataset.DatasetMixin)
    is_own = inspection.package_of(cls) == package or not inspection.is_in_library(cls)
    return Kind.OBJECT if is_own or is_dataset else None


def is_plain(value: object, package: str) -> bool:
    """Says nothing of what it holds."""
    if type(value) in inspection.IMMUTABLE or kind_of(value, package):
        return True
    return isinstance(value, (numpy.generic, frozenset, enum.Enum, pathlib.Path))


def contents_of(node: Any, kind: Kind) -> Any:
    """What a node holds directly, as a new dict or list. Of an array, the array itself."""
    if kind is Kind.OBJECT:
        left_out = _not_ours(node)
        attributes = inspection.attributes_of(node).items()
        return {k: x for k, x in attributes if k not in left_out and not k.startswith("__")}
    if kind is Kind.DICT:
        return dict(node.items())
    if kind is Kind.ARRAY:
        return node
    if kind is Kind.VARIABLE:
        return [node.array]
    if kind is Kind.GENERATOR:
        return [randomness.state_as_text(node)]
    if kind is Kind.WEIGHTS:
        return {path: getattr(value, "array", value) for path, value in weights_of(node).items()}
    return list(node)


def set_contents(node: Any, kind: Kind, contents: Any) -> None:
    """The inverse of `contents_of`, but for tuples and weights."""
    if kind is Kind.OBJECT:
        for name in contents_of(node, kind).keys() - contents.keys():
            object.__delattr__(node, name)
        for name, value in contents.items():
            if name in getattr(node, "__dict__", ()):
                vars(node)[name] = value
            else:
                object.__setattr__(node, name, value)  # It may be a slot.
    elif kind is Kind.DICT:
        node.clear()
        for key, value in contents.items():  # Not by `update`, which adds in a Counter.
            node[key] = value
    elif kind is Kind.ARRAY:
        chainer.backend.copyto(node, contents)
    elif kind is Kind.VARIABLE:
        node.array = contents[0]
    elif kind is Kind.GENERATOR:
        randomness.set_state(node, json.loads(contents[0]))
    else:
        node.clear()
        (node.update if isinstance(node, set) else node.extend)(contents)


def weights_of(link: Any) -> dict[str, Any]:
    """The parameters and persistent values of a link and of those within it, by path."""
    return {
        f"{path}/{name}".lstrip("/"): vars(each)[name]
        for path, each in link.namedlinks()
        for name in sorted(each._params | each._persistent)
    }


def _not_ours(node: Any) -> frozenset[str]:
    """The attributes that a ``serialize`` method of Chainer's or of ours takes care of."""
    if isinstance(node, chainer.Link):
        return _LINKS_OWN.union(node._params, node._persistent)
    if isinstance(node, chainer.training.StandardUpdater):
        return frozenset({"iteration"})
    return OWN_ATTRIBUTES if isinstance(node, EpochDataset) else frozenset()
