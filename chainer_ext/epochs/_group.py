"""Finds the epoch-counted datasets inside a dataset's wrappers, and handles them as one."""

from __future__ import annotations

import weakref

from chainer_ext.core import Scope, Serializer, call_user_code, checks, is_loading, objects
from chainer_ext.epochs._dataset import EpochDataset


def is_indexable(value: object) -> bool:
    """Whether this may be a dataset, a wrapper of one, or a container of some."""
    return hasattr(type(value), "__getitem__")


#: The groups of the iterators that repeat, for as long as those live.
_training: weakref.WeakSet[EpochGroup] = weakref.WeakSet()


class EpochGroup:
    """The `EpochDataset`s found in a dataset."""

    def __init__(self, dataset: object) -> None:
        self._is_evaluated = False
        found = objects.find(dataset, lambda x: issubclass(type(x), EpochDataset), is_indexable)
        self.members: list[EpochDataset] = [each.value for each in found]
        #: Whether a member overrides ``on_epoch_end``.
        self.changes_each_epoch = any(member._changes_each_epoch for member in self.members)
        #: The members that override ``prepare_epoch``.
        self.prepares = [
            member
            for member in self.members
            if type(member).prepare_epoch is not EpochDataset.prepare_epoch
        ]

    def prepare(self, epoch: int, rank: int) -> None:
        """Has ``prepare_epoch`` run now, in this thread."""
        for member in self.prepares:
            call_user_code(Scope("prepare", (), epoch, rank), getattr, member, "epoch_state")

    def set_repeat(self, repeat: bool) -> None:
        """A one-pass iterator ends no epoch of a dataset that a repeating one reads."""
        self._is_evaluated = not repeat
        (_training.add if repeat and self.members else _training.discard)(self)

    def shard(self) -> None:
        for member in self.members:
            member._is_sharded = True

    def overlaps(self, other: EpochGroup) -> bool:
        return any(mine is theirs for mine in self.members for theirs in other.members)

    def revision(self) -> list[tuple[int, int]]:
        """Differs from an earlier value if copies made at that time are stale."""
        return [(member._revision, member.seed) for member in self.members]

    def catch_up(self, epochs: int) -> None:
        groups = list(_training) if self._is_evaluated and self.members else ()
        trained = {id(member) for group in groups for member in group.members}
        for member in self.members:
            if id(member) not in trained:
                member._catch_up(epochs)

    def warn_if_ahead(self, epochs: int) -> None:
        for member in self.members:
            if member._changes_each_epoch and member._own_epoch > member._first_epoch + epochs:
                checks.warn(
                    f"{type(member).__name__}.on_epoch_end() has run ahead of this iterator, so "
                    "examples see the state of a later epoch. Leave calling it to the iterator, "
                    "and name an Evaluator's iterator over the same dataset in an EpochCounter"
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
