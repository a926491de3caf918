"""The one walk over users' objects. It runs none of their code."""

from __future__ import annotations

import functools
import heapq
import types
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import count
from typing import Any, NamedTuple

import numpy

#: The walk gives up after looking at so many values in a row without a find.
_PATIENCE = 5000
_ENTRY_POINTS = ("__getitem__", "__getitems__", "get_example", "__call__")
_OPAQUE = (str, bytes, int, float, numpy.ndarray, numpy.generic, type, types.ModuleType)

#: A step of a path, such as ``.name`` or ``[3]``, and the value that it leads to.
_Part = tuple[str, object]
Predicate = Callable[[Any], bool]


class Found(NamedTuple):
    path: str
    value: Any
    holder: object


def find(root: object, is_wanted: Predicate, may_hold: Predicate) -> list[Found]:
    """The wanted objects among `root` and what it refers to, in depth-first order.

    It looks into `root`, and into the objects that `may_hold` accepts. The n-th item of a container
    has to wait n times as long for its turn, so a long list of examples hides nothing beside it.
    """
    seen: dict[int, list[_Part]] = {id(root): []}  # Each object's parts that have been looked at.
    wanted, patience, turns = {id(root)} if is_wanted(root) else set(), _PATIENCE, count(1)
    todo = [(1, 0, 1, root, _parts(root))]
    while todo and patience:
        wait, _, stride, holder, parts = heapq.heappop(todo)
        for step, value in parts:
            patience -= 1
            if id(value) not in seen:
                seen[id(value)] = []
                if is_wanted(value):
                    wanted.add(id(value))
                    patience = _PATIENCE
                if not issubclass(type(value), _OPAQUE) and may_hold(value):
                    heapq.heappush(todo, (wait + 1, next(turns), wait + 1, value, _parts(value)))
            seen[id(holder)].append((step, value))
            if step[0] == "[" or not patience:
                heapq.heappush(todo, (wait + stride, next(turns), stride, holder, parts))
                break

    found, stack = list[Found](), [Found("", root, None)]
    while stack and len(found) < len(wanted):
        path, value, _ = entry = stack.pop()
        if id(value) in seen:
            found += [entry] if id(value) in wanted else []
            stack += [Found(path + step, x, value) for step, x in reversed(seen.pop(id(value)))]
    return found


def _parts(value: Any) -> Iterator[_Part]:
    kind: Any = type(value)
    if kind is types.FunctionType:
        code, where = value.__code__, f".{value.__name__}'s "
        for name, cell in zip(code.co_freevars, value.__closure__ or ()):
            with suppress(ValueError):  # The cell is empty.
                yield where + name, cell.cell_contents
        yield where + "defaults", [*(value.__defaults__ or ()), value.__kwdefaults__]
        for name in filter(value.__globals__.__contains__, code.co_names):
            yield where + name, value.__globals__[name]
    elif kind not in (list, tuple, dict):
        for name, member in [*attributes_of(value).items(), *_class_members(kind)[1]]:
            yield f".{name}", member
    if issubclass(kind, (list, tuple)):
        items = (list if issubclass(kind, list) else tuple).__iter__(value)
        yield from ((f"[{number}]", item) for number, item in enumerate(items))
    elif issubclass(kind, dict):
        yield from ((f"[{key!r}]", item) for key, item in dict.items(value))


def attributes_of(value: object) -> dict[str, Any]:
    """Those of an instance: in its dict or its slots, or the object of a bound method."""
    found = {}
    with suppress(AttributeError):
        found.update(object.__getattribute__(value, "__dict__"))
    for name, slot in _class_members(type(value))[0]:  # type: ignore[arg-type]
        with suppress(AttributeError):
            found[name] = slot.__get__(value)
    return found


@functools.lru_cache(maxsize=64)
def _class_members(kind: type) -> tuple[list[tuple[str, Any]], list[tuple[str, object]]]:
    """A class's slots; and its data, with the methods by which examples are read."""
    slots, others = [], []
    for name, member in [item for base in kind.__mro__ for item in vars(base).items()]:
        if type(member) is types.MemberDescriptorType or name == "__self__":
            slots.append((name, member))
        elif name in _ENTRY_POINTS or not (name.startswith("__") or hasattr(member, "__get__")):
            others.append((name, member))
    return slots, others
