"""Triggers that give one answer an iteration, however often they are asked."""

from __future__ import annotations

import math
from contextlib import suppress
from typing import Literal

import chainer

from chainer_ext import checks
from chainer_ext.protocols import Serializer
from chainer_ext.serializing import optional
from chainer_ext.training._protocols import Trainer, Trigger

#: 100 * 1.1 is a hair above 110 in floating point, and must still be reached at 110.
_SLACK = 1 + 1e-12


class _OnceAnIteration:
    _asked_at = -1
    _answer = False

    def __call__(self, trainer: Trainer) -> bool:
        iteration = trainer.updater.iteration
        if iteration != self._asked_at:
            self._answer = self._decide(trainer)
            self._asked_at = iteration
        return self._answer

    def _decide(self, trainer: Trainer) -> bool:
        raise NotImplementedError

    def serialize(self, serializer: Serializer) -> None:
        self._asked_at = optional(serializer, "asked_at", self._asked_at, -1)
        self._answer = optional(serializer, "answer", self._answer, False)


class ExponentialIntervalTrigger(_OnceAnIteration):
    """Fires on the first iteration at or past each ``period * factor**n``, n = 0, 1, ...

    Args:
        period: The first threshold, greater than 0.
        unit: ``"iteration"`` or ``"epoch"``. Epochs are fractional.
        factor: Greater than 1.
        max_interval: From the first gap wider than this on, thresholds are this far apart.
    """

    def __init__(
        self,
        period: float,
        unit: Literal["iteration", "epoch"],
        factor: float = 2,
        *,
        max_interval: float | None = None,
    ) -> None:
        self.period = checks.above("period", period)
        self.unit = checks.one_of("unit", unit, ("iteration", "epoch"))
        self.factor = checks.above("factor", factor, 1)
        self.max_interval = max_interval
        if max_interval is not None:
            self.max_interval = checks.above("max_interval", max_interval)
        self._progress = 0.0

    def _decide(self, trainer: Trainer) -> bool:
        updater = trainer.updater
        by_epoch = self.unit == "epoch"
        # The last call knows best: an update may take several batches, and calls may be sparse.
        if 0 <= self._asked_at < updater.iteration:
            before = self._progress
        elif by_epoch:
            before = (updater.iteration > 1 and updater.previous_epoch_detail) or 0.0
        else:
            before = updater.iteration - 1
        self._progress = float(updater.epoch_detail if by_epoch else updater.iteration)
        return self._thresholds_until(self._progress) > self._thresholds_until(before)

    def get_training_length(self) -> tuple[float, str]:
        """For ``ProgressBar``: as a stop trigger, it fires at its first threshold."""
        return int(self.period) if self.period.is_integer() else self.period, self.unit

    def _thresholds_until(self, progress: float) -> int:
        count = _powers_until(progress * _SLACK, self.period, self.factor)
        if self.max_interval is None:
            return count
        first_gap = self.period * (self.factor - 1)
        growing = _powers_until(self.max_interval * _SLACK, first_gap, self.factor)
        if count <= growing:
            return count
        last = self.period * self.factor**growing
        return growing + 1 + math.floor((progress * _SLACK - last) / self.max_interval)

    def serialize(self, serializer: Serializer) -> None:
        super().serialize(serializer)
        self._progress = optional(serializer, "progress", self._progress, 0.0)

    def __repr__(self) -> str:
        return (
            f"ExponentialIntervalTrigger({self.period:g}, {self.unit!r}, {self.factor:g}, "
            f"max_interval={self.max_interval})"
        )


def _powers_until(limit: float, first: float, factor: float) -> int:
    """How many of ``first * factor**n`` are at most `limit`."""
    return 0 if limit < first else math.floor(math.log(limit / first, factor)) + 1


class AnyTrigger(_OnceAnIteration):
    """Fires when any of its triggers does. Each is a trigger or a ``(period, unit)`` pair."""

    def __init__(self, *triggers: Trigger | tuple[float, str]) -> None:
        if not triggers:
            raise ValueError("triggers must not be empty")
        self._triggers = [checked_trigger("triggers", trigger) for trigger in triggers]
        self._progress = {"iteration": 0.0, "epoch": 0.0}

    def _decide(self, trainer: Trainer) -> bool:
        updater = trainer.updater
        epoch = getattr(updater, "epoch_detail", 0)
        self._progress = {"iteration": updater.iteration, "epoch": epoch}
        answers = [trigger(trainer) for trigger in self._triggers]  # Each must see each iteration.
        return any(answers)

    def get_training_length(self) -> tuple[float, str]:
        """For ``ProgressBar``: of the triggers that have a length, the one that will come first."""
        lengths: list[tuple[float, str]] = []
        for trigger in self._triggers:
            with suppress(AttributeError, TypeError):
                lengths.append(trigger.get_training_length())  # type: ignore[attr-defined]
        if not lengths:
            raise TypeError(
                "none of these triggers has a length: give ProgressBar a training_length"
            )
        return max(lengths, key=lambda x: (self._progress[x[1]] / x[0], -x[0]))

    def serialize(self, serializer: Serializer) -> None:
        super().serialize(serializer)
        for number, trigger in enumerate(self._triggers):
            if hasattr(trigger, "serialize"):
                trigger.serialize(serializer[str(number)])

    def __repr__(self) -> str:
        return f"AnyTrigger({', '.join(map(_shown, self._triggers))})"


def _shown(trigger: Trigger) -> str:
    if type(trigger) is chainer.training.IntervalTrigger:
        return repr((vars(trigger)["period"], vars(trigger)["unit"]))
    has_repr = any("__repr__" in vars(kind) for kind in type(trigger).__mro__[:-1])
    return repr(trigger) if has_repr else type(trigger).__name__


def checked_trigger(name: str, trigger: Trigger | tuple[float, str]) -> Trigger:
    if isinstance(trigger, (tuple, list)) and len(trigger) == 2:
        checks.above("period", trigger[0])
        checks.one_of("unit", trigger[1], ("iteration", "epoch"))
    elif not callable(trigger):
        raise TypeError(f"{name} must be callable or (period, unit), not {trigger!r}")
    return chainer.training.get_trigger(trigger)  # type: ignore[no-any-return]
