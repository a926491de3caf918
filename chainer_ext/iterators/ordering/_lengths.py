"""Batches within a budget of tokens."""

from __future__ import annotations

import functools

import numpy
from numpy.typing import ArrayLike

from chainer_ext import checks, messages
from chainer_ext.iterators.ordering._cursor import Batches
from chainer_ext.iterators.ordering._samplers import SizedSampler
from chainer_ext.protocols import Array, Indices

_BUCKET = 1.04  # Lengths within this ratio count as alike, which pads about 2%.


class LengthBatchSampler(SizedSampler):
    """A ``batch_sampler`` that gives SortaGrad on a dataset that is not sorted.

    While shuffling is off it serves the shortest examples first. While it is on, batches hold like
    lengths, come in random order, and have other members each epoch.

    Args:
        lengths: The length of each example, or an array of shape (n, k) with k lengths of each.
        max_tokens: The most that ``len(batch) * longest`` may be, in each column. A longer example
            gets a batch of its own.
        max_examples: The most examples in a batch. Give either limit, or both.
        longest_first: Serves the longest first instead, to run out of memory at once if at all.
    """

    setting_names = ("max_tokens", "max_examples", "longest_first")

    def __init__(
        self,
        lengths: ArrayLike,
        max_tokens: float | None = None,
        max_examples: int | None = None,
        *,
        longest_first: bool = False,
    ) -> None:
        self.lengths = array = numpy.asarray(lengths)
        if array.ndim not in (1, 2) or array.dtype.kind not in "iuf" or 0 in array.shape[1:]:
            raise ValueError(
                f"lengths must be numbers of shape (n,) or (n, k), not {messages.brief(array)}"
            )
        if array.size and not 0 <= array.min() <= array.max() < numpy.inf:
            raise ValueError("lengths must be finite and at least 0")
        if max_tokens is None and max_examples is None:
            raise ValueError("give max_tokens, max_examples or both")
        self.max_tokens, self.max_examples = max_tokens, max_examples
        self.longest_first = longest_first
        self._limits()
        if max_tokens is not None and (count := numpy.count_nonzero(self._longest() > max_tokens)):
            messages.warn(
                f"{count} examples are longer than max_tokens={max_tokens}, and each gets a batch "
                "of its own"
            )

    def _limits(self) -> tuple[float, int]:
        tokens, examples = numpy.inf, max(len(self.lengths), 1)
        if self.max_tokens is not None:
            tokens = checks.above("max_tokens", self.max_tokens)
        if self.max_examples is not None:
            examples = min(checks.whole("max_examples", self.max_examples), examples)
        return tokens, examples

    def _longest(self) -> Array:
        lengths = self.lengths
        return lengths if lengths.ndim == 1 else functools.reduce(numpy.maximum, lengths.T)

    def __call__(self, epoch: int, shuffle: bool) -> list[Indices]:
        """The batches of an epoch. It draws from ``numpy.random``, which our iterators seed."""
        return self._batches(shuffle).split()

    def _batches(self, shuffle: bool) -> Batches:
        longest = self._longest()
        if not len(longest):
            return Batches.of([])
        # The longest column decides the size of a batch; the others then save padding.
        columns = [longest] if self.lengths.size == len(longest) else [longest, *self.lengths.T]
        if shuffle:
            phase = numpy.random.random_sample()
            keys = [_buckets(column, phase) for column in columns]
            order = _swap_neighbours(_sort(numpy.random.permutation(len(longest)), keys))
            runs = keys[0][order]
        else:
            keys = [column.max() - column if self.longest_first else column for column in columns]
            order = _sort(numpy.arange(len(longest)), keys)
            runs = self._capacity(longest[order])
        starts = numpy.flatnonzero(numpy.concatenate([[True], runs[1:] != runs[:-1]]))
        del keys, runs
        capacities = self._capacity(numpy.maximum.reduceat(longest[order], starts))
        batches = Batches(order, _cut(starts, capacities, len(order)))
        return batches.take(numpy.random.permutation(len(batches.cuts))) if shuffle else batches

    def _capacity(self, lengths: Array) -> Indices:
        """How many examples of each length a batch can hold."""
        tokens, examples = self._limits()
        with numpy.errstate(divide="ignore"):
            fitting = numpy.divide(tokens, lengths, dtype=numpy.float64)
        return numpy.clip(fitting, 1, examples, out=fitting).astype(numpy.intp)

    def revise(self, batches: list[Indices]) -> list[Indices]:
        """Divides each batch that is beyond the limits into even parts."""
        if not batches:
            return batches
        joined = Batches.of(batches)
        return Batches(joined.order, self._cuts_within_limits(joined)).split()

    def _cuts_within_limits(self, batches: Batches) -> Indices:
        starts = batches.starts
        longest = numpy.maximum.reduceat(self._longest()[batches.order], starts)
        sizes = batches.cuts - starts
        parts = -(-sizes // self._capacity(longest))
        # For each new batch, which part of its old batch it is: 1, 2, 3, 1, 1, 2, ...
        numbers = numpy.arange(1, parts.sum() + 1) - (parts.cumsum() - parts).repeat(parts)
        cuts: Indices = starts.repeat(parts) + numbers * sizes.repeat(parts) // parts.repeat(parts)
        return cuts

    def _ranks(self, batches: Batches) -> Array:
        """Sorting by these gives the order of an unshuffled epoch."""
        longest = numpy.maximum.reduceat(self._longest()[batches.order], batches.starts)
        return -longest.astype(numpy.float64) if self.longest_first else longest


def _buckets(lengths: Array, phase: float) -> Array:
    scale = numpy.maximum(lengths, 1e-9, dtype=numpy.float64)
    numpy.log(scale, out=scale)
    scale /= numpy.log(_BUCKET)
    scale += 1000 + phase
    return scale.astype(numpy.uint16)


def _sort(order: Indices, keys: list[Array]) -> Indices:
    """Sorts stably by the first key, then the others. NumPy is quickest on 16 bits."""
    for key in reversed(keys):
        if key.dtype.kind in "iu" and key.max() < 2**16:
            key = key.astype(numpy.uint16, copy=False)
        order = order[numpy.argsort(key[order], kind="stable")]
    return order


def _swap_neighbours(order: Indices) -> Indices:
    """Varies the members of batches also where few examples have like lengths."""
    body = order[numpy.random.randint(2) :]
    pairs = body[: len(body) // 2 * 2].reshape(-1, 2)
    swapped = numpy.random.randint(2, size=len(pairs), dtype=bool)
    pairs[swapped] = pairs[swapped, ::-1]
    return order


def _cut(starts: Indices, capacities: Indices, size: int) -> Indices:
    """Fills batches greedily, a run of examples of one capacity at a time."""
    cuts: list[ArrayLike] = []
    opened, room = 0, 0  # Where the open batch begins, and how many it may hold.
    for start, stop, capacity in zip(starts, [*starts[1:], size], capacities):
        if start - opened >= capacity:
            opened = start
            cuts.append([start])
        room = capacity if opened == start else min(room, capacity)
        if opened + room <= stop:
            ends = numpy.arange(opened + room, stop + 1, capacity)
            cuts.append(ends)
            opened, room = ends[-1], capacity
    if opened < size:
        cuts.append([size])
    return numpy.concatenate(cuts).astype(numpy.intp)
