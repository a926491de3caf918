"""What extensions and tools must know of an iterator, ours or Chainer's, beyond its interface."""

from __future__ import annotations

import copy
import functools
from collections.abc import MutableMapping
from typing import Any, TypeVar

from chainer import iterators

from chainer_ext.data.batches import unwrap_batch
from chainer_ext.data.columns import is_indexed
from chainer_ext.data.epochs import EpochGroup
from chainer_ext.iterators import _snapshot
from chainer_ext.iterators._base import BaseIterator
from chainer_ext.loading.reading import Fingerprint, fingerprint
from chainer_ext.protocols import Array, Communicator

AnyIterator = TypeVar("AnyIterator", bound=BaseIterator)


def unwrap(iterator: Any) -> Any:
    """The iterator inside ChainerMN's wrappers."""
    while hasattr(iterator, "actual_iterator"):
        iterator = iterator.actual_iterator
    return iterator


def is_endless(iterator: object) -> bool:
    """Whether it is known never to stop. A class with its own ``__next__`` may stop anywhere."""
    inner = unwrap(iterator)
    chainers = (
        iterators.SerialIterator,
        iterators.MultiprocessIterator,
        iterators.MultithreadIterator,
    )
    known = [kind.__next__ for kind in (BaseIterator, *chainers)]
    return getattr(type(inner), "__next__", None) in known and bool(inner.repeat)


def sampler_of(iterator: object) -> Any:
    """The user's ``order_sampler`` or callable ``batch_sampler``, if the iterator is ours."""
    iterator = unwrap(iterator)
    return iterator._planner.ordering.sampler if isinstance(iterator, BaseIterator) else None


def ordering_kind(iterator: object) -> str | None:
    """Differs between two of our iterators if one cannot go on with the other's epoch."""
    iterator = unwrap(iterator)
    return iterator._planner.ordering.kind() if isinstance(iterator, BaseIterator) else None


def given_seed(iterator: object) -> int | None:
    """The ``seed`` that the script has given one of our iterators."""
    iterator = unwrap(iterator)
    return iterator._given_seed if isinstance(iterator, BaseIterator) else None


def revive(iterator: object) -> None:
    """Lets one of ours serve again after ``finalize``, which a Trainer calls after Ctrl-C too."""
    iterator = unwrap(iterator)
    if isinstance(iterator, BaseIterator):
        iterator._finalized = False


def restart_epoch(entries: MutableMapping[str, Array], path: str, iterator: BaseIterator) -> None:
    """Edits the snapshot under `path`, so that `iterator` stands at the start of that epoch."""
    length = iterator._length(int(entries[f"{path}chainer_ext_passes"]))
    _snapshot.restart_epoch(entries, path, length)


def communicator_of(iterator: object) -> Communicator | None:
    """The one that was given as ``shard``."""
    return getattr(unwrap(iterator), "_shard_communicator", None)


def length_of(iterator: BaseIterator) -> int:
    """Its number of examples. ``len(iterator.dataset)`` would count the columns of a dict."""
    epoch = iterator._training_epoch()
    return iterator._length(iterator.elapsed_epochs if epoch is None else epoch)


def is_whole_on_all_ranks(iterator: BaseIterator) -> bool:
    """Whether it is known that every rank has such an iterator, which serves all examples."""
    return iterator._is_whole_on_all_ranks


def has_batch_items(iterator: Any, converter: object) -> bool:
    """Whether each item is known to be a whole batch. `converter` is that of the reader."""
    iterator = unwrap(iterator)
    if getattr(iterator, "batch_size", 1) != 1:
        return False
    for each in (converter, getattr(iterator, "_converter", None)):
        if (each.func if isinstance(each, functools.partial) else each) is unwrap_batch:
            return True
    return EpochGroup(getattr(iterator, "dataset", None)).has_batches


def fingerprint_of(iterator: Any, like: Fingerprint | None) -> Fingerprint | None:
    """That of its dataset, or None if it shows none, or if the data may change between runs."""
    iterator = unwrap(iterator)
    if not isinstance(iterator, BaseIterator):
        dataset = getattr(iterator, "dataset", None)
        return fingerprint(dataset, like) if is_indexed(dataset) else None  # type: ignore[arg-type]
    if iterator._on_resize == "restart_epoch":
        return None
    return fingerprint(iterator._rows, like)


def rehearsal(iterator: AnyIterator) -> AnyIterator:
    """A copy that stands at the start, and whose passes end no epoch of the dataset."""
    duplicate = copy.copy(iterator)
    duplicate._follow_training()
    duplicate.set_epoch(duplicate.elapsed_epochs)
    duplicate.reset()
    return duplicate
