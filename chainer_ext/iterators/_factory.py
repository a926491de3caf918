"""The usual pair of iterators in one call."""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING, Any, overload

from chainer_ext import checks
from chainer_ext.data.columns import as_dataset
from chainer_ext.iterators._arguments import LastBatch, WorkerKeywords
from chainer_ext.iterators._base import BaseIterator
from chainer_ext.iterators._multiprocess import MultiprocessIterator
from chainer_ext.iterators._multithread import MultithreadIterator
from chainer_ext.iterators._serial import SerialIterator
from chainer_ext.iterators.ordering import BatchSampler, OrderSampler
from chainer_ext.protocols import Dataset
from chainer_ext.user_code import randomness

if TYPE_CHECKING:
    from typing_extensions import Unpack


@overload
def make_iterators(
    train: Any,
    test: None,
    batch_size: int | None = ...,
    *,
    test_batch_size: int | None = ...,
    shuffle: bool | None = ...,
    order_sampler: OrderSampler | None = ...,
    batch_sampler: BatchSampler | None = ...,
    last_batch: LastBatch = ...,
    n_processes: int | None = ...,
    n_threads: int | None = ...,
    **options: Unpack[WorkerKeywords],
) -> tuple[BaseIterator, None]: ...


@overload
def make_iterators(
    train: Any,
    test: Dataset,
    batch_size: int | None = ...,
    *,
    test_batch_size: int | None = ...,
    shuffle: bool | None = ...,
    order_sampler: OrderSampler | None = ...,
    batch_sampler: BatchSampler | None = ...,
    last_batch: LastBatch = ...,
    n_processes: int | None = ...,
    n_threads: int | None = ...,
    **options: Unpack[WorkerKeywords],
) -> tuple[BaseIterator, BaseIterator]: ...


def make_iterators(
    train: Any,
    test: Any,
    batch_size: int | None = None,
    *,
    test_batch_size: int | None = None,
    shuffle: bool | None = None,
    order_sampler: OrderSampler | None = None,
    batch_sampler: BatchSampler | None = None,
    last_batch: LastBatch = "wrap",
    n_processes: int | None = None,
    n_threads: int | None = None,
    **options: Unpack[WorkerKeywords],
) -> tuple[BaseIterator, BaseIterator | None]:
    """Returns a repeating iterator over `train` and a one-pass one, in index order, over `test`.

    Args:
        train: A dataset, or a tuple or dict of columns, such as ``(X, y)``. Those of pandas,
            Polars, Arrow, SciPy, h5py and zarr are read by position.
        test: Likewise, or None for no second iterator.
        test_batch_size: By default, `batch_size`.
        shuffle: For the training iterator.
        order_sampler: For the training iterator.
        batch_sampler: For the training iterator. `batch_size` then serves the test iterator only.
        last_batch: For the training iterator.
        n_processes: The workers of each iterator. None or 0 gives serial iterators.
        n_threads: The threads of each iterator, in place of processes.
        options: For both iterators, such as ``converter``. The test iterator gets another seed,
            which ``seed`` fixes. Under ``on_error="replace"``, it skips. ``shard`` is for the
            training iterator alone, so every rank can evaluate the whole test set.
    """
    known = [*inspect.signature(make_iterators).parameters, *WorkerKeywords.__annotations__]
    checks.refuse_unknown("make_iterators", options, known)
    keywords: dict[str, Any] = dict(options)
    kind: Any = SerialIterator
    if n_processes is not None and checks.whole("n_processes", n_processes, minimum=0):
        kind = MultiprocessIterator
        keywords["n_processes"] = n_processes
    if n_threads is not None and checks.whole("n_threads", n_threads, minimum=0):
        if n_processes:
            raise ValueError(f"give n_processes={n_processes} or n_threads={n_threads}, not both")
        kind = MultithreadIterator
        keywords["n_threads"] = n_threads
    if test_batch_size is not None:
        checks.whole("test_batch_size", test_batch_size)
    test_batch_size = test_batch_size or batch_size
    if test is not None and batch_sampler is not None and test_batch_size is None:
        raise ValueError("batch_sampler is for the training iterator alone: give test_batch_size")
    train_iterator = kind(
        as_dataset("train", train),
        None if batch_sampler is not None and test is not None else batch_size,
        shuffle=shuffle,
        order_sampler=order_sampler,
        batch_sampler=batch_sampler,
        last_batch=last_batch,
        **keywords,
    )
    if test is None:
        return train_iterator, None
    if keywords.get("on_error") == "replace":  # A substitute would count twice in an evaluation.
        keywords["on_error"] = "skip"
    if keywords.get("seed") is not None:  # Or both sets would get the same random draws.
        keywords["seed"] = randomness.number("test", keywords["seed"])
    shard = keywords.pop("shard", None)
    test_iterator = kind(as_dataset("test", test), test_batch_size, False, False, **keywords)
    test_iterator._is_whole_on_all_ranks = shard is not None
    return train_iterator, test_iterator
