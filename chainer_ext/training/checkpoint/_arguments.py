"""The arguments that both adapters take: when to save, and what else."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, Union

import chainer
import numpy

from chainer_ext import messages
from chainer_ext.training import Trigger, checked_trigger, scalar
from chainer_ext.training.checkpoint._best import Judge
from chainer_ext.training.checkpoint._inventory import Root
from chainer_ext.training.checkpoint._keeper import Reasons
from chainer_ext.training.checkpoint.attributes import declare

When = Union[Trigger, tuple[float, str]]
_NO_REASON = Reasons()
_DUE = Reasons(is_due=True)


class Triggers(NamedTuple):
    periodic: Trigger
    best: Trigger | None
    milestones: Trigger | None
    judge: Judge

    @classmethod
    def of(cls, trigger: When, best: When | None, milestones: When | None) -> Triggers:
        best = None if best is None else checked_trigger("best", best)
        return cls(
            checked_trigger("trigger", trigger),
            best,
            None if milestones is None else checked_trigger("milestones", milestones),
            Judge(best),
        )

    def ask(self, trainer: Any) -> Reasons:
        """One object may stand in several places, and is asked once."""
        if self.best is None and self.milestones is None:  # This runs in every iteration.
            return _DUE if self.periodic(trainer) else _NO_REASON
        answers = {id(None): False}
        if self.best is not None:
            answers[id(self.best)] = self.judge(trainer)
        for trigger in self.periodic, self.milestones:
            if trigger is not None and id(trigger) not in answers:
                answers[id(trigger)] = bool(trigger(trainer))
        if not any(answers.values()):
            return _NO_REASON
        return Reasons(*(answers[id(each)] for each in (self.periodic, self.best, self.milestones)))

    def header_entries(self, observation: Mapping[str, object]) -> dict[str, object]:
        return {
            "observation": _numbers_of(observation),
            "score": self.judge.score,
            "rare_key": self.judge.rare_key,
        }

    def roots(self) -> list[Root]:
        """`best` and `milestones`. The periodic trigger is saved as the extension's own."""
        named = {"best": self.best, "milestones": self.milestones}
        return [Root(role, "", trigger) for role, trigger in named.items() if trigger is not None]


class Extra:
    """What the user has declared. The dict is looked at anew for each save."""

    def __init__(self, extra: Mapping[str, object] | None) -> None:
        self.given = {} if extra is None else extra
        if not isinstance(self.given, Mapping):
            raise TypeError(f"extra must be a dict of named things, not {messages.brief(extra)}")
        self._wrapped: dict[str, tuple[object, object]] = {}
        self.declared()

    def declared(self) -> dict[str, object]:
        for name, value in self.given.items():
            if name not in self._wrapped or self._wrapped[name][0] is not value:
                self._wrapped[name] = value, declare(str(name), value)
        return {f"extra/{name}": self._wrapped[name][1] for name in self.given}


def _numbers_of(observation: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Each number is followed by its weight if it has one, or by its dtype if it is a Variable."""
    found: dict[str, list[Any]] = {}
    for key, value in observation.items():
        if numbers := scalar(value):
            is_variable = isinstance(value, chainer.Variable)
            found[key] = [*numbers, value.dtype.name] if is_variable else numbers
    return found


def as_reported(saved: list[Any]) -> object:
    """The inverse of `_numbers_of`, for one value."""
    if isinstance(saved[-1], str):
        return chainer.Variable(numpy.asarray(saved[0], saved[-1]))
    return tuple(saved) if len(saved) > 1 else saved[0]
