"""The ways to draw a bootstrap item.

The plain schemes serve a view without strata, groups or weights, and seeds rely on their draws.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy
from numpy.random import PCG64, Generator

from chainer_ext.data.bootstrap._split import Split
from chainer_ext.data.bootstrap._units import runs, shares
from chainer_ext.protocols import Array, Indices


class Sizes(NamedTuple):
    n_items: int
    item: int
    block: int


class Scheme:
    def __init__(self, split: Split, sizes: Sizes) -> None:
        self.split, self.sizes = split, sizes

    def needs(self) -> tuple[int, str]:
        """The fewest training rows, and what needs them."""
        return self.sizes.item, f"virtual_batch_size={self.sizes.item}"

    def has_one_draw(self) -> bool:
        """Whether all the items of an epoch would hold the same rows."""
        return False

    def prepare(self, bits: PCG64) -> Any:
        """The state of an epoch."""
        return self.split.units.permuted(bits, self.split.held_out.units)

    def draw(self, state: Any, index: int, rng: Generator) -> Indices:
        """The units of an item."""
        raise NotImplementedError

    def _quotas(self, rng: Generator) -> tuple[Indices, Indices, Indices]:
        """For each stratum: where its units begin, how many it has, and how many to draw."""
        left, rows = self.split.held_out.left, self.split.n_training_rows
        quotas = shares(left, self.sizes.item, rows, int(rng.integers(rows)))
        return left.cumsum() - left, left, quotas


class Blocks(Scheme):
    def has_one_draw(self) -> bool:
        return self.split.n_training_rows < self.sizes.item + self.sizes.block

    def draw(self, state: Indices, index: int, rng: Generator) -> Indices:
        return _choose_blocks(state, self.sizes.item, self.sizes.block, rng)


class SharedBlocks(Scheme):
    """A block holds each stratum's share of its rows."""

    def has_one_draw(self) -> bool:
        return self.split.n_training_rows == self.sizes.item

    def draw(self, state: Indices, index: int, rng: Generator) -> Indices:
        parts, n_blocks = [], self.sizes.item // self.sizes.block
        for start, size, quota in zip(*(each.tolist() for each in self._quotas(rng))):
            block = max(quota // n_blocks, 1)
            block = block if -(-quota // block) <= size // block else 1
            if quota:
                parts.append(_choose_blocks(state[start : start + size], quota, block, rng))
        return numpy.concatenate(parts)


def _choose_blocks(units: Indices, count: int, block: int, rng: Generator) -> Indices:
    blocks = units[: len(units) - len(units) % block].reshape(-1, block)
    return blocks[rng.choice(len(blocks), -(-count // block), False)].ravel()[:count]


class Partition(Scheme):
    def needs(self) -> tuple[int, str]:
        count, size, _ = self.sizes
        reason = f"a partition into n_virtual_batches={count} of virtual_batch_size={size}"
        return count * size, reason

    def draw(self, state: Indices, index: int, rng: Generator) -> Indices:
        return state[index * self.sizes.item : (index + 1) * self.sizes.item].copy()


class SharedPartition(Partition):
    """Evenly spaced units are dealt to the items in turn, so each gets every stratum's share."""

    def prepare(self, bits: PCG64) -> tuple[Indices, int]:
        return super().prepare(bits), int(bits.random_raw()) % self.split.n_training_rows

    def draw(self, state: tuple[Indices, int], index: int, rng: Generator) -> Indices:  # type: ignore[override]
        (units, offset), rows = state, self.split.n_training_rows
        total = self.sizes.n_items * self.sizes.item
        end = -((offset - len(units) * total) // rows)
        turns = numpy.arange(index, end, self.sizes.n_items, dtype=numpy.intp)
        return units.take((turns * rows + offset) // total)


class Replacement(Scheme):
    def needs(self) -> tuple[int, str]:
        return 1, "drawing with replacement"

    def draw(self, state: Any, index: int, rng: Generator) -> Indices:
        return state.take(rng.integers(len(state), size=self.sizes.item))  # type: ignore[no-any-return]


class SharedReplacement(Replacement):
    def draw(self, state: Indices, index: int, rng: Generator) -> Indices:
        starts, sizes, quotas = self._quotas(rng)
        places: Indices = (rng.random(quotas.sum()) * sizes.repeat(quotas)).astype(numpy.intp)
        places += starts.repeat(quotas)
        return state[places]


class WeightedReplacement(Replacement):
    def __init__(self, split: Split, sizes: Sizes, weights: Array) -> None:
        super().__init__(split, sizes)
        self._weights = weights

    def prepare(self, bits: PCG64) -> tuple[Indices, Array]:
        """The rows, and bounds between them that rise by 1 over each stratum."""
        rows, left = super().prepare(bits), self.split.held_out.left
        bounds = self._weights[rows]
        for number, part in enumerate(numpy.split(bounds, left.cumsum()[:-1])):
            if len(part) and not part.any():
                raise ValueError(
                    "weights are 0 for all the training rows, or for those of a stratum"
                )
            part /= part.max(initial=0)
            part.cumsum(out=part)
            part /= part.max(initial=0)
            part += number
        return rows, bounds

    def draw(self, state: tuple[Indices, Array], index: int, rng: Generator) -> Indices:
        (rows, bounds), quotas = state, self._quotas(rng)[2]
        strata = numpy.arange(len(quotas), dtype=float).repeat(quotas)
        points = numpy.minimum(strata + rng.random(len(strata)), numpy.nextafter(strata + 1, 0))
        order, places = points.argsort(), numpy.empty(len(points), numpy.intp)
        places[order] = bounds.searchsorted(points[order], "right")  # In order, it stays in cache.
        return rows[places]


class MovingBlocks(Scheme):
    def has_one_draw(self) -> bool:
        return self.split.n_training_rows == self.sizes.block

    def needs(self) -> tuple[int, str]:
        block = self.sizes.block
        if self.split.n_training_rows >= block and not len(self.prepare(PCG64(0))[1]):
            raise ValueError(f"validation_rows leave no run of real_batch_size={block} rows")
        return block, f"a run of real_batch_size={block}"

    def prepare(self, bits: PCG64) -> tuple[Indices, Indices]:
        """Where each stretch between held-out rows begins, and how many blocks can start in it."""
        edges = numpy.concatenate([[-1], self.split.held_out.rows, [self.split.units.length]])
        room = numpy.diff(edges) - self.sizes.block
        return edges[:-1][room > 0] + 1, room[room > 0]

    def draw(self, state: tuple[Indices, Indices], index: int, rng: Generator) -> Indices:
        (starts, room), block = state, self.sizes.block
        ends = room.cumsum()
        picks = rng.integers(ends[-1], size=self.sizes.item // block)
        stretches = ends.searchsorted(picks, "right")
        return runs((starts - ends + room)[stretches] + picks, numpy.full(len(picks), block))


#: For each name: the plain scheme, and that for strata or groups.
SCHEMES: dict[str, tuple[Callable[[Split, Sizes], Scheme], ...]] = {
    "blocks": (Blocks, SharedBlocks),
    "partition": (Partition, SharedPartition),
    "replacement": (Replacement, SharedReplacement),
    "moving": (MovingBlocks,),
}
