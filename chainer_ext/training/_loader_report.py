"""Shows whether the loader is the bottleneck."""

from __future__ import annotations

import math
import time
from typing import Any

import chainer

from chainer_ext.core import checks
from chainer_ext.training._protocols import Trainer
from chainer_ext.training._targets import PRIORITY_FIRST, is_follower, unwrap


class LoaderReport(chainer.training.Extension):  # type: ignore[misc]
    """Reports ``loader/examples_per_sec``, and ``loader/wait``: the share of time in ``next()``.

    Both are reported as (value, weight) pairs, so that the means that LogReport and PlotReport
    take are totals over their interval.

    Args:
        iterator: An iterator, ours or Chainer's, or its name in the updater.
        prefix: What stands for ``loader`` in the two keys.
    """

    priority = PRIORITY_FIRST

    def __init__(self, iterator: Any = "main", *, prefix: str = "loader") -> None:
        self._iterator: Any = iterator if isinstance(iterator, str) else _checked(iterator)
        self._prefix = prefix
        self._own_class: type | None = None

    def initialize(self, trainer: Trainer) -> None:
        if isinstance(self._iterator, str):
            self._iterator = _checked(trainer.updater.get_iterator(self._iterator))
        if self._iterator is not None and not hasattr(self._iterator, "seconds_waited"):
            self._own_class = type(self._iterator)
            self._iterator.__class__ = _timed(self._own_class)
        self._last = self._read()

    def finalize(self) -> None:
        if self._own_class is not None:
            self._iterator.__class__, self._own_class = self._own_class, None
            for name in ("examples_served", "seconds_waited"):
                vars(self._iterator).pop(name, None)

    def _read(self) -> tuple[float, int, float]:
        if self._iterator is None:
            return time.perf_counter(), 0, 0.0
        return time.perf_counter(), self._iterator.examples_served, self._iterator.seconds_waited

    def __call__(self, trainer: Trainer) -> None:
        last, self._last = self._last, self._read()
        seconds, examples, waited = (now - then for now, then in zip(self._last, last))
        weight = math.ceil(seconds * 1e6)  # Chainer cannot load a sum of weights that is a float.
        if examples:
            chainer.report(
                {
                    f"{self._prefix}/examples_per_sec": (examples / seconds, weight),
                    f"{self._prefix}/wait": (waited / seconds, weight),
                }
            )


def _checked(iterator: Any) -> Any:
    if is_follower(iterator):
        return None
    if hasattr(iterator, "seconds_waited"):
        return iterator
    if not isinstance(iterator, chainer.dataset.Iterator):
        raise TypeError(f"iterator must be an iterator or its name, not {checks.brief(iterator)}")
    return unwrap(iterator)


def _timed(kind: Any) -> type:
    """A subclass that counts as our iterators do. Python looks ``__next__`` up on the class."""

    def timed_next(self: Any) -> object:
        began = time.perf_counter()
        batch = kind.__next__(self)
        self.examples_served += len(batch)
        self.seconds_waited += time.perf_counter() - began
        return batch

    members = {"__next__": timed_next, "examples_served": 0, "seconds_waited": 0.0}
    if kind.next is kind.__next__:
        members["next"] = timed_next
    return type(kind.__name__, (kind,), members)
