"""The one walk over users' objects. It runs none of their code.

It goes through attributes, containers, bound methods and closures, and through the globals that
functions and methods load. A dataset may hold millions of objects, so the walk takes what is near
first, and gives up when it has found nothing for a while.
"""

from __future__ import annotations

import functools
import heapq
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import count
from typing import Any, NamedTuple

import chainer
import numpy

from chainer_ext.user_code.inspection import _code

#: The walk gives up once it has visited this many values in a row and found nothing it wants.
_PATIENCE = 5000
#: The walk visits near objects first. A function counts as this many steps further away than it
#: is, since its globals lead into the whole program and would crowd out the data.
_CODE_DELAY = 8
#: A container with at most this many items is visited at once. Longer ones take turns.
_SHORT = 8
_SCALARS = frozenset({str, bytes, int, float, bool, type(None)})
_OPAQUE = (str, bytes, int, float, numpy.ndarray, numpy.generic, types.ModuleType, type(None))
_SEQUENCES = (list, tuple, deque)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
#: The objects of these packages hold only their own machinery, such as a generator for file names.
_MACHINERY = ("multiprocessing", "tempfile", "threading", "logging", "concurrent", "asyncio")
#: A script's dataset may well refer to these, but they are no part of it.
_TRAINING = (
    chainer.dataset.Iterator,
    chainer.training.Trainer,
    chainer.training.Updater,
    chainer.Optimizer,
    chainer.UpdateRule,
)

#: A step of a path, such as ``.name`` or ``[3]``, and the value that it leads to.
_Part = tuple[str, object]
Predicate = Callable[[Any], bool]


class Found(NamedTuple):
    path: str
    value: Any
    holder: object
    #: Whether it is the private matter of an installed library, and not of the user's own code.
    is_in_library: bool = False


class Walk:
    """Looks into `root`, and into the objects that `may_hold` accepts.

    Attributes:
        found: What `is_wanted` accepts, in depth-first order.
        visited: Every object that was met, but for numbers and texts, the nearest first.
    """

    def __init__(self, root: object, is_wanted: Predicate, may_hold: Predicate) -> None:
        self.visited = [root]
        #: By each object's id, those of its parts that were looked at.
        self._parts: dict[int, list[_Part]] = {id(root): []}
        self._wanted = {id(root)} if is_wanted(root) else set()
        self._explore(root, is_wanted, may_hold)
        self.found = self._with_paths(root)

    def _explore(self, root: object, is_wanted: Predicate, may_hold: Predicate) -> None:
        """The n-th item of a container waits n times as long for its turn as the container did.

        So a long list of examples hides nothing that stands beside it.
        """
        patience = _PATIENCE
        arrivals = count(1)  # Breaks ties, so that the heap never compares the objects.
        queue = [(1, 0, 1, root, parts_of(root))]
        while queue and patience:
            turn, _, stride, holder, parts = heapq.heappop(queue)
            is_short = type(holder) in (list, tuple, dict) and len(holder) <= _SHORT  # type: ignore[arg-type]
            for step, value in parts:
                patience -= 1
                if type(value) not in _SCALARS and id(value) not in self._parts:
                    self._parts[id(value)] = []
                    self.visited.append(value)
                    if is_wanted(value):
                        self._wanted.add(id(value))
                        patience = _PATIENCE
                    if not is_opaque(value) and may_hold(value):
                        wait = turn + (_CODE_DELAY if type(value) is types.FunctionType else 1)
                        heapq.heappush(queue, (wait, next(arrivals), wait, value, parts_of(value)))
                self._parts[id(holder)].append((step, value))
                if not patience or (not is_short and step.startswith("[")):
                    heapq.heappush(queue, (turn + stride, next(arrivals), stride, holder, parts))
                    break

    def _with_paths(self, root: object) -> list[Found]:
        found: list[Found] = []
        stack = [Found("", root, None)]
        while stack and len(found) < len(self._wanted):
            entry = stack.pop()
            parts = self._parts.pop(id(entry.value), None)
            if parts is None:  # An earlier path has led here.
                continue
            if id(entry.value) in self._wanted:
                found.append(entry)
            is_private = entry.is_in_library
            if parts and entry.value is not root and not is_plumbing(entry.value):
                is_private = is_in_library(entry.value)
            for step, value in reversed(parts):
                stack.append(Found(entry.path + step, value, entry.value, is_private))
        return found


