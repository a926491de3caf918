"""Order samplers. They hold no state and draw from ``numpy.random``, which our iterators seed."""

from __future__ import annotations

from typing import Any

import chainer
import numpy
from numpy.typing import ArrayLike

from chainer_ext import checks, messages
from chainer_ext.protocols import Indices


class Sampler:
    """What our samplers share."""

    setting_names: tuple[str, ...] = ()

    def __repr__(self) -> str:
        settings = [f"{name}={messages.brief(getattr(self, name))}" for name in self.setting_names]
        return f"{type(self).__name__}({', '.join(settings)})"


class SizedSampler(Sampler):
    """A sampler that has a value for each example of one dataset."""

    _VALUES = "lengths"

    def check_size(self, size: int) -> None:
        count = len(getattr(self, self._VALUES))
        if count != size:
            raise ValueError(f"{self._VALUES} has {count} entries for {size} examples")


class BufferShuffleOrderSampler(Sampler, chainer.iterators.OrderSampler):  # type: ignore[misc]
    """The order in which examples leave a shuffle buffer that is filled in index order.

    No example comes more than ``buffer_size - 1`` places early. Some come far later, so for reads
    that must stay local there is `BlockShuffleOrderSampler`.
    """

    setting_names = ("buffer_size",)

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

    setting_names = ("batch_size", "pool_batches")

    def __init__(self, lengths: ArrayLike, batch_size: int, *, pool_batches: int = 100) -> None:
        self.lengths = numpy.asarray(lengths)
        if self.lengths.ndim != 1 or self.lengths.dtype.kind not in "iuf":
            raise TypeError(f"lengths must be a sequence of numbers, not {messages.brief(lengths)}")
        self.batch_size = checks.whole("batch_size", batch_size)
        self.pool_batches = checks.whole("pool_batches", pool_batches)

    def __call__(self, current_order: Indices, current_position: int) -> Indices:
        size = len(current_order)
        self.check_size(size)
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
        pools = _even_groups(count, self.pool_batches)
        ranked = body[numpy.lexsort((self.lengths[body], pools.repeat(self.batch_size)))]
        body[:] = ranked.reshape(count, self.batch_size)[numpy.random.permutation(count)].ravel()
        return order


class BlockShuffleOrderSampler(Sampler, chainer.iterators.OrderSampler):  # type: ignore[misc]
    """Shuffles, but keeps reads local: a cache of `window` blocks loads each block once an epoch.

    Each epoch takes the blocks in a new order, up to `window` at a time, and shuffles
    their examples.

    Args:
        block_size: The consecutive examples in a block, or a list with the size of each block.
        window: How many blocks are mixed. More shuffles better, and needs a larger cache.
    """

    setting_names = ("block_size", "window")

    def __init__(self, block_size: int | ArrayLike, window: int = 8) -> None:
        self.window = checks.whole("window", window)
        self._size = 0
        sizes = numpy.asarray(block_size)
        self.block_size: Any = sizes if sizes.ndim else checks.whole("block_size", block_size)
        if sizes.ndim > 1 or sizes.dtype.kind not in "iu" or sizes.min(initial=0) < 0:
            raise ValueError(
                f"block_size must be a size or a list of sizes, not {messages.brief(block_size)}"
            )

    def check_size(self, size: int) -> None:
        """Also notes the size, which tells a short last block from one that is partly served."""
        self._size = size
        if not isinstance(self.block_size, int) and (total := self.block_size.sum()) != size:
            raise ValueError(f"the sizes in block_size add up to {total} for {size} examples")

    def __call__(self, current_order: Indices, current_position: int) -> Indices:
        self.check_size(len(current_order))
        return self.reorder(numpy.arange(len(current_order)))

    def reorder(self, indices: Indices) -> Indices:
        """Orders the rest of an epoch. Blocks that are partly served are cached, so come first."""
        order: Indices = numpy.random.permutation(indices)
        sizes = self.block_size
        size = max(self._size, order.max(initial=-1) + 1)
        if isinstance(sizes, int):
            blocks = order // sizes
            sizes = numpy.minimum(size - numpy.arange(0, size, sizes), sizes)
        else:
            blocks = sizes.cumsum().searchsorted(order, "right")
        counts = numpy.bincount(blocks, minlength=len(sizes))
        is_begun = counts < sizes
        waiting = numpy.random.permutation(numpy.flatnonzero((counts > 0) & ~is_begun))
        windows = numpy.zeros(len(counts), numpy.min_scalar_type(len(counts)))
        # Windows are equally full: a last one of a single block would mix nothing.
        windows[waiting] = _even_groups(len(waiting), self.window) + 1
        return order[numpy.argsort(windows[blocks], kind="stable")]


def _even_groups(count: int, most: int) -> Indices:
    """Numbers `count` items by their group, in the fewest groups of at most `most`."""
    n_groups = -(-count // most)
    return numpy.arange(count, dtype=numpy.intp) * n_groups // max(count, 1)
