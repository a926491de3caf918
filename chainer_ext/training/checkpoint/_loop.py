"""Makes a hand-written training loop resumable.

A loop by epochs passes through these places, and a save comes only where an iteration ends::

    with LoopCheckpoint(...) as run:        BLOCK
        for epoch in run.epochs(n):
            ...                             TOP
            for batch in run.batches():
                ...                         BATCHES    each but the last ends an iteration
            ...                             BOTTOM     its end is that of the epoch's last iteration
        ...                                 AFTER

A run that resumes within an epoch must pass the top of that epoch again, since that may set local
variables. But the top has acted before, as by lowering the rate. So `batches` then loads the
checkpoint a second time.
"""

from __future__ import annotations

import enum
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import chainer

from chainer_ext import checks, messages
from chainer_ext.iterators import unwrap
from chainer_ext.protocols import Communicator
from chainer_ext.systems import system
from chainer_ext.training.checkpoint._arguments import Extra, Triggers, When
from chainer_ext.training.checkpoint._inventory import Inventory, Root
from chainer_ext.training.checkpoint._keeper import Keeper, Reasons
from chainer_ext.training.checkpoint._loop_progress import LoopProgress
from chainer_ext.training.checkpoint._start import Permissions

_Place = enum.Enum("_Place", "OUTSIDE BLOCK TOP BATCHES BOTTOM AFTER")


