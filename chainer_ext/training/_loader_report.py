"""Shows whether the loader is the bottleneck."""

from __future__ import annotations

import math
import time
from typing import Any

import chainer

from chainer_ext.training._protocols import Trainer
from chainer_ext.training._targets import PRIORITY_FIRST, is_follower


class LoaderReport(chainer.training.Extension):  # type: ignore[misc]
    """Reports ``loader/examples_per_sec``, and ``loader/wait``: the share of time in ``next()``.

    Both are reported as (value, weight) pairs, so that the means that LogReport and PlotReport
    take are totals over their interval.

    Args:
        iterator: One of our iterators, or its name in the updater.
        prefix: What stands for ``loader`` in the two keys.
    """

    priority = PRIORITY_FIRST

    def __init__(self, iterator: Any = "main", *, prefix: str = "loader") -> None:
        self._iterator: Any = iterator if isinstance(iterator, str) else _checked(iterator)
        self._prefix = prefix

    def initialize(self, trainer: Trainer) -> None:
        if isinstance(self._iterator, str):
            self._iterator = _checked(trainer.updater.get_iterator(self._iterator))
        self._last = self._read()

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
    if not hasattr(iterator, "seconds_waited"):
        raise TypeError(f"iterator must be one of chainer_ext's, not {iterator!r}")
    return iterator
