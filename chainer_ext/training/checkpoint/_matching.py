"""Which saved state belongs to which object, when the script may have been edited."""

from __future__ import annotations

import re
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

#: Ends the path of an identity that stands for an object's attributes.
ATTRIBUTES = "/<attributes>"


class Identity(NamedTuple):
    """What a checkpoint records of a part, to find it again."""

    #: That of its `Root`, or "declared", "links" or "datasets".
    role: str
    #: The name of the extension that it belongs to, and its path within the object of its role.
    owner: str
    path: str
    kind: str
    subject: str

    @classmethod
    def declared(cls, name: str) -> Identity:
        return cls("declared", name, "", "state", name)

    @property
    def of_attributes(self) -> Identity:
        return self._replace(path=self.path + ATTRIBUTES, kind=f"the attributes of {self.kind}")

    @property
    def key(self) -> str:
        """Where we save what Chainer's snapshot lacks."""
        role = "" if self.role == "declared" else self.role
        start = "/".join(filter(None, ["chainer_ext", role, self.owner]))
        return start + self.path.removesuffix(ATTRIBUTES)

    @property
    def own_key(self) -> str:
        """Where its ``serialize`` method saves."""
        chainers = {
            "extensions": f"extensions/{self.owner}",
            "triggers": f"extension_triggers/{self.owner}",
            "stop_trigger": "stop_trigger",
        }
        return self.key if self.path else chainers.get(self.role, self.key)

    @property
    def is_extension(self) -> bool:
        return self.role == "extensions" and not self.path

    def __str__(self) -> str:
        place = "" if self.is_extension else f" at {self.key.removeprefix('chainer_ext/')}"
        return (self.owner if self.is_extension else self.kind) + place


def match(saved: Sequence[Identity], current: Sequence[Identity]) -> dict[Identity, Identity]:
    """For each current part, the saved one of the same class that is about the same thing."""
    matches: dict[Identity, Identity] = {}

    def pair(key: Callable[[Identity, str | None], object]) -> None:
        """Pairs the unmatched parts of one class and subject whose keys are equal and true.

        `key` gets a part, and the name that its extension had in the saved run.
        """
        owners = {new.owner: old.owner for new, old in matches.items() if new.is_extension}
        taken = set(matches.values())
        waiting: defaultdict[object, deque[Identity]] = defaultdict(deque)
        for old in saved:
            if old not in taken:
                waiting[old.kind, old.subject, key(old, old.owner)].append(old)
        for new in current:
            found = key(new, owners.get(new.owner, None if new.owner else ""))
            if new not in matches and found and (queue := waiting[new.kind, new.subject, found]):
                matches[new] = queue.popleft()

    names = {x.owner for x in [*saved, *current] if x.is_extension}

    def given_name(name: str) -> str:
        """The name without the "_1" that ``Trainer.extend`` appends to one that is taken.

        That number changes if the script registers its extensions in another order.
        """
        stem = re.sub(r"_\d+$", "", name)
        return stem if stem in names else name

    def role_to_keep(part: Identity, _: str | None) -> str | None:
        """A trigger may move to another role, such as from a snapshot to an evaluator.

        Not so a stop trigger, which is saved at another moment, nor `best`, whose record is of
        no use without its file.
        """
        if part.is_extension or not part.subject:
            return None
        return part.role if part.role in ("stop_trigger", "best") else "any"

    # From the surest match to the loosest. Extensions: by name, and then by their order.
    pair(lambda part, _: part.is_extension and given_name(part.owner))
    pair(lambda part, _: part.is_extension)
    # What they hold: by its path within the same extension, anywhere in it, and anywhere at all.
    pair(lambda part, owner: not part.is_extension and (part.role, owner, part.path))
    pair(lambda part, owner: not part.is_extension and (part.role, owner))
    pair(role_to_keep)
    return matches
