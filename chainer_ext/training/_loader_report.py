"""Shows whether the loader is the bottleneck."""

from __future__ import annotations

import math
import time
from typing import Any

import chainer

from chainer_ext import messages
from chainer_ext.iterators import unwrap
from chainer_ext.training._protocols import Trainer
from chainer_ext.training._targets import PRIORITY_FIRST, is_follower
from chainer_ext.training._timing import timed_class, timed_converter


class LoaderReport(chainer.training.Extension):  # type: ignore[misc]
    """Reports how much of a run's time goes to getting batches.

    ``loader/wait`` is the share of time in ``next()``, ``loader/convert`` that in the updater's
    converter, and ``loader/examples_per_sec`` the speed. They are (value, weight) pairs, so the
    means that LogReport and PlotReport take are totals over their interval.

    Args:
        iterator: An iterator, ours or Chainer's, or its name in the updater.
        prefix: What stands for ``loader`` in the keys.
    """

    priority = PRIORITY_FIRST

    def __init__(self, iterator: Any = "main", *, prefix: str = "loader") -> None:
        self._iterator: Any = iterator if isinstance(iterator, str) else _checked(iterator)
        self._prefix = prefix
        self._own_class: type | None = None
        self._updater: Any = None
        self._seconds_converting = 0.0

    def initialize(self, trainer: Trainer) -> None:
        if isinstance(self._iterator, str):
            self._iterator = _checked(trainer.updater.get_iterator(self._iterator))
        if self._iterator is not None and not hasattr(self._iterator, "seconds_waited"):
            self._own_class = type(self._iterator)
            self._iterator.__class__ = timed_class(self._own_class)
        if callable(vars(trainer.updater).get("converter")):
            self._updater = trainer.updater
            self._converter = self._updater.converter
            self._updater.converter = self._stand_in = timed_converter(self._converter, self._add)
        self._last = self._read()

    def _add(self, seconds: float) -> None:
        self._seconds_converting += seconds

    def finalize(self) -> None:
        if self._updater is not None and self._updater.converter is self._stand_in:
            self._updater.converter = self._converter
        if self._own_class is not None:
            self._iterator.__class__, self._own_class = self._own_class, None
            for name in ("examples_served", "seconds_waited"):
                vars(self._iterator).pop(name, None)

    def _read(self) -> tuple[float, int, float, float]:
        examples = getattr(self._iterator, "examples_served", 0)
        waited = getattr(self._iterator, "seconds_waited", 0)
        return time.perf_counter(), examples, waited, self._seconds_converting

    def __call__(self, trainer: Trainer) -> None:
        last, self._last = self._last, self._read()
        seconds, examples, waited, converted = (now - then for now, then in zip(self._last, last))
        weight = math.ceil(seconds * 1e6)  # Chainer cannot load a sum of weights that is a float.
        amounts = {"examples_per_sec": examples, "wait": waited, "convert": converted}
        if examples:
            chainer.report(
                {f"{self._prefix}/{k}": (x / seconds, weight) for k, x in amounts.items()}
            )


def _checked(iterator: Any) -> Any:
    if is_follower(iterator):
        return None
    if hasattr(iterator, "seconds_waited"):
        return iterator
    if not isinstance(iterator, chainer.dataset.Iterator):
        raise TypeError(f"iterator must be an iterator or its name, not {messages.brief(iterator)}")
    return unwrap(iterator)
