"""Checks the arguments that say which batches an iterator serves."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, TypedDict, Union

import chainer

from chainer_ext import checks, messages
from chainer_ext.data.epochs import EpochGroup
from chainer_ext.iterators.ordering import (
    BatchSampler,
    LengthBatchSampler,
    OrderSampler,
    Planner,
    batch_ordering_for,
    ordering_for,
)
from chainer_ext.protocols import Communicator, Converter, from_all_ranks
from chainer_ext.user_code import randomness

Shard = Union[tuple[int, int], Communicator]
LastBatch = Literal["wrap", "short", "drop"]
OnError = Literal["raise", "skip", "replace"]
OnResize = Literal["raise", "restart_epoch"]
StartMethod = Literal["fork", "forkserver", "spawn"]


class WorkerKeywords(TypedDict, total=False):
    """What `make_iterators` passes on to both iterators. Not every class takes each."""

    seed: int | None
    converter: Converter | None
    shard: Shard | None
    on_error: OnError
    max_errors: int
    on_resize: OnResize
    n_prefetch: int
    shared_mem: int | None
    dataset_timeout: float | None
    maxtasksperchild: int | None
    start_method: StartMethod | None
    worker_init: Callable[[int], object] | None


class Options(WorkerKeywords, total=False):
    """An iterator's keywords, but for its number of workers."""

    repeat: bool
    shuffle: bool | None
    order_sampler: OrderSampler | None
    batch_sampler: BatchSampler | None
    last_batch: LastBatch


def make_planner(
    batch_size: int | None,
    repeat: bool,
    order_sampler: OrderSampler | None,
    batch_sampler: BatchSampler | None,
    last_batch: str,
) -> Planner:
    checks.one_of("last_batch", last_batch, ("wrap", "short", "drop"))
    if batch_sampler is None:
        if callable(batch_size) or isinstance(batch_size, list):
            is_order = isinstance(batch_size, chainer.iterators.OrderSampler)
            raise TypeError(
                f"batch_size must be an integer: pass {messages.brief(batch_size)} as "
                + ("order_sampler=" if is_order else "batch_sampler=")
            )
        ordering = ordering_for(order_sampler)
        return Planner(ordering, checks.whole("batch_size", batch_size), repeat, last_batch, {})
    if isinstance(batch_sampler, chainer.iterators.OrderSampler):
        raise TypeError(
            f"a {type(batch_sampler).__name__} gives the order of single examples: pass it as "
            "order_sampler=, beside a batch_size"
        )
    if batch_size is not None or order_sampler is not None:
        raise conflict("order_sampler" if batch_size is None else "batch_size")
    if last_batch != "wrap":
        raise conflict("last_batch")
    return Planner(batch_ordering_for(batch_sampler), 0, repeat, last_batch, {})


def conflict(name: str) -> ValueError:
    return ValueError(f"{name} cannot be set beside a batch_sampler, which chooses whole batches")


def checked_order_sampler(sampler: OrderSampler | None) -> OrderSampler | None:
    if isinstance(sampler, LengthBatchSampler):
        raise TypeError(
            f"a {type(sampler).__name__} gives whole batches: pass it as batch_sampler=, "
            "without a batch_size"
        )
    return checks.callable_or_none("order_sampler", sampler)


def join_ranks(
    shard: Shard | None, seed: int | None, length: int, datasets: EpochGroup
) -> tuple[int, int, int]:
    """This rank, the number of ranks, and the seed that they share."""
    if shard is None:
        return 0, 1, randomness.resolve_seed(seed)
    if isinstance(shard, (tuple, list)) and len(shard) == 2:
        size = checks.whole("the size of shard", shard[1], 1, checks.MAX_RANKS)
        rank = checks.whole("the rank of shard", shard[0], 0, size - 1)
        if seed is None:
            raise ValueError("shard=(rank, size) needs seed=, the same on every rank")
        return rank, size, randomness.resolve_seed(seed)
    if isinstance(shard, (tuple, list)) or not hasattr(shard, "allreduce_obj"):
        raise ValueError(
            f"shard must be (rank, size) or a ChainerMN communicator, not {messages.brief(shard)}"
        )
    mine = randomness.resolve_seed(seed), length, [member.seed for member in datasets.members]
    seeds, lengths, datasets_seeds = zip(*from_all_ranks(shard, mine))
    for rank in range(1, shard.size):  # Every rank raises, so that none is left waiting.
        if lengths[rank] != lengths[0]:
            raise ValueError(
                f"under shard every rank needs the whole dataset, but it has {lengths[0]} examples "
                f"on rank 0 and {lengths[rank]} on rank {rank}"
            )
        if datasets_seeds[rank] != datasets_seeds[0]:
            raise ValueError(
                f"under shard the dataset needs the same seed= on every rank, but has "
                f"{datasets_seeds[0]} on rank 0 and {datasets_seeds[rank]} on rank {rank}"
            )
    return shard.rank, shard.size, seeds[0]
