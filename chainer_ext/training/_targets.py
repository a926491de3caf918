"""What extensions that act on iterators and datasets have in common."""

from __future__ import annotations

from typing import Any

import chainer

#: Ahead of all Chainer's extensions, so that an evaluation or a snapshot sees what ours did.
PRIORITY_FIRST = chainer.training.PRIORITY_WRITER + 100


def as_list(name: str, targets: Any) -> list[Any]:
    """One object, or a list, tuple or dict of them, as a list."""
    if isinstance(targets, dict):
        targets = list(targets.values())
    if not isinstance(targets, (list, tuple)):
        return [targets]
    if not targets:
        raise ValueError(f"{name} must not be empty")
    return list(targets)


def unwrap(iterator: Any) -> Any:
    """The iterator inside ChainerMN's wrappers."""
    while hasattr(iterator, "actual_iterator"):
        iterator = iterator.actual_iterator
    return iterator


def is_follower(iterator: Any) -> bool:
    """Whether this is a rank that only receives the batches of a multi-node iterator's master."""
    return hasattr(unwrap(iterator), "rank_master")
