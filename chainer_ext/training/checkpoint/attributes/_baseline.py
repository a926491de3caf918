"""How changes are found: by comparing a holder with what it was when the run began."""

from __future__ import annotations

from collections import deque
from collections.abc import Container, Iterator, Mapping
from operator import is_
from typing import Any, NamedTuple
from urllib.parse import quote

import chainer

from chainer_ext.training.checkpoint.attributes import _plain
from chainer_ext.training.checkpoint.attributes._plain import Kind
from chainer_ext.user_code import inspection

#: Nodes are looked into one by one, the nearest first, within these bounds. A node beyond them is
#: *closed*: it has one digest for all that it holds, and is saved whole if that changes.
_MOST_NODES, _MOST_ITEMS, _DEEPEST = 5000, 1000, 20
#: Ends the path of a link's weights.
WEIGHTS = "/<weights>"
#: A forward pass makes these anew, so they are no state.
_SCRATCH = chainer.FunctionNode, chainer.Function, chainer.Distribution
#: Stands for a value that is not remembered, and so counts as changed.
UNKNOWN: Any = object()

#: What some nodes have held a moment ago, by their ids.
Frozen = Mapping[int, Any]


class Node(NamedTuple):
    value: Any
    kind: Kind
    #: Its contents at first. For an array, for weights and for a closed node, their digest.
    first: Any

    @property
    def is_open(self) -> bool:
        return isinstance(self.first, (dict, list))


class Change(NamedTuple):
    path: str
    node: Node
    #: All that the node holds now.
    contents: Any
    #: For an open dict or object, the keys with new values. None if all of the node is to be saved.
    keys: list[Any] | None

    @property
    def values(self) -> list[Any]:
        """The new ones."""
        if self.keys is not None:
            return [self.contents[key] for key in self.keys]
        return self.contents if self.node.kind is Kind.ITEMS else [self.contents]


class Baseline:
    """A holder as it was when the run began.

    Args:
        elsewhere: The ids of objects that are saved on their own, and so are not looked into.

    Attributes:
        nodes: By path. The holder's own is "".
        by_path: Those, and the other objects that it refers to, such as functions and files.
    """

    def __init__(self, holder: object, kind: Kind, elsewhere: Container[int]) -> None:
        self._holder, self._kind, self._elsewhere = holder, kind, elsewhere
        self.package = inspection.package_of(holder)
        self.nodes: dict[str, Node] = {}
        self.by_path: dict[str, Any] = {}
        for path, value, found_kind, contents in self.walk(_MOST_NODES):
            self.by_path[path] = value
            if found_kind is not None:
                first = self._digest(value, found_kind) if contents is None else contents
                self.nodes[path] = Node(value, found_kind, first)

    def walk(self, most: int) -> Iterator[tuple[str, Any, Kind | None, Any]]:
        """Gives each object's path, the object, its kind, and its contents if it is open."""
        queue = deque([("", self._holder, 0)])
        seen = {id(self._holder)}
        inner_links: set[int] = set()
        while queue:
            path, value, depth = queue.popleft()
            kind = self._kind_of(value)
            contents = None
            if kind not in (None, Kind.ARRAY) and depth < _DEEPEST and len(seen) < most:
                contents = _contents_to_remember(value, kind)
            yield path, value, kind, contents

            if path and kind and isinstance(value, chainer.Link) and id(value) not in inner_links:
                inner_links.update(map(id, value.links()))
                yield path + WEIGHTS, value, Kind.WEIGHTS, None
                for name, weight in _plain.weights_of(value).items():
                    seen.add(id(weight))
                    yield f"{path}/{name}", weight, None, None
            for step, part in _parts(contents):
                if id(part) not in seen:
                    seen.add(id(part))
                    queue.append((f"{path}/{step}".lstrip("/"), part, depth + 1))

    def _kind_of(self, value: object) -> Kind | None:
        if value is self._holder:
            return self._kind
        return None if id(value) in self._elsewhere else _plain.kind_of(value, self.package)

    def _digest(self, value: Any, kind: Kind) -> int | None:
        if kind is Kind.WEIGHTS:
            # A copy may share a model's arrays, and then has nothing of its own to save.
            arrays = _plain.contents_of(value, kind).values()
            value = [x for x in arrays if type(x) in inspection.IMMUTABLE or self._kind_of(x)]
        return inspection.digest(value, lambda part: self._kind_of(part) is not None)

    def changes(self, frozen: Frozen, known: Mapping[str, Container[object]]) -> Iterator[Change]:
        """The `known` paths, and their keys there, count as changed in any case."""
        for path, node in self.nodes.items():
            value, kind, first = node
            if not node.is_open:
                is_same = first is not None and path not in known
                if not (is_same and self._digest(value, kind) == first):
                    yield Change(path, node, contents_now(value, kind, frozen), None)
            elif isinstance(first, dict):
                now = contents_now(value, kind, frozen)
                keys = _changed_keys(now, first, known.get(path, ()))
                is_reordered = kind is Kind.DICT and list(now) != list(first)
                if keys or is_reordered or path in known or not first.keys() <= now.keys():
                    yield Change(path, node, now, keys)
            elif kind is not Kind.TUPLE:
                now = contents_now(value, kind, frozen)
                if path in known or not _are_same(now, first):
                    yield Change(path, node, now, None)


def contents_now(value: Any, kind: Kind, frozen: Frozen) -> Any:
    if id(value) in frozen and kind is not Kind.WEIGHTS:
        return frozen[id(value)]
    return _plain.contents_of(value, kind)


def step_to(key: object, number: int) -> str:
    """The step of a path for a key. An object's text may hold its address, which varies."""
    if type(key) is str and key and not key.lstrip("-").isdigit():
        return quote(key, safe="")
    return repr(key) if type(key) in (str, int) else f"#{number}"


def _contents_to_remember(value: Any, kind: Kind) -> Any:
    """None if there are too many."""
    is_container = kind in (Kind.DICT, Kind.ITEMS, Kind.TUPLE)
    if is_container and len(value) > _MOST_ITEMS:
        return None
    contents = _plain.contents_of(value, kind)
    if isinstance(contents, dict):
        return {key: UNKNOWN if _has_graph(x) else x for key, x in contents.items()}
    return [UNKNOWN if _has_graph(x) else x for x in contents]


def _has_graph(value: Any) -> bool:
    """To remember such a value would keep the whole graph of a forward pass in memory."""
    is_result = type(value) is chainer.Variable and value.creator_node is not None
    return is_result or isinstance(value, _SCRATCH)


def _parts(contents: Any) -> Iterator[tuple[str, Any]]:
    """Those that can change, or can hold something that does."""
    items = contents.items() if isinstance(contents, dict) else enumerate(contents or ())
    for number, (key, part) in enumerate(items):
        if type(part) not in inspection.IMMUTABLE and part is not UNKNOWN:
            yield step_to(key, number), part


def _changed_keys(
    now: dict[Any, Any], first: dict[Any, Any], known: Container[object]
) -> list[Any]:
    return [
        key
        for key, value in now.items()
        if (key in known or not _is_same(value, first.get(key, UNKNOWN)))
        and not isinstance(value, _SCRATCH)
    ]


def _is_same(one: Any, other: Any) -> bool:
    """The same object, or an equal number or text."""
    kind = type(one)
    return one is other or (kind is type(other) and kind in inspection.IMMUTABLE and one == other)


def _are_same(now: list[Any], first: list[Any]) -> bool:
    return len(now) == len(first) and (all(map(is_, now, first)) or all(map(_is_same, now, first)))
