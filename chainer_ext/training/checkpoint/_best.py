"""Decides whether this iteration's model is the best so far."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from chainer.training.triggers import BestValueTrigger

from chainer_ext import messages


class Judge:
    """Asks the trigger ``best``. For one of Chainer's ``BestValueTrigger``s it decides by itself.

    That class compares the mean over its interval at the interval's end. For a validation loss
    that comes in between, this would keep a model that was never validated. So only a key that
    every iteration reports is averaged. Any other is judged in the iteration that reports it.

    Attributes:
        score: The value that was judged in this iteration, if any.
        rare_key: The key, once an iteration has lacked it.
    """

    def __init__(self, trigger: Any) -> None:
        self._trigger = trigger
        is_chainers = type(trigger).__call__ is BestValueTrigger.__call__
        self._key: str | None = trigger._key if is_chainers else None
        self.score: float | None = None
        self.rare_key: str | None = None
        #: What has been reported, for as long as the key may be misspelt.
        self._other_keys: set[str] | None = None

    def begin(self, header: Mapping[str, Any], rank: int) -> None:
        """`header` is that of the checkpoint which the run resumes from, or empty."""
        self.score, self.rare_key = None, header.get("rare_key")
        if self._key is None:
            return
        best = self._trigger._best_value
        # A saved best score is of no use without its checkpoint, so a branch starts anew.
        if header.get("best") is None or (best is not None and math.isnan(best)):
            best = self._trigger._best_value = None
        self._other_keys = set() if best is None and rank == 0 else None

    def __call__(self, trainer: Any) -> bool:
        trigger = self._trigger
        if self._key is None:
            return bool(trigger(trainer))
        score = self.score = self._take_score(self._key, trainer)
        if score is None or math.isnan(score):
            return False
        if trigger._best_value is not None and not trigger._compare(trigger._best_value, score):
            return False
        trigger._best_value = score
        return True

    def _take_score(self, key: str, trainer: Any) -> float | None:
        trigger, observation = self._trigger, trainer.observation
        ends_interval = trigger._interval_trigger(trainer)
        if key not in observation:
            if self.rare_key != key:
                self.rare_key = key
                trigger._init_summary()
            self._look_for_key(observation, ends_interval)
            return None
        self._other_keys = None
        trigger._summary.add({key: observation[key]})
        if not (ends_interval or self.rare_key == key):
            return None
        mean = trigger._summary.compute_mean().get(key)
        trigger._init_summary()
        return None if mean is None else float(mean)

    def _look_for_key(self, observation: Mapping[str, object], ends_interval: bool) -> None:
        if self._other_keys is None:
            return
        self._other_keys.update(observation)
        if ends_interval:
            others, self._other_keys = sorted(self._other_keys), None
            messages.warn(
                f"best= watches {self._key!r}, but only {others} have been reported. If that key "
                "comes later, all is well: give its interval to the trigger, and this warning goes"
            )
