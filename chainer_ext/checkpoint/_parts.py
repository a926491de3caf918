"""The objects beside the updater that have state: extensions, triggers, and what the user declares.

The script may have been edited since the save. So each part is loaded from the saved part that
matches it, or else starts afresh.
"""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import chainer
import numpy

from chainer_ext.checkpoint._known_types import (
    UNKNOWN,
    Moment,
    known,
    serialize_attributes,
    subject_of,
)
from chainer_ext.checkpoint._matching import Identity
from chainer_ext.checkpoint._serializers import Copier, Entries, Loader, on_host
from chainer_ext.core import SavedGenerator, Serializer, objects
from chainer_ext.epochs import EpochDataset, EpochGroup
from chainer_ext.training import Trainer

#: These are saved through the updater, if at all.
_ELSEWHERE = (
    *(chainer.Link, chainer.Optimizer, chainer.UpdateRule, chainer.dataset.Iterator),
    *(chainer.training.Trainer, chainer.training.Updater, EpochDataset, EpochGroup),
)


class Part(NamedTuple):
    identity: Identity
    found: objects.Found

    @property
    def value(self) -> Any:
        """Looked up again, since a trigger replaces its summary from time to time."""
        path, value, holder = self.found
        return getattr(holder, "__dict__", {}).get(path.rpartition(".")[2], value)

    def serialize(self, serializer: Serializer, identity: Identity | None = None) -> None:
        identity, value = identity or self.identity, self.value
        if hasattr(value, "serialize"):
            value.serialize(serializer[identity.own_key])
        if names := known(value).state:
            serialize_attributes(value, names, serializer[identity.key])

    def copy(self, identity: Identity | None = None) -> Entries:
        self.serialize(copier := Copier(), identity)
        return on_host(copier.target)


class StateCopy:
    """The state of a few parts. It is taken in every iteration, so all else is done beforehand."""

    def __init__(self, parts: list[Part]) -> None:
        self.values: dict[str, object] = {}
        root = Copier(self.values)
        self._serializable = [
            (part, root[part.identity.own_key])
            for part in parts
            if hasattr(part.value, "serialize")
        ]
        self._attributes = [
            (part, names, root[part.identity.key])
            for part in parts
            if (names := known(part.value).state)
        ]

    def take(self) -> None:
        self.values.clear()
        for part, copier in self._serializable:
            part.value.serialize(copier)
        for part, names, copier in self._attributes:
            serialize_attributes(part.value, names, copier)


def find_parts(
    trainer: Trainer, declared: Mapping[str, object], others: list[object]
) -> list[Part]:
    """Outer parts come before those within them. `others` are not looked into."""
    entries = trainer._extensions
    passed_over = {id(x) for x in [*others, *(entry.extension for entry in entries.values())]}

    def is_part(value: object) -> bool:
        if id(value) in passed_over or issubclass(type(value), _ELSEWHERE):
            return False
        # Other libraries have methods of that name too, which take no serializer.
        method = getattr(type(value), "serialize", None)
        is_like_chainers = inspect.isfunction(method) and method.__code__.co_argcount == 2
        return (is_like_chainers and not method.__defaults__) or known(value) is not UNKNOWN  # type: ignore[union-attr]

    def may_hold(value: object) -> bool:
        is_apart = id(value) in passed_over or issubclass(type(value), _ELSEWHERE)
        return not is_apart and (callable(value) or type(value) in (list, tuple, dict))

    def within(role: str, owner: str, root: object) -> Iterator[Part]:
        subjects: dict[int, str] = {}  # A part without one of its own has that of its holder.
        inner = [] if any(root is x for x in others) else objects.find(root, is_part, may_hold)
        for found in [objects.Found("", root, None), *(x for x in inner if x.path)]:
            value = found.value
            holders_subject = subjects.get(id(found.holder), "")
            subject = subjects[id(value)] = subject_of(value, trainer) or holders_subject
            kind = value.__name__ if inspect.isroutine(value) else type(value).__name__
            path = found.path.translate(str.maketrans(".", "/", "[]"))
            yield Part(Identity(role, owner, path, kind, subject), found)

    parts = list(within("stop_trigger", "", trainer.stop_trigger))
    for name, entry in entries.items():
        parts += within("extensions", name, entry.extension)
        parts += within("triggers", name, entry.trigger)
        for key, iterator in getattr(entry.extension, "get_all_iterators", dict)().items():
            identity = Identity("iterators", name, f"/{key}", "iterator", "")
            parts.append(Part(identity, objects.Found("", iterator, None)))
    for name, value in declared.items():
        identity = Identity("declared", name, "", "state", name)
        parts.append(Part(identity, objects.Found("", as_serializable(name, value), None)))
    return parts


class _SavedArray(NamedTuple):
    array: Any

    def serialize(self, serializer: Serializer) -> None:
        serializer("array", self.array)


def as_serializable(name: str, value: Any) -> object:
    if isinstance(value, (numpy.random.RandomState, numpy.random.Generator)):
        return SavedGenerator(value)
    if hasattr(value, "serialize") and not isinstance(value, type):
        return value
    is_array = isinstance(value, chainer.get_array_types())
    if is_array and not value.dtype.hasobject and getattr(value.flags, "writeable", True):
        return _SavedArray(value)
    raise TypeError(
        f"extra[{name!r}] is a {type(value).__name__}, but must be an "
        "array that can be written, one of NumPy's generators, or have a serialize method"
    )


def load(part: Part, identity: Identity, saved: Entries) -> str | None:
    """Loads the state that was saved for `identity`. Returns what starts afresh, if anything."""
    fresh = part.copy(identity)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # Chainer's, of keys that are missing.
        try:
            part.serialize(loader := Loader(saved, fresh), identity)
        except Exception as error:
            with suppress(Exception):
                part.serialize(Loader(fresh, {}), identity)
            return f"{part.identity} ({type(error).__name__}: {error})"
    is_listed = loader.new_keys and not known(part.value).is_clock
    return f"{', '.join(loader.new_keys[:3])} of {part.identity}" if is_listed else None


def restore(
    parts: list[Part], matches: dict[Identity, Identity], saved: Entries, now: dict[str, Moment]
) -> list[str]:
    """Returns what starts afresh. `now` has the moment of stop triggers, and under "" the rest."""
    # An outer part loads its inner parts by position, so a new inner part may get another's
    # state. Its fresh state is therefore copied first, and put back in its turn.
    fresh = {part.identity: part.copy() for part in parts if part.identity not in matches}
    afresh = []
    for part in parts:
        identity, facts = part.identity, known(part.value)
        moment = now.get(identity.role, now[""])
        if identity in matches:
            afresh.append(load(part, matches[identity], saved))
        elif facts.is_clock:
            part.value._previous_iteration, part.value._previous_epoch_detail = moment[:2]
        elif fresh[identity]:
            load(part, identity, fresh[identity])
            if not identity.path or identity.owner not in afresh:  # Not each part of a new whole.
                afresh.append(str(identity))
        facts.settle(part.value, moment)
    return list(filter(None, afresh))
