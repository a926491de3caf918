"""Checks the arguments that say which batches an iterator serves."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, Union

from chainer_ext.core import Communicator, Dataset, T, checks, seeding
from chainer_ext.epochs import EpochGroup
from chainer_ext.ordering import (
    BatchSampler,
    OrderSampler,
    Planner,
    batch_ordering_for,
    ordering_for,
)


def with_shared_keywords(constructor: Callable[..., None]) -> Callable[[T], T]:
    """Shows the keywords of `constructor` in the signature of one that takes ``**options``."""

    def decorate(function: Any) -> Any:
        own, shared = inspect.signature(function), inspect.signature(constructor)
        parameters = [*own.parameters.values()][:-1]
        parameters += [x for x in shared.parameters.values() if x.name not in own.parameters]
        function.__signature__ = own.replace(parameters=parameters)
        return function

    return decorate


def make_planner(
    batch_size: int | None,
    repeat: bool,
    order_sampler: OrderSampler | None,
    batch_sampler: BatchSampler | None,
    last_batch: str,
) -> Planner:
    checks.one_of("last_batch", last_batch, ("wrap", "short", "drop"))
    if batch_sampler is None:
        ordering = ordering_for(checks.callable_or_none("order_sampler", order_sampler))
        return Planner(ordering, checks.whole("batch_size", batch_size), repeat, last_batch, {})
    if batch_size is not None or order_sampler is not None:
        raise conflict("order_sampler" if batch_size is None else "batch_size")
    if last_batch != "wrap":
        raise conflict("last_batch")
    return Planner(batch_ordering_for(batch_sampler), 0, repeat, last_batch, {})


def conflict(name: str) -> ValueError:
    return ValueError(f"{name} cannot be set beside a batch_sampler, which chooses whole batches")


Shard = Union[tuple[int, int], Communicator]


def join_ranks(shard: Shard | None, seed: int | None, dataset: Dataset) -> tuple[int, int, int]:
    """This rank, the number of ranks, and the seed that they share."""
    if shard is None:
        return 0, 1, seeding.resolve(seed)
    if isinstance(shard, (tuple, list)) and len(shard) == 2:
        size = checks.whole("the size of shard", shard[1], 1, checks.MAX_RANKS)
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
        checks.warn(
            f"under shard every rank needs the same dataset, but its length and seeds are {mine} "
            f"on rank {shard.rank} and {firsts} on rank 0"
        )
    return shard.rank, shard.size, seed