class LoopCheckpoint:
    """`Checkpoint` for a loop of your own, with the same promise, folder and self-check.

    Entering its ``with`` block resumes. Loop over `epochs` and `batches`, or else call `step` as
    the last thing in each iteration. Leaving the block without an exception finishes the run. The
    other arguments are those of `Checkpoint`.

    Args:
        out: The run's folder.
        iterator: The training iterator, or a dict of several. ``"main"``, or else the first,
            counts the epochs. With None, each iteration is an epoch.
        optimizer: The optimizer, which is set up with its model, or a dict of several.

    Attributes:
        is_finished: Whether a finished run has been loaded, and is not trained further.
    """

    @checks.known_keywords
    def __init__(
        self,
        out: str | os.PathLike[str],
        iterator: Any,
        optimizer: Any,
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
        iterators = {} if iterator is None else _named("iterator", iterator)
        self._loop = LoopProgress(os.fspath(out), iterators, _named("optimizer", optimizer))
        for name, each in self._loop.optimizers.items():
            if not isinstance(getattr(each, "target", None), chainer.Link):
                raise TypeError(
                    f"the optimizer {name!r} must be set up with its model, as in "
                    f"Adam().setup(model), but is {messages.brief(each)}"
                )
        self._triggers = Triggers.of(trigger, best, milestones)
        self._extra = Extra(extra)
        permissions = Permissions.of(resume, allow_edits, skip_finished)
        self._keeper = Keeper(self._inventory, keep, signals, communicator, permissions)
        self._skips_finished = skip_finished
        self.is_finished = False
        self._place = _Place.OUTSIDE
        #: Whether the run has resumed within an epoch, whose `batches` has not been called yet.
        self._is_within_epoch = False
        #: The sums of the weights when the script has left `epochs` early.
        self._left_with: str | None = None
        #: A signal that has been saved for, and that acts within the next update.
        self._waiting_signal = 0

    @property
    def iteration(self) -> int:
        """How many iterations the run has made, those before a resume included."""
        return self._loop.iteration + (self._place is _Place.BOTTOM)

    def _inventory(self) -> Inventory:
        loop = self._loop
        # The periodic trigger has the place that it has under a Trainer.
        own = [
            Root("extensions", "Checkpoint", self),
            Root("triggers", "Checkpoint", self._triggers.periodic),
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
        keeper, loop = self._keeper, self._loop
        try:
            keeper.open(Path(loop.out))
            loop.begin(keeper.header)
            self._is_within_epoch = bool(keeper.header.get("in_epoch"))
            keeper.begin(keeps_file_open=self._is_within_epoch)
            self._triggers.judge.begin(keeper.header, keeper.rank)
            keeper.before_update(loop.iteration + 1)
        except BaseException:
            keeper.close()
            raise
        self.is_finished = bool(keeper.header.get("final"))
        self._place, self._left_with = _Place.BLOCK, None
        return self

    def _go(self, start: _Place, end: _Place, rule: str) -> None:
        if self._place is not start:
            raise RuntimeError(f"{rule}, within `with LoopCheckpoint(...) as run:`")
        self._place = end

    def _may_reopen(self) -> bool:
        """Whether a finished run may go on. We cannot see the condition that has ended it."""
        return self._keeper.start.allows_edits and not self._skips_finished

    def _way_on(self) -> str:
        header = self._keeper.header
        has_ended_by_itself = header.get("final") and not header.get("at_limit")
        return "raise the limit" + (" and pass allow_edits=True" if has_ended_by_itself else "")

    def epochs(self, n: int) -> Iterator[int]:
        """Yields the numbers of the epochs that are left, up to ``n - 1``.

        What is due at an epoch's end is saved after the loop's body. A body that does not call
        `batches` is one iteration.
        """
        self._go(_Place.BLOCK, _Place.AFTER, "epochs() must be called once")
        keeper = self._keeper
        if self._loop.epoch >= checks.whole("n", n, 0):
            self.is_finished = bool(keeper.header)
        elif keeper.header.get("at_limit") or self._may_reopen():
            self.is_finished = False
        if self.is_finished:
            keeper.start.refuse_finished(self._way_on())
        return self._epochs(0 if self.is_finished else n)

    def _epochs(self, n: int) -> Iterator[int]:
        loop = self._loop
        while loop.epoch < n:
            if loop.is_one_pass and loop.main.epoch:
                loop.main.reset()
            self._place = _Place.TOP
            try:
                yield loop.epoch
            except GeneratorExit:  # By `break` or by an exception, which only `__exit__` learns.
                self._left_with = loop.sums_of_weights()
                raise
            if loop.is_within_pass:  # The script has left `batches` early.
                loop.end_pass()
            self._place, self._is_within_epoch = _Place.AFTER, False
            is_last = loop.epoch + 1 == n
            self._end_iteration(ends_epoch=True, is_final=is_last, at_limit=is_last)

    def batches(self) -> Iterator[Any]:
        """Yields the rest of this epoch's batches, and ends each iteration by itself."""
        loop = self._loop
        if loop.main is None:
            raise RuntimeError("batches() needs an iterator, but LoopCheckpoint was given None")
        if loop.is_one_pass and getattr(unwrap(loop.main), "shard", None):
            raise ValueError(
                "with repeat=False the ranks of shard get unequal numbers of batches, and would "
                "wait for each other for ever: give the training iterator repeat=True"
            )
        self._go(_Place.TOP, _Place.BATCHES, "batches() must be called once in each of epochs()")
        if self._is_within_epoch:
            self._is_within_epoch, loop.reported = False, {}
            self._keeper.load_again()
            self._triggers.judge.begin(self._keeper.header, self._keeper.rank)
        return self._batches(loop.main)

    def _batches(self, iterator: Any) -> Iterator[Any]:
        epoch, iterators_epoch = self._loop.epoch, iterator.epoch
        try:
            for batch in iterator:
                yield batch
                if iterator.epoch != iterators_epoch:
                    return  # The last iteration lasts until the epoch's body ends.
                self._end_iteration(ends_epoch=False, in_epoch=True)
        finally:
            if self._place is _Place.BATCHES and self._loop.epoch == epoch:
                self._place = _Place.BOTTOM

    def report(self, observation: Mapping[str, object]) -> None:
        """Gives values, such as ``{"validation/loss": loss}``, to this iteration's triggers."""
        self._loop.reported.update(observation)

    def step(self, observation: Mapping[str, object] | None = None) -> None:
        """Ends an iteration of a loop without `epochs`: saves if that is due, or a signal has come.

        Args:
            observation: As for `report`.
        """
        self._go(_Place.BLOCK, _Place.BLOCK, "step() must be called in place of epochs()")
        if self.is_finished and not self._may_reopen():
            raise ValueError(
                f"{self._loop.out} holds a finished run, so this step is not saved. To use its "
                "result, pass skip_finished=True and loop only `if not run.is_finished`. To train "
                "it further, pass allow_edits=True"
            )
        self.is_finished = False
        if self._loop.is_within_pass:
            raise ValueError(
                "a resume would repeat or lose a part of a loop that steps through an iterator "
                "with repeat=False: write `for epoch in run.epochs(n): for batch in run.batches():`"
            )
        self.report(observation or {})
        self._end_iteration(ends_epoch=None)

    def _end_iteration(
        self, ends_epoch: bool | None, is_final: bool = False, **flags: bool
    ) -> None:
        """The `flags` go into the checkpoint's header."""
        keeper, loop = self._keeper, self._loop
        keeper.after_update()
        if self._waiting_signal:  # Not every optimizer has updated.
            self._end_by_signal()
        loop.advance(ends_epoch)
        reasons = self._triggers.ask(loop)
        if is_final:
            reasons = self._without_replaced_weights(reasons._replace(is_final=True))
        reasons = keeper.agree(reasons)
        if any(reasons):
            keeper.save(reasons, {**self._triggers.header_entries(loop.observation), **flags})
        if reasons.signal and keeper.ends_all_ranks(reasons.signal) and not is_final:
            # Without the next update's gradients, the resumed run would have nothing to compare.
            self._waiting_signal = reasons.signal
        elif reasons.signal:
            keeper.catcher.deliver(reasons.signal, keeper.unlock)
        keeper.before_update(
            loop.iteration + 1, self._end_by_signal if self._waiting_signal else None
        )

    def _without_replaced_weights(self, reasons: Reasons) -> Reasons:
        """Between a ``break`` and the block's end, a script may load the best weights."""
        is_kept = reasons.is_best or reasons.is_milestone
        if not is_kept or self._left_with in (None, self._loop.sums_of_weights()):
            return reasons
        messages.warn(
            "the weights have changed since the break, so the last epoch is lost as the best or "
            "a milestone: change them after the `with` block"
        )
        return reasons._replace(is_best=False, is_milestone=False)

    def _end_by_signal(self) -> None:
        def clean_up() -> None:
            self._keeper.wait_for_all_ranks()
            for iterator in self._loop.iterators.values():
                iterator.finalize()
            self._keeper.unlock()

        self._keeper.catcher.deliver(self._waiting_signal, clean_up)

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        keeper = self._keeper
        place, self._place = self._place, _Place.OUTSIDE
        try:
            keeper.cancel_update()
            if kind is not None:
                return
            if self.is_finished:
                keeper.skip_finished(self._way_on())
            elif place is not _Place.AFTER:  # At the limit, the last epoch has made the final save.
                self._finish(place)
            if self._waiting_signal:
                self._end_by_signal()
        finally:
            self._waiting_signal = 0
            keeper.close()

    def _finish(self, place: _Place) -> None:
        """Makes the final save of a loop that has ended by itself."""
        keeper, loop = self._keeper, self._loop
        if place not in (_Place.BATCHES, _Place.BOTTOM) and not keeper.has_updated():
            keeper.finish(self._triggers.header_entries(loop.observation))
            return
        if place is _Place.BLOCK and not loop.iteration:
            messages.warn("step() was never called, so only the end of this run is saved")
        if place is not _Place.BLOCK and loop.is_within_pass:
            loop.end_pass()
        self._end_iteration(ends_epoch=None if place is _Place.BLOCK else True, is_final=True)


def _named(name: str, things: Any) -> dict[str, Any]:
    named = dict(things) if isinstance(things, Mapping) else {"main": things}
    for each in named.values() or [things]:
        if not hasattr(each, "serialize"):
            raise TypeError(
                f"{name} must be an {name} of Chainer or chainer_ext, or a dict of some, not "
                f"{messages.brief(each)}"
            )
    return named
