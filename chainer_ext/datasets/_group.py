"""Finds the epoch-counted datasets inside a dataset's wrappers, and handles them as one."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from itertools import islice

from chainer_ext.batching import attributes_of
from chainer_ext.core import Scope, Serializer, call_user_code, is_loading
from chainer_ext.datasets._epoch import EpochDataset

#: How long a container, and a container within one, may be to be searched. A longer one holds
#: examples, and only its first is looked at.
_WIDTHS = (4096, 16)


def parts_of(dataset: object) -> Iterator[object]:
    """Yields `dataset` and whatever can be indexed that it holds, however deeply wrapped."""
    seen: set[int] = set()
    todo = [(dataset, 0)]
    while todo:
        part, depth = todo.pop()
        if id(part) in seen or not hasattr(type(part), "__getitem__"):
            continue
        seen.add(id(part))
        yield part
        todo += [(item, 0) for item in reversed(attributes_of(part).values())]
        if isinstance(part, (tuple, list, dict)) and depth < len(_WIDTHS):
            items = part.values() if isinstance(part, dict) else part
            count = len(part) if len(part) <= _WIDTHS[depth] else 1
            todo += reversed([(item, depth + 1) for item in islice(items, count)])


class EpochGroup:
    """The `EpochDataset`s found in a dataset."""

    def __init__(self, dataset: object) -> None:
        self.members = [part for part in parts_of(dataset) if isinstance(part, EpochDataset)]
        #: Whether a member overrides ``on_epoch_end``.
        self.changes_each_epoch = any(member._changes_each_epoch for member in self.members)
        #: The members that override ``prepare_epoch``.
        self.prepares = [
            member
            for member in self.members
            if type(member).prepare_epoch is not EpochDataset.prepare_epoch
        ]

    def prepare(self, scope: Scope) -> None:
        """Has ``prepare_epoch`` run now, in this thread, for the epoch of `scope`."""
        for member in self.prepares:
            call_user_code(scope, getattr, member, "epoch_state")

    def shard(self) -> None:
        for member in self.members:
            member._is_sharded = True

    def overlaps(self, other: EpochGroup) -> bool:
        return any(mine is theirs for mine in self.members for theirs in other.members)

    def revision(self) -> list[tuple[int, int]]:
        """Differs from an earlier value if copies made at that time are stale."""
        return [(member._revision, member.seed) for member in self.members]

    def catch_up(self, epochs: int) -> None:
        for member in self.members:
            member._catch_up(epochs)

    def warn_if_ahead(self, epochs: int) -> None:
        for member in self.members:
            if member._changes_each_epoch and member._own_epoch > member._first_epoch + epochs:
                warnings.warn(
                    f"{type(member).__name__}.on_epoch_end() has run ahead of this iterator, so "
                    "examples see the state of a later epoch. Leave calling it to the iterator, "
                    "and name an Evaluator's iterator over the same dataset in an EpochCounter",
                    RuntimeWarning,
                    stacklevel=1,
                )

    def serialize(self, serializer: Serializer) -> None:
        for number, member in enumerate(self.members):
            member.serialize(serializer[f"dataset{number}"])
            member._revision += is_loading(serializer)

    def resume(self, serializer: Serializer, epochs: int) -> None:
        """Loads a snapshot taken after `epochs`, first replaying the epoch ends that led to it.

        The replay restores what overrides of ``on_epoch_end`` do not save.
        """
        for number, member in enumerate(self.members):
            saved = serializer[f"dataset{number}"]
            done = member._own_epoch - member._first_epoch
            EpochDataset.serialize(member, saved)  # The replay needs the snapshot's seed.
            member._own_epoch = member._first_epoch + done
        self.catch_up(epochs)
        self.serialize(serializer)
