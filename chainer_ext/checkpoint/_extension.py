"""Makes a whole run resumable.

A trainer has no hook that follows all extensions, whatever their priority, but it then asks its
stop trigger. So `Checkpoint` stands in for that, and saves from there. It stands in for the
updater's ``update`` too, to check a resumed run.
"""

from __future__ import annotations

import functools
import math
import signal
import sys
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import chainer

from chainer_ext.checkpoint import _generators, _models
from chainer_ext.checkpoint._folder import CheckpointFolder
from chainer_ext.checkpoint._format import CheckpointData, CheckpointName
from chainer_ext.checkpoint._parts import StateCopy, as_serializable
from chainer_ext.checkpoint._run_state import RunState
from chainer_ext.checkpoint._self_check import SelfCheck
from chainer_ext.checkpoint._settings import optimizers_of
from chainer_ext.checkpoint._signal_catcher import SignalCatcher
from chainer_ext.core import Communicator, checks
from chainer_ext.iterators import ToggleableShuffling, differ, fingerprint
from chainer_ext.training import Trainer, Trigger, checked_trigger, gather, iterators_of, unwrap


class Checkpoint(chainer.training.Extension):  # type: ignore[misc]
    """Saves the whole run under ``trainer.out``, and resumes it when the script is run again.

    An unchanged script ends bit for bit on the CPU. If the resumed run departs from what the
    interrupted one did, a warning says so.

    Args:
        trigger: When to save. It also saves when the stop trigger ends the run.
        keep: How many checkpoints to keep.
        signals: On one of these it saves at the end of the iteration, and then lets the signal act.
        communicator: ChainerMN's. All ranks then save, stop and resume at the same iteration.
        extra: More state to save, by name: objects with ``serialize``, arrays (which are loaded in
            place), and NumPy's generators.
    """

    priority = math.inf  # So that other extensions are initialized in the resumed run.

    def __init__(
        self,
        trigger: Trigger | tuple[float, str] = (1, "epoch"),
        *,
        keep: int = 3,
        signals: Iterable[int] = (signal.SIGTERM,),
        communicator: Communicator | None = None,
        extra: Mapping[str, object] | None = None,
    ) -> None:
        self.trigger = checked_trigger("trigger", trigger)
        self._keep = checks.whole("keep", keep)
        self._catcher = SignalCatcher(signals)
        self._communicator = communicator
        self._extra = {} if extra is None else extra
        if not isinstance(self._extra, Mapping):
            raise TypeError(f"extra must be a dict of named things, not {checks.brief(extra)}")
        for name, value in self._extra.items():
            as_serializable(str(name), value)
        self._is_due = self._has_begun = False
        self._check: SelfCheck | None = None

    def initialize(self, trainer: Trainer) -> None:
        if sum(isinstance(e.extension, Checkpoint) for e in trainer._extensions.values()) > 1:
            raise ValueError("a trainer takes one Checkpoint: join triggers with AnyTrigger")
        self._step_aside(trainer)  # An earlier start may have failed.
        ranks, main = self._communicator, unwrap(iterators_of(trainer).get("main"))
        optimizers = trainer.updater.get_all_optimizers().values()
        is_multi_node = any(hasattr(optimizer, "actual_optimizer") for optimizer in optimizers)
        self._has_unknown_ranks = is_multi_node and not ranks
        if self._has_unknown_ranks:
            checks.warn("under ChainerMN, every rank needs a Checkpoint with communicator=")
        shard = getattr(main, "shard", None)
        rank, n_ranks = (ranks.rank, ranks.size) if ranks else shard or (0, 1)
        self._folder = folder = CheckpointFolder(Path(trainer.out), rank, n_ranks, ranks)
        self._state = RunState(trainer, self._extra, self)
        try:
            folder.lock()
            self._resumed = folder.newest()
        finally:
            folder.unlock()  # `_begin` locks again. Until then, another initializer may fail.
        saved = self._resumed[1].header.get("fingerprint") if self._resumed else None
        self._fingerprint = None
        if isinstance(main, ToggleableShuffling):
            self._fingerprint = fingerprint(main, saved["seeds"] if saved else ())
        self._is_other_data = bool(saved and self._fingerprint and differ(saved, self._fingerprint))
        self._is_sharded, self._has_begun = shard is not None, False
        if self._resumed is not None:
            self._preview(trainer, *self._resumed)
        self._stop_trigger, trainer.stop_trigger = trainer.stop_trigger, _StandIn(self)
        self._plain_update = trainer.updater.update
        self._own_update = vars(trainer.updater).get("update")
        self._stand_in = vars(trainer.updater)["update"] = functools.partial(self._update, trainer)

    def _preview(self, trainer: Trainer, name: CheckpointName, data: CheckpointData) -> None:
        path, n_ranks = self._folder.path / str(name), self._folder.n_ranks
        if name.n_ranks != n_ranks and not (self._is_sharded and data.header["sharded"]):
            raise ValueError(
                f"{path} is of a run on {name.n_ranks} ranks, not {n_ranks}: only a run "
                "whose iterator has shard= resumes on another number"
            )
        optimizers = trainer.updater.get_all_optimizers().values()
        if any(hasattr(optimizer, "communicated_target") for optimizer in optimizers):
            raise ValueError(
                "ChainerMN's optimizer with double_buffering=True cannot be resumed, since a "
                "gradient is always under way: switch that off to go on"
            )
        self._state.preview(data, path)
        print(f"Resuming from {path}", file=sys.stderr)

    def _step_aside(self, trainer: Trainer) -> None:
        """Removes the stand-ins. ``Trainer.run`` has taken hold of them, and goes on using them."""
        if isinstance(trainer.stop_trigger, _StandIn):
            trainer.stop_trigger = self._stop_trigger
        attributes = vars(trainer.updater)
        if attributes.get("update", self) is getattr(self, "_stand_in", None):
            del attributes["update"], self._stand_in
            attributes.update({"update": self._own_update} if self._own_update else {})

    def __call__(self, trainer: Trainer) -> None:
        if not self._has_begun and trainer.updater.iteration:
            raise RuntimeError("Checkpoint needs Trainer.run to ask the stop trigger that it set")
        self._is_due = True

    def finalize(self) -> None:
        if self._has_begun:
            self._folder.unlock()
        self._catcher.end()

    def _begin(self, trainer: Trainer) -> dict[str, Any] | None:
        """Runs once all extensions are initialized. Returns the header that is resumed from."""
        self._has_begun, self._saved_at, self._check = True, 0, None
        self._step_aside(trainer)
        self._folder.lock()
        (name, data), self._resumed = self._resumed or (None, None), None
        self._state.begin(data)
        if name and data:
            if name.rank == self._folder.rank:  # Or all ranks would draw the same masks.
                _generators.restore(data)
            is_finite = not _models.has_nan(trainer)
            self._folder.last_finite = (
                name.iteration if is_finite else data.header.get("last_finite")
            )
            self._go_on_from(trainer, name.iteration)
        parts = [part for part in self._state.parts() if part.identity.role == "stop_trigger"]
        self._stop_state, self._optimizers = StateCopy(parts), optimizers_of(trainer)
        self._steps: dict[str, int] = {}
        self._catcher.begin()
        return data and data.header

    def _go_on_from(self, trainer: Trainer, iteration: int) -> None:
        """Starts the self-check. A save and a resume from it must both do exactly this."""
        self._saved_at, self._optimizers, folder = iteration, optimizers_of(trainer), self._folder
        self._check = SelfCheck(folder.path / folder.name(iteration).notes, iteration)
        _generators.reseed_cupy(self._state.links(), iteration, folder.rank)

    def _update(self, trainer: Trainer) -> None:
        optimizers = self._optimizers
        self._steps = {name: optimizer.t for name, optimizer in optimizers.items()}
        if self._check is None:
            return self._plain_update()
        self._check.watch(self._plain_update, trainer.updater.iteration + 1, optimizers)

    def _should_stop(self, trainer: Trainer) -> bool:
        resumed = None if self._has_begun else self._begin(trainer)
        # The stop trigger is saved as it was before it answered, and is asked again on a resume.
        # So a finished run stops at once, unless the script has raised its limit.
        self._stop_state.take()
        is_over = bool(self._stop_trigger(trainer))
        is_over |= bool(resumed) and _is_past_limit(trainer, self._stop_trigger)
        mine = is_over, self._is_due, self._catcher.caught
        if not (any(mine) or resumed or self._communicator):
            return False
        stops, is_due, caught = map(max, zip(*gather(self._communicator, mine)))
        if resumed and any(gather(self._communicator, self._is_other_data)):
            message = f"the checkpoints in {trainer.out} are of a run on other training data"
            if stops and resumed.get("final"):
                raise ValueError(f"{message}, which is finished: give this trainer another `out`")
            checks.warn(f"{message}, and this run goes on from them")
        self._is_due = False
        saves = (stops or is_due or caught) and trainer.updater.iteration > self._saved_at
        if saves:
            self._save(trainer, bool(stops))
        if caught:
            ends_all = all(gather(self._communicator, self._catcher.is_fatal(caught)))
            takes_note = bool(saves) and not stops and ends_all and not self._has_unknown_ranks
            self._catcher.deliver(caught, lambda: self._wind_up(trainer, takes_note))
        return bool(stops)

    def _save(self, trainer: Trainer, is_final: bool) -> None:
        # An optimizer that has made no update in this iteration is summing gradients.
        summing = {k for k, x in optimizers_of(trainer).items() if self._steps.get(k) == x.t}
        data = self._state.capture(self._stop_state.values, summing)
        iteration = trainer.updater.iteration
        data.header.update(sharded=self._is_sharded, fingerprint=self._fingerprint, final=is_final)
        self._folder.save(iteration, data, _models.has_nan(trainer), self._keep)
        self._go_on_from(trainer, iteration)

    def _wind_up(self, trainer: Trainer, takes_note: bool) -> None:
        """Ends the run before a signal ends the process."""
        for entry in trainer._extensions.values():
            if entry.extension is not self and getattr(entry.extension, "finalize", None):
                entry.extension.finalize()
        if takes_note:  # Without one more update, the resumed run would have nothing to compare.
            with warnings.catch_warnings(), suppress(Exception), trainer.reporter.scope({}):
                warnings.simplefilter("ignore")
                self._update(trainer)
                gather(self._communicator, None)  # A rank that ends has the others killed.
        trainer.updater.finalize()
        self._folder.unlock()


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