def find(root: object, is_wanted: Predicate, may_hold: Predicate) -> list[Found]:
    return Walk(root, is_wanted, may_hold).found


def is_part_of_dataset(value: object) -> bool:
    """Whether to look into an object that a dataset, a converter or a sampler refers to."""
    return not issubclass(type(value), _TRAINING) and package_of(value) not in _MACHINERY


def is_opaque(value: object) -> bool:
    return issubclass(type(value), _OPAQUE)


def parts_of(value: Any) -> Iterator[_Part]:
    """What an object refers to directly."""
    kind: Any = type(value)
    if issubclass(kind, type):
        yield from _class_parts(value)
    elif kind is types.FunctionType:
        yield from _function_parts(value)
    elif kind not in (list, tuple, dict):
        for name, attribute in attributes_of(value).items():
            yield f".{name}", attribute
        yield "", kind
    if issubclass(kind, _SEQUENCES):
        base: Any = next(each for each in _SEQUENCES if issubclass(kind, each))
        with suppress(RuntimeError):  # Another thread has changed it.
            for number, item in enumerate(base.__iter__(value)):
                yield f"[{number}]", item
    elif issubclass(kind, dict):
        with suppress(RuntimeError):
            for number, (key, item) in enumerate(dict.items(value)):
                # The text of another kind of key may hold an address, and paths must not vary.
                yield f"[{key!r}]" if type(key) in (str, int) else f"[{number}]", item


def _function_parts(function: types.FunctionType) -> Iterator[_Part]:
    parts = [*_code.captured(function)]
    if not is_plumbing(function):
        parts += _code.loaded_globals(function)
    for name, value in parts:
        yield f".{function.__name__}'s {name}", value
    for name, value in list(vars(function).items()):
        yield f".{name}", value


def _class_parts(kind: type) -> Iterator[_Part]:
    """Its data, its methods and its bases. The constructor has run, so it does not count."""
    if is_plumbing(kind):
        return
    for name, member in list(vars(kind).items()):
        is_method = type(member) in (types.FunctionType, staticmethod, classmethod, property)
        if (is_method and name != "__init__") or not name.startswith(("__", "_abc_")):
            yield f".{name}", member
    for base in kind.__bases__:
        yield "", base


def attributes_of(value: object) -> dict[str, Any]:
    """Those of an instance: in its dict or its slots, or the object of a bound method."""
    found = {}
    with suppress(AttributeError):
        found.update(object.__getattribute__(value, "__dict__"))
    for name, slot in _slots(type(value)):  # type: ignore[arg-type]
        with suppress(AttributeError):
            found[name] = slot.__get__(value)
    return found


@functools.lru_cache(maxsize=256)
def _slots(kind: type) -> list[tuple[str, Any]]:
    return [
        (name, member)
        for base in kind.__mro__
        for name, member in vars(base).items()
        if (type(member) is types.MemberDescriptorType and name != "__dict__") or name == "__self__"
    ]


def _module_of(value: Any) -> str:
    """The module that defines a function, a class, or the class of an object."""
    if type(value) is types.FunctionType:  # Its `__module__` may be that of a function it wraps.
        return str(value.__globals__.get("__name__"))
    kind = value if issubclass(type(value), type) else type(value)
    return str(getattr(kind, "__module__", ""))


def package_of(value: object) -> str:
    return _module_of(value).partition(".")[0]


def is_plumbing(value: object) -> bool:
    """Whether its code is Python's, NumPy's, Chainer's or ours, which we need not read."""
    return _is_known_package(package_of(value))


@functools.cache
def _is_known_package(name: str) -> bool:
    if name in ("numpy", "chainer", "chainermn", "chainer_ext", *sys.builtin_module_names):
        return True
    is_standard = _file_of(name).startswith(_STANDARD_LIBRARY) and not _is_installed(name)
    return is_standard and name not in ("__main__", "__mp_main__")


def is_in_library(value: object) -> bool:
    """Whether its code is that of an installed package."""
    return _is_installed(_module_of(value))


def _is_installed(module: str) -> bool:
    file = _file_of(module)
    return "site-packages" in file or "dist-packages" in file


def _file_of(module: str) -> str:
    return str(getattr(sys.modules.get(module), "__file__", None) or "")
