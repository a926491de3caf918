"""The usual pair of iterators in one call."""

from __future__ import annotations

from typing import Any

import chainer

from chainer_ext.core import checks
from chainer_ext.iterators._base import ToggleableShuffling
from chainer_ext.iterators._multiprocess import ToggleableShufflingMultiprocessIterator
from chainer_ext.iterators._multithread import ToggleableShufflingMultithreadIterator
from chainer_ext.iterators._serial import ToggleableShufflingSerialIterator
from chainer_ext.ordering import BatchSampler, OrderSampler
from chainer_ext.sources import as_column


def make_iterators(
    train: Any,
    test: Any,
    batch_size: int | None = None,
    *,
    test_batch_size: int | None = None,
    shuffle: bool | None = None,
    order_sampler: OrderSampler | None = None,
    batch_sampler: BatchSampler | None = None,
    last_batch: str = "wrap",
    n_processes: int | None = None,
    n_threads: int | None = None,
    **options: Any,
) -> tuple[ToggleableShuffling, ToggleableShuffling | None]:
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
        options: For both iterators, such as ``seed`` and ``converter``. Under
            ``on_error="replace"``, the test iterator skips.
    """
    kind: Any = ToggleableShufflingSerialIterator
    if n_processes is not None and checks.whole("n_processes", n_processes, minimum=0):
        kind = ToggleableShufflingMultiprocessIterator
        options["n_processes"] = n_processes
    if n_threads is not None and checks.whole("n_threads", n_threads, minimum=0):
        if n_processes:
            raise ValueError(f"give n_processes={n_processes} or n_threads={n_threads}, not both")
        kind = ToggleableShufflingMultithreadIterator
        options["n_threads"] = n_threads
    if test_batch_size is not None:
        checks.whole("test_batch_size", test_batch_size)
    test_batch_size = test_batch_size or batch_size
    if test is not None and batch_sampler is not None and test_batch_size is None:
        raise ValueError("batch_sampler is for the training iterator alone: give test_batch_size")
    train_iterator = kind(
        _as_dataset("train", train),
        None if batch_sampler is not None and test is not None else batch_size,
        shuffle=shuffle,
        order_sampler=order_sampler,
        batch_sampler=batch_sampler,
        last_batch=last_batch,
        **options,
    )
    if test is None:
        return train_iterator, None
    if options.get("on_error") == "replace":  # A spare would count twice in an evaluation.
        options["on_error"] = "skip"
    return train_iterator, kind(_as_dataset("test", test), test_batch_size, False, False, **options)


def _as_dataset(name: str, data: Any) -> Any:
    is_dict = isinstance(data, dict) and all(isinstance(key, str) for key in data)
    if not (is_dict or isinstance(data, tuple)):
        return as_column(name, data)
    items = data.items() if is_dict else enumerate(data)
    columns: dict[Any, Any] = {key: as_column(f"{name}[{key!r}]", column) for key, column in items}
    if not columns or not all(hasattr(column, "__len__") for column in columns.values()):
        raise TypeError(
            f"{name} must be a dataset, or a tuple or dict of columns, not {checks.brief(data)}"
        )
    lengths = {key: len(column) for key, column in columns.items()}
    if len(set(lengths.values())) != 1:
        shown = checks.brief(lengths if is_dict else list(lengths.values()))
        raise ValueError(f"the columns of {name} must be equally long, but have {shown} rows")
    datasets = chainer.datasets
    return datasets.DictDataset(**columns) if is_dict else datasets.TupleDataset(*columns.values())
