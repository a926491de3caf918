"""All that we must know of the extensions and triggers of Chainer and ChainerMN, by type."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy

from chainer_ext.protocols import Serializer
from chainer_ext.serializing import is_loading


class Moment(NamedTuple):
    """When a trigger was last asked."""

    iteration: int
    epoch_detail: float
    #: None for a stop trigger, which fires only once.
    elapsed_time: float | None


class Known(NamedTuple):
    #: The attributes that say what an object is about.
    subject: tuple[str, ...] = ()
    #: The attributes that its own ``serialize``, if it has one, leaves out.
    state: tuple[str, ...] = ()
    #: Whether its initializer reads the first value of a schedule, so that it is loaded only later.
    is_schedule: bool = False
    #: Whether all its state follows from the time. A new one is then told the time.
    is_clock: bool = False
    #: Runs after the load, so that the numbers in the script count.
    settle: Callable[[Any, Moment], None] = lambda *_: None


def _settle_points(trigger: Any, now: Moment) -> None:
    progress = now.epoch_detail if trigger.unit == "epoch" else now.iteration
    trigger.finished = all(point <= progress for point in trigger.points)


def _settle_time(trigger: Any, now: Moment) -> None:
    period = trigger._period
    if now.elapsed_time is None or not period:
        trigger._next_time = period
    else:
        last = now.elapsed_time // period * period
        trigger._next_time = min(max(trigger._next_time, last, period), last + period)


_SHIFTS = ("Exponential", "Inverse", "Linear", "Multistep", "Polynomial", "Step", "Warmup")
_KNOWN = {
    **{f"{name}Shift": Known(("_attr", "_optimizer"), is_schedule=True) for name in _SHIFTS},
    "DumpGraph": Known(("_filename",)),
    "LogReport": Known(("_log_name",)),
    "MicroAverage": Known(("_result_key",)),
    "ObservationAggregator": Known(("original_key",), ("observation_history",)),
    "ParameterStatistics": Known(("_prefix",)),
    "PlotReport": Known(("_file_name",)),
    "Reservoir": Known((), ("data", "idxs", "counter")),  # It draws from numpy.random when full.
    "VariableStatisticsPlot": Known(("_filename",)),
    "_Snapshot": Known(("filename",)),
    "BestValueTrigger": Known(("_key",)),
    "EarlyStoppingTrigger": Known(("monitor",), ("count", "best")),
    "IntervalTrigger": Known(is_clock=True),
    "ManualScheduleTrigger": Known(is_clock=True, settle=_settle_points),
    "TimeTrigger": Known(is_clock=True, settle=_settle_time),
}
UNKNOWN = Known()


def known(value: object) -> Known:
    """Classes are looked up by name, since importing ChainerMN's would start MPI."""
    for base in type(value).__mro__:
        if base.__name__ in _KNOWN and base.__module__.startswith(("chainer.", "chainermn.")):
            return _KNOWN[base.__name__]
    return UNKNOWN


def subject_of(value: Any, optimizers: Mapping[str, object]) -> str:
    """What an object is about: the key that it watches, say, or the file that it writes."""
    names = {id(each): name for name, each in optimizers.items()}
    parts = [getattr(value, name, None) for name in known(value).subject]
    words = [part if isinstance(part, str) else names.get(id(part), "main") for part in parts]
    return " ".join(word for word in words if word != "main")


def serialize_attributes(value: Any, names: tuple[str, ...], serializer: Serializer) -> None:
    for name in names:
        current = getattr(value, name)
        if not isinstance(current, list):
            setattr(value, name, serializer(name, current))
        elif is_loading(serializer):
            setattr(value, name, list(serializer(name, None)))  # type: ignore[call-overload]
        else:
            serializer(name, numpy.array([getattr(each, "array", each) for each in current]))
