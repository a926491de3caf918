"""Makes a hand-written training loop resumable."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import chainer

from chainer_ext import checks, messages
from chainer_ext.iterators import unwrap
from chainer_ext.protocols import Communicator, Serializer
from chainer_ext.serializing import is_loading
from chainer_ext.systems import system
from chainer_ext.training.checkpoint._arguments import Extra, Triggers, When, numbers_of
from chainer_ext.training.checkpoint._inventory import Inventory, Root
from chainer_ext.training.checkpoint._keeper import Keeper, Reasons
from chainer_ext.training.checkpoint._refusals import Permissions


class LoopCheckpoint:
    """`Checkpoint` for a loop of your own, with the same promise, folder and self-check.

    Entering its ``with`` block resumes. Call `step` as the last thing in each iteration. Leaving
    the block without an exception is the final save. Leaving it on a finished run, without one
    step, is refused unless `skip_finished` is set. The other arguments are those of `Checkpoint`.

    Args:
        out: The run's folder.
        iterator: The training iterator, or a dict of several. ``"main"``, or else the first,
            counts the epochs.
        optimizer: The optimizer, which is set up with its model, or a dict of several.
    """

    @checks.known_keywords
    def __init__(
        self,
        out: str | os.PathLike[str],
        iterator: Any,
        optimizer: Any,
        trigger: When = (1, "epoch"),
        *,
        keep: int = 3,
        signals: Iterable[int] = system.ENDING_SIGNALS,
        communicator: Communicator | None = None,
        extra: Mapping[str, object] | None = None,
        best: When | None = None,
        milestones: When | None = None,
        resume: bool = True,
        allow_edits: bool = False,
        skip_finished: bool = False,
    ) -> None:
        self._loop = _Loop(
            os.fspath(out), _named("iterator", iterator), _named("optimizer", optimizer)
        )
        for name, each in self._loop.optimizers.items():
            if not isinstance(getattr(each, "target", None), chainer.Link):
                raise TypeError(
                    f"the optimizer {name!r} must be set up with its model, as in "
                    f"Adam().setup(model), but is {messages.brief(each)}"
                )
        self._triggers = Triggers.of(trigger, best, milestones)
        self._extra = Extra(extra)
        permissions = Permissions(resume, allow_edits, skip_finished)
        keep = checks.whole("keep", keep)
        self._keeper = Keeper(self._inventory, keep, signals, communicator, permissions)
        #: The iteration at which the block was entered, or None outside it.
        self._entered_at: int | None = None
        #: A signal that has been saved for, and that acts within the next update.
        self._waiting_signal = 0

    @property
    def iteration(self) -> int:
        """How many steps the run has made, those before a resume included."""
        return self._loop.iteration

    def _inventory(self) -> Inventory:
        loop = self._loop
        # The periodic trigger has the place that it has under a Trainer.
        own = [
            Root("extensions", "Checkpoint", self),
            Root("triggers", "Checkpoint", self._triggers[0]),
        ]
        return Inventory(
            core=loop,
            progress=loop,
            optimizers=loop.optimizers,
            iterators=loop.iterators,
            other_iterators={},
            roots=[*self._triggers.roots(), *own],
            declared=self._extra.declared(),
            passed_over=[self, *self._extra.given.values()],
        )

    def __enter__(self) -> LoopCheckpoint:
        keeper = self._keeper
        try:
            keeper.open(Path(self._loop.out))
            self._loop.began = time.perf_counter()
            keeper.begin()
            keeper.before_update(self.iteration + 1)
        except BaseException:
            keeper.close()
            raise
        self._entered_at = self.iteration
        return self

    def step(self, observation: Mapping[str, object] | None = None) -> None:
        """Ends an iteration: saves if that is due, or if a signal has come.

        Args:
            observation: What the triggers see, such as ``{"validation/loss": loss}``.
        """
        if self._entered_at is None:
            raise RuntimeError("step() must be called within `with LoopCheckpoint(...) as run:`")
        keeper, loop = self._keeper, self._loop
        keeper.after_update()
        if self._waiting_signal:  # Not every optimizer has updated.
            self._end_by_signal()
        loop.advance(observation or {})
        reasons = keeper.agree(self._triggers.ask(loop))
        if any(reasons):
            keeper.save(reasons, numbers_of(loop.observation))
        if reasons.signal and keeper.ends_all_ranks(reasons.signal):
            # Without the next update's gradients, the resumed run would have nothing to compare.
            self._waiting_signal = reasons.signal
        elif reasons.signal:
            keeper.catcher.deliver(reasons.signal, keeper.unlock)
        keeper.before_update(
            loop.iteration + 1, self._end_by_signal if self._waiting_signal else None
        )

    def _end_by_signal(self) -> None:
        def clean_up() -> None:
            self._keeper.wait_for_all_ranks()
            for iterator in self._loop.iterators.values():
                iterator.finalize()
            self._keeper.unlock()

        self._keeper.catcher.deliver(self._waiting_signal, clean_up)

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        keeper = self._keeper
        has_stepped = self.iteration != self._entered_at
        self._entered_at = None
        try:
            keeper.cancel_update()
            if kind is not None:
                return
            if not has_stepped and keeper.header.get("final"):
                keeper.skip_finished()
            elif self.iteration:
                keeper.save(Reasons(is_final=True), numbers_of(self._loop.observation))
            if self._waiting_signal:
                self._end_by_signal()
        finally:
            self._waiting_signal = 0
            keeper.close()


def _named(name: str, things: Any) -> dict[str, Any]:
    named = dict(things) if isinstance(things, Mapping) else {"main": things}
    for each in named.values() or [things]:
        if not hasattr(each, "serialize"):
            raise TypeError(
                f"{name} must be an {name} of Chainer or chainer_ext, or a dict of some, not "
                f"{messages.brief(each)}"
            )
    return named


class _Loop:
    """What triggers take for a trainer and for its updater. It is saved as those are."""

    def __init__(self, out: str, iterators: dict[str, Any], optimizers: dict[str, Any]) -> None:
        self.out = out
        self.iterators, self.optimizers = iterators, optimizers
        self.iteration = 0
        self.observation: Mapping[str, object] = {}
        self.began = time.perf_counter()
        self._seconds_before = 0.0
        self._main = iterators.get("main", next(iter(iterators.values())))
        self.epoch_detail = self.previous_epoch_detail = self._epochs()

    @property
    def updater(self) -> _Loop:
        return self

    @property
    def epoch(self) -> int:
        return int(self.epoch_detail)

    @property
    def is_new_epoch(self) -> bool:
        return self.epoch > int(self.previous_epoch_detail)

    @property
    def elapsed_time(self) -> float:
        return self._seconds_before + time.perf_counter() - self.began

    def get_iterator(self, name: str) -> Any:
        return self.iterators[name]

    def get_optimizer(self, name: str) -> Any:
        return self.optimizers[name]

    def _epochs(self) -> float:
        """A loop may reset its iterator after each pass, which ``elapsed_epochs`` outlasts."""
        main = self._main
        resets = getattr(unwrap(main), "elapsed_epochs", main.epoch) - main.epoch
        return float(main.epoch_detail + resets)

    def advance(self, observation: Mapping[str, object]) -> None:
        self.iteration += 1
        self.observation = observation
        self.previous_epoch_detail = self.epoch_detail
        self.epoch_detail = self._epochs()

    def serialize(self, serializer: Serializer) -> None:
        updater = serializer["updater"]
        for name, iterator in self.iterators.items():
            iterator.serialize(updater[f"iterator:{name}"])
        for name, optimizer in self.optimizers.items():
            optimizer.serialize(updater[f"optimizer:{name}"])
            optimizer.target.serialize(updater[f"model:{name}"])
        self.iteration = updater("iteration", self.iteration)
        seconds = serializer("_snapshot_elapsed_time", self.elapsed_time)
        if is_loading(serializer):
            self._seconds_before = seconds
            self.began = time.perf_counter()
            self.epoch_detail = self.previous_epoch_detail = self._epochs()
