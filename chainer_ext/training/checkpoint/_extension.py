"""Makes a Trainer's run resumable.

A trainer has no hook that follows all extensions, whatever their priority, but it then asks its
stop trigger. So `Checkpoint` stands in for that, and asks its own triggers and saves from there. It
stands in for the updater's ``update`` too, to check a resumed run.
"""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import chainer

from chainer_ext import checks
from chainer_ext.protocols import Communicator
from chainer_ext.systems import system
from chainer_ext.training import Trainer, timed
from chainer_ext.training.checkpoint._arguments import Extra, Triggers, When, as_reported
from chainer_ext.training.checkpoint._inventory import Inventory
from chainer_ext.training.checkpoint._keeper import Keeper, Reasons
from chainer_ext.training.checkpoint._start import Permissions
from chainer_ext.training.checkpoint._trainers_inventory import inventory_of


class Checkpoint(chainer.training.Extension):  # type: ignore[misc]
    """Saves the whole run under ``trainer.out``, and resumes it when the script is run again.

    An unchanged script ends bit for bit on the CPU. If the resumed run departs from what the
    interrupted one did, a warning says so. A folder that holds a finished run, or one with other
    settings or other training data, is refused with a ``ValueError``.

    Args:
        trigger: When to save. It also saves when the stop trigger ends the run.
        keep: How many checkpoints to keep, beside the best and the milestones. None keeps all.
        signals: On one of these it saves at the end of the iteration, and then lets the signal act.
            By default SIGTERM, and on Windows also SIGBREAK.
        communicator: ChainerMN's. All ranks then save, stop and resume at the same iteration.
        extra: More state to save, by name: plain data, such as a dict, a deque, an array or an
            object of your own, and objects with ``serialize``. Each is loaded in place.
        best: A trigger, such as ``MinValueTrigger("validation/main/loss")``. It saves, and its last
            save is never deleted. A key that only some iterations report is judged in those.
        milestones: A trigger. It saves, and none of its saves is ever deleted.
        resume: If false, it starts afresh, and moves the old run's checkpoints to ``replaced-N``.
            Given the path of another run's checkpoint, it branches from there, with edits allowed.
        allow_edits: Goes on, with a warning, although the settings or the training data differ.
        skip_finished: Loads a finished run and stops at once, in place of refusing it.
    """

    priority = math.inf  # So that other extensions are initialized in the resumed run.

    @checks.known_keywords
    def __init__(
        self,
        trigger: When = (1, "epoch"),
        *,
        keep: int | None = 3,
        signals: Iterable[int] = system.ENDING_SIGNALS,
        communicator: Communicator | None = None,
        extra: Mapping[str, object] | None = None,
        best: When | None = None,
        milestones: When | None = None,
        resume: bool | str | os.PathLike[str] = True,
        allow_edits: bool = False,
        skip_finished: bool = False,
    ) -> None:
        self._triggers = Triggers.of(trigger, best, milestones)
        self.trigger = self._triggers.periodic
        self._extra = Extra(extra)
        permissions = Permissions.of(resume, allow_edits, skip_finished)
        self._keeper = Keeper(self._inventory, keep, signals, communicator, permissions)
        self._trainer: Any = None
        self._has_begun = False
        #: How to take each stand-in away again.
        self._undo: list[Callable[[], None]] = []

    def _inventory(self) -> Inventory:
        return inventory_of(self._trainer, self, self._triggers, self._extra)

    def initialize(self, trainer: Trainer) -> None:
        entries = [x for x in trainer._extensions.values() if isinstance(x.extension, Checkpoint)]
        if len(entries) > 1:
            raise ValueError("a trainer takes one Checkpoint: join triggers with AnyTrigger")
        self._step_aside()  # An earlier start may have failed.
        if trainer is not self._trainer:
            self._keeper.forget_run()
        self._trainer, self._has_begun = trainer, False
        self._stop_trigger = trainer.stop_trigger
        self._plain_update = trainer.updater.update
        # `Trainer.extend` may have been given a trigger, which then counts.
        self._triggers = self._triggers._replace(periodic=entries[0].trigger)
        self._keeper.open(Path(trainer.out), self._is_past_limit)
        self._keeper.preview()

        self._stand_in(entries[0], "trigger", _StandIn(entries[0].trigger, self._has_not_begun))
        self._stand_in(trainer, "stop_trigger", _StandIn(trainer.stop_trigger, self._should_stop))
        self._stand_in(trainer.updater, "update", self._update)

    def _stand_in(self, owner: object, name: str, stand_in: object) -> None:
        attributes = vars(owner)
        own = {name: attributes[name]} if name in attributes else {}

        def undo() -> None:
            if attributes.get(name) is stand_in:
                del attributes[name]
                attributes.update(own)

        attributes[name] = stand_in
        self._undo.append(undo)

    def _step_aside(self, staying: int = 0) -> None:
        while len(self._undo) > staying:
            self._undo.pop()()

    def _has_not_begun(self, trainer: Trainer) -> bool:
        return not self._has_begun

    def __call__(self, trainer: Trainer) -> None:
        if not self._has_begun and trainer.updater.iteration:
            raise RuntimeError("Checkpoint needs Trainer.run to ask the stop trigger that it set")

    def finalize(self) -> None:
        self._step_aside()
        self._keeper.close()

    def _update(self) -> None:
        keeper = self._keeper
        keeper.before_update(self._trainer.updater.iteration + 1)
        try:
            self._plain_update()
        except BaseException:
            keeper.cancel_update()
            raise
        keeper.after_update()

    def _is_past_limit(self, iteration: int, epoch_detail: float) -> bool:
        with suppress(AttributeError, TypeError):  # It has no length.
            length, unit = self._stop_trigger.get_training_length()  # type: ignore[attr-defined]
            return bool((iteration if unit == "iteration" else epoch_detail) >= length)
        return False

    def _should_stop(self, trainer: Trainer) -> bool:
        if not self._has_begun:
            return self._begin(trainer)
        keeper = self._keeper
        # The stop trigger is saved as it was before it answered, and is asked again on a resume.
        # So a finished run is known as such, unless the script has raised its limit.
        keeper.stop_state.take()
        reasons = self._triggers.ask(trainer)
        if self._stop_trigger(trainer):
            reasons = reasons._replace(is_final=True)
        reasons = keeper.agree(reasons)
        if any(reasons):
            self._act(trainer, reasons)
        return reasons.is_final

    def _begin(self, trainer: Trainer) -> bool:
        """Runs once all extensions are initialized. Returns whether to stop at once."""
        keeper, updater = self._keeper, trainer.updater
        self._has_begun = True
        # `Trainer.run` has copied our stop trigger and `update` into local variables, and goes on
        # with those. So the trainer and the updater can have their own back, for others to see.
        self._step_aside(staying=1)
        keeper.begin()
        self._triggers.judge.begin(keeper.header, keeper.rank)
        if keeper.header:
            saved = keeper.header["observation"].items()
            trainer.observation = {key: as_reported(x) for key, x in saved}
        keeper.stop_state.take()
        stops = bool(self._stop_trigger(trainer))
        progress = updater.iteration, getattr(updater, "epoch_detail", 0)
        is_past_limit = bool(keeper.header) and self._is_past_limit(*progress)
        # A stop trigger may also go by the clock or by a file, which makes no finished run.
        is_finished = is_past_limit or (stops and keeper.header.get("final", bool(keeper.header)))
        reasons = keeper.agree(Reasons(is_due=is_finished, is_final=stops or is_past_limit))
        if reasons.is_due:
            keeper.skip_finished()
        if reasons.signal or reasons.is_final:
            self._act(trainer, reasons)
        return reasons.is_final

    def _act(self, trainer: Trainer, reasons: Reasons) -> None:
        keeper, has_saved = self._keeper, False
        if keeper.has_news(trainer.updater.iteration):
            with timed(trainer, "saves"):
                has_saved = keeper.save(reasons, self._triggers.header_entries(trainer.observation))
        if reasons.signal:
            leaves_note = keeper.ends_all_ranks(reasons.signal) and has_saved
            leaves_note &= not reasons.is_final
            keeper.catcher.deliver(reasons.signal, lambda: self._wind_up(trainer, leaves_note))

    def _wind_up(self, trainer: Trainer, leaves_note: bool) -> None:
        """Ends the run before a signal ends the process."""
        for entry in trainer._extensions.values():
            if entry.extension is not self and getattr(entry.extension, "finalize", None):
                entry.extension.finalize()
        if leaves_note:  # Without one more update, the resumed run would have nothing to compare.
            with warnings.catch_warnings(), suppress(Exception), trainer.reporter.scope({}):
                warnings.simplefilter("ignore")
                self._keeper.load_last_save()  # A finalizer may have put the best weights back.
                self._update()
                self._keeper.wait_for_all_ranks()
        trainer.updater.finalize()
        self._keeper.unlock()


class _StandIn:
    """Answers in the place of a trigger, and is that trigger in all else."""

    def __init__(self, trigger: object, answer: Callable[[Trainer], bool]) -> None:
        vars(self).update(_trigger=trigger, _answer=answer)

    def __call__(self, trainer: Trainer) -> bool:
        return self._answer(trainer)  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> Any:
        if name == "_trigger":  # A copy is being made.
            raise AttributeError(name)
        return getattr(self._trigger, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._trigger, name, value)
