"""Order samplers. They hold no state and draw from ``numpy.random``, which our iterators seed."""

from __future__ import annotations

import chainer
import numpy
from numpy.typing import ArrayLike

from chainer_ext.core import Indices, checks


class SizedSampler:
    """A sampler that holds a value for each example."""

    _VALUES = "lengths"

    def _check_size(self, size: int) -> None:
        if (count := len(getattr(self, self._VALUES))) != size:
            raise ValueError(f"{self._VALUES} has {count} entries for {size} examples")


class BufferShuffleOrderSampler(chainer.iterators.OrderSampler):  # type: ignore[misc]
    """The order in which examples leave a shuffle buffer that is filled in index order.

    No example comes more than ``buffer_size - 1`` places early, which keeps reads from disk local.
    """

    def __init__(self, buffer_size: int) -> None:
        self.buffer_size = checks.whole("buffer_size", buffer_size)

    def __call__(self, current_order: Indices, current_position: int) -> Indices:
        return self.reorder(numpy.arange(len(current_order)))

    def reorder(self, indices: Indices) -> Indices:
        """Orders the rest of an epoch, when shuffling starts in the middle of one."""
        stream = numpy.sort(indices)
        size = min(self.buffer_size, len(stream))
        # Each arrival takes a random slot and pushes out the one before it in that slot. The first
        # `size` fill the buffer, and as many imaginary ones at the end drain it.
        random_slots = numpy.random.randint(max(size, 1), size=len(stream) - size)
        slots = numpy.concatenate(
            [numpy.arange(size), random_slots, numpy.random.permutation(size)]
        )
        by_slot = numpy.argsort(slots, kind="stable")
        pushed_out = numpy.empty_like(by_slot)
        pushed_out[by_slot[1:]] = by_slot[:-1]
        order: Indices = stream[pushed_out[size:]]
        return order


class BucketOrderSampler(SizedSampler, chainer.iterators.OrderSampler):  # type: ignore[misc]
    """Shuffles, but keeps examples of like length in one batch, to cut padding.

    Args:
        lengths: The length of each example.
        batch_size: The iterator's batch size.
        pool_batches: How many batches are sorted together. More pads less; fewer mixes better.
    """

    def __init__(self, lengths: ArrayLike, batch_size: int, *, pool_batches: int = 100) -> None:
        self.lengths = numpy.asarray(lengths)
        if self.lengths.ndim != 1 or self.lengths.dtype.kind not in "iuf":
            raise TypeError(f"lengths must be a sequence of numbers, not {checks.brief(lengths)}")
        self.batch_size = checks.whole("batch_size", batch_size)
        self.pool_batches = checks.whole("pool_batches", pool_batches)

    def __call__(self, current_order: Indices, current_position: int) -> Indices:
        size = len(current_order)
        self._check_size(size)
        # The first examples complete the batch that began at `current_position` in the last epoch.
        head = (current_position - size) % self.batch_size if current_position else 0
        return self._arrange(numpy.arange(size), head)

    def reorder(self, indices: Indices) -> Indices:
        """Orders the rest of an epoch, when shuffling starts in the middle of one."""
        return self._arrange(indices, 0)

    def _arrange(self, indices: Indices, head: int) -> Indices:
        order: Indices = numpy.random.permutation(indices)
        body = order[head:]
        body = body[: len(body) - len(body) % self.batch_size]
        # Pools of even size: a small last one would pad nearly as much as a plain shuffle.
        count = len(body) // self.batch_size
        pools = numpy.arange(count) * -(-count // self.pool_batches) // max(count, 1)
        ranked = body[numpy.lexsort((self.lengths[body], pools.repeat(self.batch_size)))]
        body[:] = ranked.reshape(count, self.batch_size)[numpy.random.permutation(count)].ravel()
        return order
