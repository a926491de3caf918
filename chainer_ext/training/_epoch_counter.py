"""Carries the trainer's epoch to datasets and iterators that cannot count it themselves."""

from __future__ import annotations

from typing import Any

import chainer

from chainer_ext import messages
from chainer_ext.data.epochs import EpochGroup
from chainer_ext.iterators import unwrap
from chainer_ext.protocols import Serializer
from chainer_ext.serializing import is_loading, optional
from chainer_ext.training._protocols import Trainer
from chainer_ext.training._targets import PRIORITY_FIRST, as_list, is_follower, iterators_of


class EpochCounter(chainer.training.Extension):  # type: ignore[misc]
    """Makes its targets follow the trainer's epoch, and saves them in the trainer's snapshots.

    Args:
        targets: One target, or a list or dict of them. Each is an `EpochDataset`, wrapped or not,
            one of Chainer's iterators over such, or one of ours, such as an Evaluator's.
    """

    priority = PRIORITY_FIRST

    def __init__(self, targets: Any) -> None:
        self._given: list[Any] = []
        datasets = []
        for target in map(unwrap, as_list("targets", targets)):
            if is_follower(target):
                continue
            is_iterator = isinstance(target, chainer.dataset.Iterator)
            dataset = getattr(target, "dataset", None) if is_iterator else target
            if not _is_ours(target) and not EpochGroup(dataset).members:
                raise TypeError(
                    "targets must be EpochDatasets, iterators over them, or chainer_ext's "
                    f"iterators, not {messages.brief(target)}"
                )
            self._given += [target] if is_iterator else []
            datasets += EpochGroup(dataset).members
        self._datasets = EpochGroup(datasets)
        self._followers: list[Any] = []
        self._updater: Any = None

    def initialize(self, trainer: Trainer) -> None:
        self._updater = trainer.updater
        others = iterators_of(trainer)
        main = unwrap(others.get("main"))
        readers = [
            iterator
            for iterator in map(unwrap, others.values())
            if self._datasets.overlaps(EpochGroup(getattr(iterator, "dataset", None)))
        ]
        iterators = {id(iterator): iterator for iterator in [*self._given, *readers]}.values()
        # The main iterator's epochs are the trainer's, and it knows them ahead of time.
        self._followers = [it for it in iterators if _is_ours(it) and it is not main]
        for iterator in iterators:
            if not _is_ours(iterator):
                _warn_if_wrong(iterator, iterator is main)
        self._follow()

    def __call__(self, trainer: Trainer) -> None:
        if self._updater is not trainer.updater:
            self.initialize(trainer)
        self._follow()

    def _follow(self) -> None:
        epoch = self._updater.epoch
        self._datasets.catch_up(epoch)
        if self._datasets.members:
            self._datasets.note_epoch_end(bool(getattr(self._updater, "is_new_epoch", False)))
        for iterator in self._followers:
            iterator.set_epoch(epoch)

    def serialize(self, serializer: Serializer) -> None:
        ours = [iterator for iterator in self._given if _is_ours(iterator)]
        if not is_loading(serializer):
            serializer("epoch", self._updater.epoch if self._updater else 0)
            self._datasets.serialize(serializer)
        elif (epoch := optional(serializer, "epoch", None, None)) is not None:
            self._datasets.resume(serializer, int(epoch))
        else:
            ours = []  # The snapshot is of a run without this extension.
        for number, iterator in enumerate(ours):
            iterator.serialize(serializer[f"iterator{number}"])
        # snapshot(autoload=True) loads after `initialize`, and the updater before extensions.
        if is_loading(serializer) and self._updater is not None:
            self._follow()


def _is_ours(target: Any) -> bool:
    return isinstance(target, chainer.dataset.Iterator) and hasattr(target, "set_epoch")


def _warn_if_wrong(iterator: Any, is_main: bool) -> None:
    batch_size = getattr(iterator, "batch_size", 1) or 1
    if isinstance(iterator, chainer.iterators.MultiprocessIterator):
        problem = "its workers keep their own copies of the dataset"
    elif isinstance(iterator, chainer.iterators.MultithreadIterator) and is_main:
        problem = "it loads ahead of the trainer"
    elif is_main and getattr(iterator, "_epoch_size", 0) % batch_size:
        problem = "some of its batches span two epochs"
    else:
        return
    messages.warn(
        f"examples will see a wrong epoch under {type(iterator).__name__}, because {problem}: "
        "use chainer_ext's iterators"
    )
