"""Finds the parts of a run: the objects beside its core that have state, each of them once."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

import chainer

from chainer_ext.data.epochs import EpochDataset, EpochGroup
from chainer_ext.iterators import sampler_of
from chainer_ext.training.checkpoint import _models
from chainer_ext.training.checkpoint._attributes import Numbers, held_state, lacks_serialize
from chainer_ext.training.checkpoint._inventory import Inventory, Root
from chainer_ext.training.checkpoint._known_types import UNKNOWN, known, subject_of
from chainer_ext.training.checkpoint._matching import Identity
from chainer_ext.training.checkpoint._parts import Part
from chainer_ext.user_code import inspection, randomness
from chainer_ext.user_code.inspection import Found

#: These are saved through the core, if at all.
_ELSEWHERE = (
    chainer.Link,
    chainer.Optimizer,
    chainer.UpdateRule,
    chainer.dataset.Iterator,
    chainer.training.Trainer,
    chainer.training.Updater,
    EpochDataset,
    EpochGroup,
)
#: The kind of a link that is held in an attribute.
HELD_LINK = "link"


class PartFinder:
    """One search. Outer parts come before those within them.

    Args:
        numbers: What earlier searches know of each holder's numbers, by its id. It is added to.
    """

    def __init__(self, inventory: Inventory, numbers: dict[int, Numbers]) -> None:
        self._inventory, self._numbers = inventory, numbers
        iterators = [*inventory.iterators.values(), *inventory.other_iterators.values()]
        self._passed_over = set(map(id, [*inventory.passed_over, *map(sampler_of, iterators)]))
        #: What has a place of its own, or has been found already.
        self._taken = self._passed_over | {id(root.value) for root in inventory.roots}
        self._holders: set[int] = set()
        self._weights: set[int] = set()
        for link in _models.all_links(inventory, inventory.declared).values():
            self._take_link(link)

    def parts(self) -> list[Part]:
        found = [part for root in self._inventory.roots for part in self._within(root)]
        for name, iterator in self._inventory.other_iterators.items():
            owner, _, key = name.rpartition("/")
            found.append(_part(Identity("iterators", owner, f"/{key}", "iterator", ""), iterator))
        for name, value in self._inventory.declared.items():
            found.append(_part(Identity("declared", name, "", "state", name), value))
        return found

    def _within(self, root: Root) -> Iterator[Part]:
        role, owner, value = root
        if role == "updater":  # Its own `serialize` is the core's.
            yield from self._in_attributes(Identity(role, owner, "", "updater", ""), value)
            return
        inner = []
        if id(value) not in self._passed_over:
            inner = [x for x in inspection.find(value, self._is_wanted, self._may_hold) if x.path]
        self._taken.update(id(each.value) for each in inner)
        subjects: dict[int, str] = {}  # A part without one of its own has that of its holder.
        for found in [Found("", value, None), *inner]:
            each = found.value
            subject = subject_of(each, self._inventory.optimizers)
            subject = subjects[id(each)] = subject or subjects.get(id(found.holder), "")
            kind = each.__name__ if inspect.isroutine(each) else type(each).__name__
            path = found.path.translate(str.maketrans(".", "/", "[]"))
            identity = Identity(role, owner, path, kind, subject)
            has_serialize = _takes_serializer(each) if path else hasattr(each, "serialize")
            yield Part(identity, found, has_serialize)
            holder = each.__self__ if inspect.ismethod(each) else each
            if not isinstance(holder, _ELSEWHERE):
                yield from self._in_attributes(identity, holder)

    def _in_attributes(self, identity: Identity, holder: object) -> Iterator[Part]:
        if id(holder) in self._holders or not lacks_serialize(holder):
            return
        self._holders.add(id(holder))
        if id(holder) not in self._numbers:
            self._numbers[id(holder)] = Numbers(holder)
        role, owner, path, kind, subject = identity
        own = Identity(role, owner, f"{path}/<numbers>", f"the numbers of {kind}", subject)
        yield _part(own, self._numbers[id(holder)])
        for name, value in held_state(holder):
            if isinstance(value, chainer.Link):
                if self._take_link(value):
                    yield _part(Identity(role, owner, path + name, HELD_LINK, ""), value)
            elif id(value) not in self._taken:
                self._taken.add(id(value))
                own = Identity(role, owner, path + name, "generator", "")
                yield _part(own, randomness.SavedGenerator(value))

    def _take_link(self, link: Any) -> bool:
        """Returns whether it has anything of its own. A copy may share another link's weights."""
        weights = {id(p if p.array is None else p.array) for p in link.params()}
        is_new = id(link) not in self._taken and not (weights and weights <= self._weights)
        self._taken.add(id(link))
        self._weights |= weights
        return is_new

    def _is_apart(self, value: object) -> bool:
        return id(value) in self._taken or issubclass(type(value), _ELSEWHERE)

    def _is_wanted(self, value: object) -> bool:
        if self._is_apart(value):
            return False
        return _takes_serializer(value) or known(value) is not UNKNOWN or _is_trigger(value)

    def _may_hold(self, value: object) -> bool:
        is_open = callable(value) or type(value) in (list, tuple, dict)
        return is_open and not self._is_apart(value)


def _part(identity: Identity, value: object) -> Part:
    return Part(identity, Found("", value, None))


def _takes_serializer(value: object) -> bool:
    """Other libraries have methods called ``serialize`` too, which take a path or nothing."""
    owners = [base for base in type(value).__mro__ if "serialize" in vars(base)]
    if any(inspection.package_of(base).startswith("chainer") for base in owners):
        return True
    return bool(owners) and _first_parameter(vars(owners[0])["serialize"]) == "serializer"


def _is_trigger(value: object) -> bool:
    """Whether this is a user's trigger or extension within another, such as `AnyTrigger`."""
    methods = [vars(base)["__call__"] for base in type(value).__mro__ if "__call__" in vars(base)]
    return bool(methods) and _first_parameter(methods[0]) == "trainer" and lacks_serialize(value)


def _first_parameter(method: object) -> str | None:
    if not inspect.isfunction(method):
        return None
    names = list(inspect.signature(method).parameters)
    return names[1] if len(names) > 1 else None
