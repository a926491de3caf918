"""Checks the arguments that say which batches an iterator serves."""

from __future__ import annotations

import warnings
from typing import NamedTuple, Union

from chainer_ext.core import Communicator, Dataset, checks, seeding
from chainer_ext.epochs import EpochGroup
from chainer_ext.ordering import (
    BatchSampler,
    OrderSampler,
    Planner,
    batch_ordering_for,
    ordering_for,
)


class OrderArguments(NamedTuple):
    batch_size: int | None
    repeat: bool
    shuffle: bool | None
    order_sampler: OrderSampler | None
    batch_sampler: BatchSampler | None
    last_batch: str

    def planner(self) -> Planner:
        last_batch = checks.one_of("last_batch", self.last_batch, ("wrap", "short", "drop"))
        if self.batch_sampler is not None:
            defaults = {"batch_size": None, "order_sampler": None, "last_batch": "wrap"}
            for name in defaults:
                if getattr(self, name) != defaults[name]:
                    raise conflict(name)
            return Planner(batch_ordering_for(self.batch_sampler), 0, self.repeat, last_batch, {})
        if self.shuffle and self.order_sampler is not None:
            raise ValueError(
                f"shuffle={self.shuffle!r} conflicts with an order_sampler: pass shuffle=None to "
                "use the sampler now, or shuffle=False to use it once shuffling starts"
            )
        ordering = ordering_for(checks.callable_or_none("order_sampler", self.order_sampler))
        batch_size = checks.whole("batch_size", self.batch_size)
        return Planner(ordering, batch_size, self.repeat, last_batch, {})


def conflict(name: str) -> ValueError:
    return ValueError(f"{name} cannot be set beside a batch_sampler, which chooses whole batches")


Shard = Union[tuple[int, int], Communicator]


def join_ranks(shard: Shard | None, seed: int | None, dataset: Dataset) -> tuple[int, int, int]:
    """This rank, the number of ranks, and the seed that they share."""
    if shard is None:
        return 0, 1, seeding.resolve(seed)
    if isinstance(shard, (tuple, list)) and len(shard) == 2:
        size = checks.whole("the size of shard", shard[1])
        rank = checks.whole("the rank of shard", shard[0], 0, size - 1)
        if seed is None:
            raise ValueError("shard=(rank, size) needs seed=, the same on every rank")
        return rank, size, seeding.resolve(seed)
    if isinstance(shard, (tuple, list)) or not hasattr(shard, "bcast_obj"):
        raise ValueError(
            f"shard must be (rank, size) or a ChainerMN communicator, not {checks.brief(shard)}"
        )
    mine = len(dataset), [member.seed for member in EpochGroup(dataset).members]
    own = seeding.resolve(seed), mine
    seed, firsts = shard.bcast_obj(None if shard.rank else own)
    if mine != firsts:  # An error on some ranks only would leave the others waiting.
        warnings.warn(
            f"under shard every rank needs the same dataset, but its length and seeds are {mine} "
            f"on rank {shard.rank} and {firsts} on rank 0",
            RuntimeWarning,
            stacklevel=4,
        )
    return shard.rank, shard.size, seed
