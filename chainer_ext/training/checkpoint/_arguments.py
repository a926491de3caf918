"""The arguments that both adapters take: when to save, and what else."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, Union

from chainer_ext import messages
from chainer_ext.training import Trigger, checked_trigger, scalar
from chainer_ext.training.checkpoint._declared import as_serializable
from chainer_ext.training.checkpoint._inventory import Root
from chainer_ext.training.checkpoint._keeper import Reasons

When = Union[Trigger, tuple[float, str]]
_NO_REASON = Reasons()
_DUE = Reasons(is_due=True)


class Triggers(NamedTuple):
    periodic: Trigger
    best: Trigger | None
    milestones: Trigger | None

    @classmethod
    def of(cls, trigger: When, best: When | None, milestones: When | None) -> Triggers:
        return cls(
            checked_trigger("trigger", trigger),
            None if best is None else checked_trigger("best", best),
            None if milestones is None else checked_trigger("milestones", milestones),
        )

    def ask(self, trainer: Any) -> Reasons:
        """One object may stand in several places, and is asked once."""
        if self.best is None and self.milestones is None:  # This runs in every iteration.
            return _DUE if self.periodic(trainer) else _NO_REASON
        answers = {id(None): False}
        for trigger in self:
            if trigger is not None and id(trigger) not in answers:
                answers[id(trigger)] = bool(trigger(trainer))
        if not any(answers.values()):
            return _NO_REASON
        return Reasons(*(answers[id(trigger)] for trigger in self))

    def roots(self) -> list[Root]:
        """Those beside the periodic one, whose place is an extension's trigger."""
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
                self._wrapped[name] = value, as_serializable(str(name), value)
        return {f"extra/{name}": self._wrapped[name][1] for name in self.given}


def numbers_of(observation: Mapping[str, object]) -> dict[str, list[float]]:
    return {key: numbers for key, value in observation.items() if (numbers := scalar(value))}
