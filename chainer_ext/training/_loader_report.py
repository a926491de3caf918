"""Shows where a run's time goes, and whether the loader matters."""

from __future__ import annotations

import functools
import math
import operator
import time
from typing import Any

import chainer

from chainer_ext import messages
from chainer_ext.iterators import unwrap
from chainer_ext.training._protocols import Trainer
from chainer_ext.training._targets import PRIORITY_FIRST, is_follower
from chainer_ext.training._time_table import Seconds, time_table
from chainer_ext.training._timing import time_extension, timed_class, timed_converter

#: The clock, the examples served, and the seconds of waiting and of converting.
_Counters = tuple[float, int, float, float]


class LoaderReport(chainer.training.Extension):  # type: ignore[misc]
    """Shows where a run's time goes. Print it, during the run or after it, for a table and advice.

    It also reports ``loader/wait``, the share of time in ``next()``; ``loader/convert``, that in
    the updater's converter; and ``loader/examples_per_sec``. They are (value, weight) pairs, so the
    means that LogReport and PlotReport take are totals over their interval.

    Args:
        iterator: An iterator, ours or Chainer's, or its name in the updater.
        prefix: What stands for ``loader`` in the keys.
    """

    priority = PRIORITY_FIRST

    def __init__(self, iterator: Any = "main", *, prefix: str = "loader") -> None:
        self._iterator: Any = iterator if isinstance(iterator, str) else _checked(iterator)
        self._keys = [f"{prefix}/{key}" for key in ("examples_per_sec", "wait", "convert")]
        #: The objects that have a timing class for the run, with their own.
        self._own_classes: list[tuple[object, type]] = []
        self._updater: Any = None
        self._seconds_converting = 0.0
        self._seconds_by_name: dict[str, float] = {}
        self._first: _Counters | None = None
        self._final: _Counters | None = None

    def initialize(self, trainer: Trainer) -> None:
        if isinstance(self._iterator, str):
            self._iterator = _checked(trainer.updater.get_iterator(self._iterator))
        if self._iterator is not None and not hasattr(self._iterator, "seconds_waited"):
            self._lend_class(self._iterator, timed_class(type(self._iterator)))
        if callable(vars(trainer.updater).get("converter")):
            self._updater = trainer.updater
            self._converter = self._updater.converter
            self._stand_in = timed_converter(self._converter, self._count_conversion)
            self._updater.converter = self._stand_in
        reports = _reports_of(trainer)
        for name, entry in list(trainer._extensions.items()):
            if entry.extension is not self:
                time_extension(trainer, name, functools.partial(_call_for_reports, name, reports))
        self._seconds_by_name = {}
        self._first = self._last = self._read()
        self._final = None

    def _lend_class(self, owner: object, kind: type) -> None:
        self._own_classes.append((owner, type(owner)))
        owner.__class__ = kind

    def _count_conversion(self, seconds: float) -> None:
        self._seconds_converting += seconds

    def _count_seconds(self, name: str, seconds: float) -> None:
        self._seconds_by_name[name] = self._seconds_by_name.get(name, 0.0) + seconds

    def finalize(self) -> None:
        self._final = self._final or self._read()
        if self._updater is not None and self._updater.converter is self._stand_in:
            self._updater.converter = self._converter
        while self._own_classes:
            owner, kind = self._own_classes.pop()
            owner.__class__ = kind
            for name in ("examples_served", "seconds_waited"):
                vars(owner).pop(name, None)

    def _read(self) -> _Counters:
        examples = getattr(self._iterator, "examples_served", 0)
        waited = getattr(self._iterator, "seconds_waited", 0)
        return time.perf_counter(), examples, waited, self._seconds_converting

    def __call__(self, trainer: Trainer) -> None:
        then, now = self._last, self._read()
        self._last = now
        seconds = now[0] - then[0]
        weight = math.ceil(seconds * 1e6)  # Chainer cannot load a sum of weights that is a float.
        if now[1] > then[1]:
            # Through `chainer.report`, this would cost a small model's iteration 0.4% more.
            for place, key in enumerate(self._keys, 1):
                trainer.observation[key] = (now[place] - then[place]) / seconds, weight

    def __repr__(self) -> str:
        if self._first is None:
            return "<LoaderReport of a run that has not begun>"
        total, _, waited, converted = map(operator.sub, self._final or self._read(), self._first)
        return time_table(Seconds(total, waited, converted, self._seconds_by_name), self._iterator)


def _reports_of(trainer: Trainer) -> list[LoaderReport]:
    found = [entry.extension for entry in trainer._extensions.values()]
    return [each for each in found if isinstance(each, LoaderReport)]


def _call_for_reports(
    name: str, reports: list[LoaderReport], extension: Any, trainer: Trainer
) -> None:
    before = [report._read() for report in reports]
    try:
        extension(trainer)
    finally:
        for report, then in zip(reports, before):
            # An extension may read the report's iterator, and that time has a line already.
            seconds, _, waited, converted = map(operator.sub, report._read(), then)
            report._count_seconds(name, seconds - waited - converted)


def _checked(iterator: Any) -> Any:
    if is_follower(iterator):
        return None
    if hasattr(iterator, "seconds_waited"):
        return iterator
    if not isinstance(iterator, chainer.dataset.Iterator):
        raise TypeError(f"iterator must be an iterator or its name, not {messages.brief(iterator)}")
    return unwrap(iterator)
