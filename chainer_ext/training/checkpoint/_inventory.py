"""The list of the things that make up a run."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple


class Root(NamedTuple):
    """An object that may have state, or hold others that do."""

    #: "updater", "stop_trigger", "best", "milestones", "extensions", "triggers" or "iterators".
    role: str
    #: The name of the extension that it belongs to, if any.
    owner: str
    value: Any


class Inventory(NamedTuple):
    """It is taken anew for each save, since a run may replace its objects."""

    #: Its ``serialize`` saves the counters, iterators, optimizers and models as a Trainer does.
    core: Any
    #: It has ``iteration``, and mostly ``epoch_detail`` and ``previous_epoch_detail``.
    progress: Any
    optimizers: Mapping[str, Any]
    #: Those that the core saves.
    iterators: Mapping[str, Any]
    #: Those that it does not, by ``extension/name``.
    other_iterators: Mapping[str, Any]
    roots: list[Root]
    #: What the user has declared, and the links that are run but that the core does not save.
    declared: Mapping[str, object]
    #: Objects whose state is not looked for, such as the adapter itself.
    passed_over: list[object]

    @property
    def actual_optimizers(self) -> dict[str, Any]:
        """The optimizers within ChainerMN's wrappers."""
        return {name: getattr(x, "actual_optimizer", x) for name, x in self.optimizers.items()}

    def rules(self) -> Iterator[tuple[str, Any, Any]]:
        """The path of each parameter that has an update rule, the parameter, and the rule."""
        for name, optimizer in self.actual_optimizers.items():
            for path, parameter in optimizer.target.namedparams():
                if parameter.update_rule is not None:
                    yield name + path, parameter, parameter.update_rule
