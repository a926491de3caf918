"""Finds the epoch-counted datasets inside a dataset's wrappers, and handles them as one."""

from __future__ import annotations

import weakref
from collections.abc import Callable

from chainer_ext import messages
from chainer_ext.data.epochs._dataset import EpochDataset
from chainer_ext.protocols import Dataset, Serializer
from chainer_ext.serializing import is_loading, optional
from chainer_ext.user_code import inspection
from chainer_ext.user_code.calling import Scope, call_user_code, in_epoch


def is_indexable(value: object) -> bool:
    """Whether this may be a dataset, a wrapper of one, or a container of some."""
    kind = type(value)
    return hasattr(kind, "__getitem__") or (
        issubclass(kind, type) and hasattr(value, "__getitem__")
    )


#: The groups of the iterators that repeat, for as long as those live.
_training: weakref.WeakSet[EpochGroup] = weakref.WeakSet()
#: Two models may well be scored in a row. So many passes without any training are suspect.
_IDLE_PASSES = 3


def _find(dataset: object, may_hold: Callable[[object], bool]) -> list[EpochDataset]:
    found = inspection.find(dataset, lambda x: issubclass(type(x), EpochDataset), may_hold)
    return [each.value for each in found]


class EpochGroup:
    """The `EpochDataset`s found in a dataset."""

    def __init__(self, dataset: object, members: list[EpochDataset] | None = None) -> None:
        """`members` saves the walk, if the caller has found them."""
        self._is_evaluated = False
        #: How many batches its iterator has served.
        self._batches = 0
        #: How many the training had served at the end of each of this iterator's last passes.
        self._training_batches: tuple[int, ...] = ()
        members = _find(dataset, inspection.is_part_of_dataset) if members is None else members
        # Those that wrappers hold come first. Snapshots up to format 2 have no others.
        wrapped = _find(dataset, is_indexable) if members else []
        self.n_wrapped = len(wrapped)
        self.members = list({id(member): member for member in [*wrapped, *members]}.values())
        for member in self.members:
            member.seed  # noqa: B018  A seed must be drawn before workers copy the dataset.
        #: Whether a member overrides ``on_epoch_end``.
        self.changes_each_epoch = any(member._changes_each_epoch for member in self.members)
        #: The members that override ``prepare_epoch``.
        self.prepares = [
            member
            for member in self.members
            if type(member).prepare_epoch is not EpochDataset.prepare_epoch
        ]
        for member in self.prepares:
            member._generator_keys  # noqa: B018  Like the seed.

    @property
    def has_advanced(self) -> bool:
        """Whether an epoch has ended that may have changed a member, which cannot be undone."""
        return any(
            member._own_epoch != member._first_epoch
            and (member._changes_each_epoch or member._has_batches)
            for member in self.members
        )

    @property
    def has_batches(self) -> bool:
        """Whether a member's items are whole batches."""
        return any(member._has_batches for member in self.members)

    def length(self, dataset: Dataset, epoch: int) -> int:
        """That of `dataset` in an iterator's epoch. It may follow ``elapsed_epochs``."""
        return in_epoch(epoch, len, dataset) if self.members else len(dataset)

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
        for member in self._counted():
            member._catch_up(epochs)

    def note_epoch_end(self, has_just_ended: bool) -> None:
        """Says whether the batch that was last served has ended an epoch."""
        self._batches += 1
        for member in self._counted():
            member._has_just_ended_epoch = has_just_ended

    def note_evaluation(self) -> None:
        """Ends a pass in the training's epoch. If that never moves, the passes may be training."""
        served = sum(group._batches for group in list(_training) if self.overlaps(group))
        self._training_batches = (*self._training_batches, served)[-_IDLE_PASSES:]
        if self._training_batches.count(served) == _IDLE_PASSES and self.training_epoch() == 0:
            messages.warn(
                "this one-pass iterator stays in epoch 0, since it follows a repeating iterator "
                "over the same EpochDataset, which is not being read. If this one trains, delete "
                "the other. If epoch 0 is meant, call set_epoch(0)"
            )

    def training_epoch(self) -> int | None:
        """For a one-pass iterator: how many epochs a repeating one has ended of these datasets."""
        trained = self._trained()
        epochs = [x._own_epoch - x._first_epoch for x in self.members if id(x) in trained]
        return max(0, *epochs) if epochs else None

    def _trained(self) -> set[int]:
        groups = list(_training) if self._is_evaluated and self.members else ()
        return {id(member) for group in groups for member in group.members}

    def _counted(self) -> list[EpochDataset]:
        """The members whose epochs this group ends."""
        trained = self._trained()
        return [member for member in self.members if id(member) not in trained]

    def warn_if_ahead(self, epochs: int) -> None:
        for member in self.members:
            if member._changes_each_epoch and member._own_epoch > member._first_epoch + epochs:
                messages.warn(
                    f"{type(member).__name__}.on_epoch_end() has run ahead of this iterator, so "
                    "examples see the state of a later epoch. Leave calling it to the iterator, "
                    "and name an Evaluator's iterator over the same dataset in an EpochCounter"
                )

    def serialize(self, serializer: Serializer) -> None:
        for number, member in enumerate(self.members):
            member.serialize(serializer[f"dataset{number}"])
            member._serialize_generators(serializer, f"dataset{number}_generators")
            member._revision += is_loading(serializer)

    def resume(self, serializer: Serializer, epochs: int) -> None:
        """Loads a snapshot taken after `epochs`, first replaying the epoch ends that led to it.

        The replay restores what overrides of ``on_epoch_end`` do not save.
        """
        saved = []
        for number, member in enumerate(self.members):
            entries = serializer[f"dataset{number}"]
            if number < self.n_wrapped or optional(entries, "seed", None, None) is not None:
                saved.append((member, entries))
                member._serialize_generators(serializer, f"dataset{number}_generators")
        for member, entries in saved:
            done = member._own_epoch - member._first_epoch
            EpochDataset.serialize(member, entries)  # The replay needs the snapshot's seed.
            member._own_epoch = member._first_epoch + done
        self.catch_up(epochs)
        for member, entries in saved:
            member.serialize(entries)
            member._revision += 1
