"""The objects beside the updater that have state: extensions, triggers, and what the user declares.

The script may have been edited since the save. So each part is loaded from the saved part that
matches it, or else starts afresh.
"""

from __future__ import annotations

import warnings
from contextlib import suppress
from typing import Any, NamedTuple

import chainer
from chainer.serializers import npz

from chainer_ext.protocols import Serializer
from chainer_ext.training.checkpoint import _models
from chainer_ext.training.checkpoint._known_types import Moment, known, serialize_attributes
from chainer_ext.training.checkpoint._matching import Identity
from chainer_ext.training.checkpoint._serializers import Copier, Entries, Restorer, below, on_host
from chainer_ext.training.checkpoint.attributes import Watch
from chainer_ext.user_code import inspection


class Part(NamedTuple):
    identity: Identity
    found: inspection.Found
    #: Whether it has a ``serialize`` method that is to be called.
    has_serialize: bool = True

    @property
    def value(self) -> Any:
        """Looked up again, since a trigger replaces its summary from time to time."""
        path, value, holder, _ = self.found
        return getattr(holder, "__dict__", {}).get(path.rpartition(".")[2], value)

    def serialize(self, serializer: Serializer, identity: Identity | None = None) -> None:
        identity = identity or self.identity
        value = self.value
        if self.has_serialize:
            value.serialize(serializer[identity.own_key])
        if names := known(value).state:
            serialize_attributes(value, names, serializer[identity.key])

    def copy(self, identity: Identity | None = None) -> Entries:
        copier = Copier()
        self.serialize(copier, identity)
        return on_host(copier.target)


class StateCopy:
    """The state of the stop trigger before it answers. It is taken in every iteration.

    So all lookups are done beforehand, for the sake of benchmarks/storing.py.

    Attributes:
        values: The state of `parts`. The `watches` keep that of the trigger's attributes.
    """

    def __init__(self, parts: list[Part], watches: list[Watch]) -> None:
        self.parts, self._watches = parts, watches
        self.values: dict[str, object] = {}
        root = Copier(self.values)
        self._serializable = [
            (part, root[part.identity.own_key]) for part in self.parts if part.has_serialize
        ]
        self._attributes = [
            (part, names, root[part.identity.key])
            for part in self.parts
            if (names := known(part.value).state)
        ]

    def take(self) -> None:
        self.values.clear()
        for part, copier in self._serializable:
            part.value.serialize(copier)
        for part, names, copier in self._attributes:
            serialize_attributes(part.value, names, copier)
        for watch in self._watches:
            watch.freeze()


def load(part: Part, identity: Identity, saved: Entries) -> str | None:
    """Loads the state that was saved for `identity`. Returns what starts afresh, if anything."""
    if isinstance(part.value, chainer.Link):  # It is too large to keep a copy for going back.
        if problem := _models.misfit(part.value, below(saved, identity.own_key)):
            return f"{part.identity} ({problem})"
        fresh = on_host(npz.serialize(part.value))
        fresh = {f"{identity.own_key}/{key}": array for key, array in fresh.items()}
    else:
        fresh = dict(part.copy(identity))
    restorer = Restorer(saved, fresh)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # Chainer's, of keys that are missing.
        try:
            part.serialize(restorer, identity)
        except Exception as error:
            with suppress(Exception):
                part.serialize(Restorer(fresh, {}), identity)
            return f"{part.identity} ({type(error).__name__}: {error})"
    is_listed = restorer.new_keys and not known(part.value).is_clock
    return f"{', '.join(restorer.new_keys[:3])} of {part.identity}" if is_listed else None


def set_new_clocks(parts: list[Part], now: Moment) -> None:
    """Or a trigger that has never been asked would fire for all the time before."""
    for part in parts:
        facts, trigger = known(part.value), part.value
        is_new = facts.is_clock and not getattr(trigger, "_previous_iteration", 0)
        if is_new and part.identity.role != "stop_trigger":
            trigger._previous_iteration, trigger._previous_epoch_detail = now[:2]
            facts.settle(trigger, now)


def restore(
    parts: list[Part],
    matches: dict[Identity, Identity],
    saved: Entries,
    now: Moment,
    before_answer: Moment,
) -> list[str]:
    """Returns what starts afresh. A stop trigger is saved at the moment `before_answer`."""
    # An outer part loads its inner parts by position, so a new inner part may get another's
    # state. Its fresh state is therefore copied first, and put back in its turn.
    fresh = {part.identity: part.copy() for part in parts if part.identity not in matches}
    afresh = []
    # The stop trigger comes last, since an extension that holds it has saved its later state.
    for part in sorted(parts, key=lambda part: part.identity.role == "stop_trigger"):
        identity, facts = part.identity, known(part.value)
        moment = before_answer if identity.role == "stop_trigger" else now
        if identity in matches:
            afresh.append(load(part, matches[identity], saved))
        elif facts.is_clock:
            part.value._previous_iteration, part.value._previous_epoch_detail = moment[:2]
        elif fresh[identity]:
            load(part, identity, fresh[identity])
            # A new extension is named once, and not again for each part within it.
            if not identity.path or identity.owner not in afresh:
                afresh.append(str(identity))
        facts.settle(part.value, moment)
    return list(filter(None, afresh))
