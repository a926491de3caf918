"""The switch of SortaGrad."""

from __future__ import annotations

from typing import Any

import chainer

from chainer_ext import messages
from chainer_ext.protocols import Serializer
from chainer_ext.serializing import optional
from chainer_ext.training._protocols import Trainer
from chainer_ext.training._targets import PRIORITY_FIRST, as_list, is_follower


class ShufflingEnabler(chainer.training.Extension):  # type: ignore[misc]
    """Starts shuffling the first time its trigger fires, in iterators that are not shuffling yet.

    Args:
        iterators: One object with ``start_shuffle()``, or a list or dict of them.
    """

    trigger = (1, "epoch")
    priority = PRIORITY_FIRST

    def __init__(self, iterators: Any) -> None:
        self._iterators = [it for it in as_list("iterators", iterators) if not is_follower(it)]
        for iterator in self._iterators:
            if not hasattr(iterator, "start_shuffle"):
                raise TypeError(
                    f"iterators must have start_shuffle(), which {iterator!r} lacks: use "
                    "chainer_ext's SerialIterator, MultiprocessIterator or MultithreadIterator"
                )
        self._done = False

    def initialize(self, trainer: Trainer) -> None:
        are_shuffling = [getattr(iterator, "shuffling", False) for iterator in self._iterators]
        is_fresh = not (trainer.updater.iteration or self._done)
        if is_fresh and are_shuffling and all(are_shuffling):
            messages.warn(
                "ShufflingEnabler has nothing to switch on, since its iterators are shuffling "
                "already: make them with shuffle=False"
            )

    def __call__(self, trainer: Trainer | None = None) -> None:
        if self._done:
            return
        for iterator in self._iterators:
            if not getattr(iterator, "shuffling", False):
                iterator.start_shuffle()
        self._done = True

    def serialize(self, serializer: Serializer) -> None:
        self._done = bool(optional(serializer, "done", self._done, False))
