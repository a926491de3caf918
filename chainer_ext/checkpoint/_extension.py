"""Makes a whole run resumable.

A trainer has no hook that follows all extensions, whatever their priority, but it then asks its
stop trigger. So `Checkpoint` stands in for that, and saves from there.
"""

from __future__ import annotations

import copy
import math
import signal
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any

import chainer

from chainer_ext.checkpoint import _run_state, _settings
from chainer_ext.checkpoint._folder import CheckpointFolder
from chainer_ext.checkpoint._signal_catcher import SignalCatcher
from chainer_ext.core import Communicator, checks
from chainer_ext.training import Trainer, Trigger, checked_trigger, gather, iterators_of, unwrap

_Attributes = list[tuple[object, dict[str, object]]]


class Checkpoint(chainer.training.Extension):  # type: ignore[misc]
    """Saves the whole run under ``trainer.out``, and resumes it when the script is run again.

    The resumed run has the weights, the log and the stopping point of an uninterrupted one.

    Args:
        trigger: When to save. It also saves when the stop trigger ends the run.
        keep: How many checkpoints to keep.
        signals: On one of these it saves at the end of the iteration, and then lets the signal act.
        communicator: ChainerMN's. All ranks then save, stop and resume at the same iteration.
    """

    priority = math.inf  # So that other extensions are initialized in the resumed run.

    def __init__(
        self,
        trigger: Trigger | tuple[float, str] = (1, "epoch"),
        *,
        keep: int = 3,
        signals: Iterable[int] = (signal.SIGTERM,),
        communicator: Communicator | None = None,
    ) -> None:
        self.trigger = checked_trigger("trigger", trigger)
        self._keep = checks.whole("keep", keep)
        self._catcher = SignalCatcher(signals)
        self._communicator = communicator
        self._is_due = self._has_begun = False

    def initialize(self, trainer: Trainer) -> None:
        if sum(isinstance(e.extension, Checkpoint) for e in trainer._extensions.values()) > 1:
            raise ValueError("a trainer takes one Checkpoint: join triggers with AnyTrigger")
        ranks = self._communicator
        shard = getattr(unwrap(iterators_of(trainer).get("main")), "shard", None)
        rank, n_ranks = (ranks.rank, ranks.size) if ranks else shard or (0, 1)
        self._folder = folder = CheckpointFolder(Path(trainer.out), rank, n_ranks, ranks)
        self._baselines = [_settings.read(trainer)]
        self._changed: set[str] = set()
        self._saved_at = 0
        self._resumed = folder.newest()
        if self._resumed is not None:
            name, data = self._resumed
            path = folder.path / str(name)
            if name.n_ranks != folder.n_ranks and not (shard and data.notes["sharded"]):
                raise ValueError(
                    f"{path} is of a run on {name.n_ranks} ranks, not {folder.n_ranks}: only a run "
                    "whose iterator has shard= resumes on another number"
                )
            _run_state.check_model(trainer, data, path)
            _run_state.restore(trainer, data)
            print(f"Resuming from {path}", file=sys.stderr)
        self._is_sharded, self._has_begun = shard is not None, False
        self._stop_trigger, trainer.stop_trigger = trainer.stop_trigger, _StandIn(self)

    def __call__(self, trainer: Trainer) -> None:
        if not self._has_begun and trainer.updater.iteration:
            raise RuntimeError("Checkpoint needs Trainer.run to ask the stop trigger that it set")
        self._is_due = True

    def finalize(self) -> None:
        self._catcher.end()

    def _begin(self, trainer: Trainer) -> bool:
        """Runs once all extensions are initialized. Returns whether the run is resumed."""
        self._has_begun = True
        if isinstance(trainer.stop_trigger, _StandIn):
            trainer.stop_trigger = self._stop_trigger
        resumed, self._resumed = self._resumed, None
        if resumed is not None:
            name, data = resumed
            with warnings.catch_warnings():  # Again, as an initializer may have undone some of it.
                warnings.simplefilter("ignore")
                _run_state.restore(trainer, data)
            _settings.restore(trainer, data.notes["settings"])
            if name.rank == self._folder.rank:  # Or all ranks would draw the same masks.
                _run_state.restore_generators(data)
            _run_state.reseed_cupy(trainer, self._folder.rank)
            self._changed, self._saved_at = set(data.notes["settings"]), name.iteration
        self._baselines.append(_settings.read(trainer))
        self._catcher.begin()
        return resumed is not None

    def _should_stop(self, trainer: Trainer) -> bool:
        is_resuming = not self._has_begun and self._begin(trainer)
        # The stop trigger is saved as it was before it answered, and is asked again on a resume.
        # So a finished run stops at once, unless the script has raised its limit.
        before = _attributes(self._stop_trigger)
        is_over = bool(self._stop_trigger(trainer)) or (
            is_resuming and _is_past_limit(trainer, self._stop_trigger)
        )
        mine = is_over, self._is_due, self._catcher.caught
        stops, is_due, caught = map(max, zip(*gather(self._communicator, mine)))
        self._is_due = False
        if (stops or is_due or caught) and trainer.updater.iteration > self._saved_at:
            with _rewound(before):
                self._save(trainer)
        if caught:
            self._catcher.deliver(caught, lambda: _finalize(trainer))
        return bool(stops)

    def _save(self, trainer: Trainer) -> None:
        data, now = _run_state.capture(trainer), _settings.read(trainer, chain(*self._baselines))
        self._changed |= {k for k in now if any(then.get(k) != now[k] for then in self._baselines)}
        data.notes["settings"] = {key: now[key] for key in now if key in self._changed}
        data.notes["sharded"] = self._is_sharded
        self._folder.save(trainer.updater.iteration, data, self._keep)
        self._saved_at = trainer.updater.iteration
        _run_state.reseed_cupy(trainer, self._folder.rank)


class _StandIn:
    """The trainer's stop trigger for the moment at which ``run`` takes hold of it."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        vars(self)["_checkpoint"] = checkpoint

    def __call__(self, trainer: Trainer) -> bool:
        return self._checkpoint._should_stop(trainer)  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._checkpoint._stop_trigger, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._checkpoint._stop_trigger, name, value)


def _is_past_limit(trainer: Trainer, stop_trigger: Any) -> bool:
    with suppress(AttributeError, TypeError):  # It has no length.
        length, unit = stop_trigger.get_training_length()
        updater = trainer.updater
        return bool((updater.iteration if unit == "iteration" else updater.epoch_detail) >= length)
    return False


def _attributes(trigger: Trigger) -> _Attributes:
    """Those of a trigger and of its parts. This runs at each iteration, so it copies little."""
    return [
        (part, {**vars(part), **_summaries(part)})
        for _, part in _run_state.triggers_in("", trigger)
        if hasattr(part, "__dict__")
    ]


def _summaries(part: object) -> dict[str, object]:
    if not isinstance(part, chainer.reporter.DictSummary):
        return {}
    summaries = copy.copy(part._summaries)
    summaries.update({key: copy.copy(summary) for key, summary in summaries.items()})
    return {"_summaries": summaries}


@contextmanager
def _rewound(attributes: _Attributes) -> Iterator[None]:
    latest = [(part, dict(vars(part))) for part, _ in attributes]
    try:
        for part, values in attributes:
            vars(part).update(values)
        yield
    finally:
        for part, values in latest:
            vars(part).update(values)


def _finalize(trainer: Trainer) -> None:
    for entry in trainer._extensions.values():
        if finalize := getattr(entry.extension, "finalize", None):
            finalize()
    trainer.updater.finalize()
