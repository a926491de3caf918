"""Which saved state belongs to which object, when the script may have been edited."""

from __future__ import annotations

import re
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import NamedTuple


class Identity(NamedTuple):
    """What a checkpoint records of a part, to find it again."""

    #: That of its `Root`, or "declared".
    role: str
    #: The name of the extension that it belongs to, and its path within the object of its role.
    owner: str
    path: str
    kind: str
    subject: str

    @property
    def key(self) -> str:
        """Where we save what Chainer's snapshot lacks."""
        role = "" if self.role == "declared" else self.role
        return "/".join(filter(None, ["chainer_ext", role, self.owner])) + self.path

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
        """Pairs, in order, those that are left and have equal keys. None matches nothing."""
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
        """Chainer numbers a name that is taken, so the number says only where it stands."""
        stem = re.sub(r"_\d+$", "", name)
        return stem if stem in names else name

    # From the surest match to the loosest: extensions by name and then by order, and what they
    # hold by its place, by its owner, and at last by its subject alone.
    pair(lambda x, _: x.is_extension and given_name(x.owner))
    pair(lambda x, _: x.is_extension)
    pair(lambda x, owner: not x.is_extension and (x.role, owner, x.path))
    pair(lambda x, owner: not x.is_extension and (x.role, owner))
    # A stop trigger is saved at another moment, and the state of `best` goes with a file.
    apart = ("stop_trigger", "best")
    pair(lambda x, _: not x.is_extension and x.subject and (x.role if x.role in apart else "any"))
    return matches
