"""The iterator that loads in the trainer's process."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import chainer

from chainer_ext.iterators._base import ToggleableShuffling
from chainer_ext.iterators._cursor import Sampler, Segment, State
from chainer_ext.workers._codec import Failure


class ToggleableShufflingSerialIterator(ToggleableShuffling, chainer.iterators.SerialIterator):  # type: ignore[misc]
    """Chainer's ``SerialIterator``, seeded, exactly resumable, with shuffling that can be toggled.

    Args:
        dataset: Anything with ``__len__`` and ``__getitem__``.
        batch_size: The examples in a batch. It may be assigned later.
        repeat: If false, stops after one epoch.
        shuffle: If false, serves in index order until `start_shuffle`.
        order_sampler: Draws each epoch's order while shuffling.
        seed: Fixes the order and the randomness of all code that the iterator calls.
            None draws one from ``numpy.random``.
        last_batch: At an epoch's end, ``"wrap"`` fills the batch from the next epoch,
            ``"short"`` serves what is left, and ``"drop"`` leaves it out.
        converter: Runs on each batch where it is loaded. The batch then holds the result in
            ``.arrays``, and has no rows.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        repeat: bool = True,
        shuffle: bool | None = None,
        order_sampler: Sampler = None,
        *,
        seed: int | None = None,
        last_batch: str = "wrap",
        converter: Callable[..., Any] | None = None,
    ) -> None:
        self._shuffle = shuffle
        self._set_up(
            dataset, batch_size, repeat, shuffle, order_sampler, seed, last_batch, converter
        )

    def _load(self, segments: list[Segment], convert: bool, after: State | None) -> Any:
        try:
            return self._fetcher.load(segments, convert)
        except Exception as error:
            return Failure(error)
