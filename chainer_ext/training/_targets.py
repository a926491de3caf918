"""What extensions that act on iterators and datasets have in common."""

from __future__ import annotations

import numbers
from contextlib import suppress
from typing import Any

import chainer

from chainer_ext.data.batches import is_gpu_array
from chainer_ext.iterators import unwrap
from chainer_ext.training._protocols import Trainer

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


def is_follower(iterator: Any) -> bool:
    """Whether this is a rank that only receives the batches of a multi-node iterator's master."""
    return hasattr(unwrap(iterator), "rank_master")


def iterators_of(trainer: Trainer) -> dict[str, Any]:
    """The updater's iterators by name, and those of extensions as ``extension/name``."""
    found = dict(getattr(trainer.updater, "_iterators", {}))
    for owner, entry in getattr(trainer, "_extensions", {}).items():
        for name, iterator in getattr(entry.extension, "get_all_iterators", dict)().items():
            found[f"{owner}/{name}"] = iterator
    return found


def scalar(reported: Any, waits: bool = True) -> list[Any]:
    """A reported number, followed by its weight if it has one. Empty for anything else.

    They are floats. Unless it `waits`, one that is on a GPU is a copy there.
    """
    parts: list[Any] = [
        getattr(x, "array", x) for x in (reported if type(reported) is tuple else [reported])
    ]
    is_scalar = all(isinstance(x, numbers.Real) or getattr(x, "ndim", None) == 0 for x in parts)
    with suppress(TypeError, ValueError):
        return list(map(float if waits else _float_or_copy, parts)) if is_scalar else []
    return []


def _float_or_copy(number: Any) -> Any:
    if not is_gpu_array(number) or number.dtype.kind == "c":
        return float(number)
    with number.device:
        return number.astype(float)
