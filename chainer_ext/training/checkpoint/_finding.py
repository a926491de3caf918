"""Finds the parts of a run: the objects beside its core that have state, each of them once."""

from __future__ import annotations

import inspect
from collections.abc import Iterator

import chainer

from chainer_ext.data.epochs import EpochDataset, EpochGroup
from chainer_ext.iterators import sampler_of, unwrap
from chainer_ext.training.checkpoint import _models
from chainer_ext.training.checkpoint._inventory import Inventory, Root
from chainer_ext.training.checkpoint._known_types import UNKNOWN, known, subject_of
from chainer_ext.training.checkpoint._matching import Identity
from chainer_ext.training.checkpoint._parts import Part
from chainer_ext.training.checkpoint.attributes import Declared, Holder
from chainer_ext.user_code import inspection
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


class PartFinder:
    """One search.

    Attributes:
        parts: Outer ones come before those within them.
        holders: The objects whose attributes count.
    """

    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        iterators = [*inventory.iterators.values(), *inventory.other_iterators.values()]
        self._passed_over = set(map(id, [*inventory.passed_over, *map(sampler_of, iterators)]))
        #: What has a place of its own, or has been found already.
        self._taken = self._passed_over | {id(root.value) for root in inventory.roots}
        self._users_objects: list[Holder] = []

        self.parts = [part for root in inventory.roots for part in self._within(root)]
        for name, iterator in inventory.other_iterators.items():
            owner, _, key = name.rpartition("/")
            identity = Identity("iterators", owner, f"/{key}", "iterator", "")
            self.parts.append(_part(identity, iterator))
        for name, value in inventory.declared.items():
            if not isinstance(value, Declared):
                self.parts.append(_part(Identity.declared(name), value))

    @property
    def holders(self) -> list[Holder]:
        inventory = self._inventory
        found = [
            Holder(Identity.declared(name), value.value)
            for name, value in inventory.declared.items()
            if isinstance(value, Declared)
        ]
        for name, iterator in inventory.iterators.items():
            dataset = getattr(unwrap(iterator), "dataset", None)
            if id(dataset) not in self._passed_over:
                found.append(_holder("datasets", name, dataset))
        for key, link in _models.all_links(inventory, inventory.declared).items():
            found.append(_holder("links", key, link))
        once: dict[int, Holder] = {}
        for holder in [*found, *self._users_objects]:
            once.setdefault(id(holder.value), holder)
        return list(once.values())

    def _within(self, root: Root) -> Iterator[Part]:
        role, owner, value = root
        if role == "updater":  # Its own `serialize` is the core's.
            self._add_holder(Identity(role, owner, "", "updater", ""), value)
            return
        inner = []
        if id(value) not in self._passed_over:
            inner = [x for x in inspection.find(value, self._is_wanted, self._may_hold) if x.path]
        self._taken.update(id(each.value) for each in inner)
        # A part without a subject takes that of the object which holds it.
        subjects: dict[int, str] = {}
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
                self._add_holder(identity, holder)

    def _add_holder(self, identity: Identity, value: object) -> None:
        if _lacks_serialize(value) and not inspect.isroutine(value):
            self._users_objects.append(Holder(identity.of_attributes, value))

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


def _holder(role: str, name: str, value: object) -> Holder:
    return Holder(Identity(role, "", f"/{name}", type(value).__name__, name).of_attributes, value)


def _lacks_serialize(value: object) -> bool:
    """Whether its class is the user's, and defines no ``serialize`` of its own."""
    if inspection.is_plumbing(value) or isinstance(value, type):
        return False
    owners = [base for base in type(value).__mro__ if "serialize" in vars(base)]
    is_inherited = not owners or inspection.is_plumbing(owners[0])
    return is_inherited and "serialize" not in inspection.attributes_of(value)


def _takes_serializer(value: object) -> bool:
    """Other libraries have methods called ``serialize`` too, which take a path or nothing."""
    owners = [base for base in type(value).__mro__ if "serialize" in vars(base)]
    if any(inspection.package_of(base).startswith("chainer") for base in owners):
        return True
    return bool(owners) and _first_parameter(vars(owners[0])["serialize"]) == "serializer"


def _is_trigger(value: object) -> bool:
    """Whether this is a user's trigger or extension within another, such as `AnyTrigger`."""
    methods = [vars(base)["__call__"] for base in type(value).__mro__ if "__call__" in vars(base)]
    return bool(methods) and _first_parameter(methods[0]) == "trainer" and _lacks_serialize(value)


def _first_parameter(method: object) -> str | None:
    if not inspect.isfunction(method):
        return None
    names = list(inspect.signature(method).parameters)
    return names[1] if len(names) > 1 else None
