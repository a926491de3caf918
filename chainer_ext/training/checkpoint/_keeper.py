"""Keeps one run: loads it, saves it, checks it, and answers signals. `_start` says from where.

An adapter calls, in this order::

    open ── preview ── begin ──▶ before_update ── after_update ── agree ── save ──▶ close
                                      ▲                                 │
                                      └─────────────────────────────────┘

With a communicator every rank does so, and all come to the same decisions.
"""

from __future__ import annotations

import sys
import warnings
import weakref
from collections.abc import Callable, Iterable
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from chainer_ext import checks, messages
from chainer_ext.iterators import revive, unwrap
from chainer_ext.protocols import Communicator
from chainer_ext.training.checkpoint import _models, _ranks, _refusals
from chainer_ext.training.checkpoint._folder import CheckpointFolder
from chainer_ext.training.checkpoint._format import CheckpointData, read_checkpoint
from chainer_ext.training.checkpoint._inventory import Inventory
from chainer_ext.training.checkpoint._refusals import Definition
from chainer_ext.training.checkpoint._retention import Marks
from chainer_ext.training.checkpoint._run_state import RunState
from chainer_ext.training.checkpoint._self_check import SelfCheck
from chainer_ext.training.checkpoint._signal_catcher import SignalCatcher
from chainer_ext.training.checkpoint._start import Permissions, Start
from chainer_ext.user_code import randomness

#: The optimizers of runs that were interrupted before their first save, with their folders. A
#: notebook may go on with them, also under a new adapter.
_unsaved: weakref.WeakKeyDictionary[Any, Path] = weakref.WeakKeyDictionary()


class Reasons(NamedTuple):
    """Why to save now."""

    is_due: bool = False
    is_best: bool = False
    is_milestone: bool = False
    is_final: bool = False
    #: The signal that has come, or 0.
    signal: int = 0


class Keeper:
    """It may be opened again after Ctrl-C, and then still knows what the script had set up.

    Attributes:
        start: Where the run starts from. `open` sets it.
        stop_state: The adapter has it taken before the stop trigger answers.
    """

    def __init__(
        self,
        take_inventory: Callable[[], Inventory],
        keep: int | None,
        signals: Iterable[int],
        communicator: Communicator | None,
        permissions: Permissions,
    ) -> None:
        self._take_inventory = take_inventory
        self._keep = None if keep is None else checks.whole("keep", keep)
        self._communicator = communicator
        self._permissions = permissions
        self._replaces_run = not permissions.resume
        self._state: RunState | None = None
        self._check: SelfCheck | None = None
        self._has_begun = False
        self.catcher = SignalCatcher(signals)
        if communicator is not None and communicator.size > 1:  # Else no rank waits for this one.
            _ranks.end_job_on_error()

    @property
    def header(self) -> dict[str, Any]:
        """That of the checkpoint which the run resumes from. Empty for a fresh run."""
        return self.start.header

    @property
    def rank(self) -> int:
        return self._folder.rank

    def forget_run(self) -> None:
        """For an adapter that has been given another run's objects."""
        self._state = None
        self._replaces_run = not self._permissions.resume

    def open(self, out: Path, is_past_limit: Callable[[int, float], bool] | None = None) -> None:
        """Refuses a folder that holds another run. Nothing is loaded or written yet.

        Args:
            is_past_limit: Given an iteration and an epoch, says whether nothing is left to train.
        """
        inventory = self._take_inventory()
        for iterator in [*inventory.iterators.values(), *inventory.other_iterators.values()]:
            revive(iterator)
        self._folder = folder = self._folder_for(out, inventory)
        try:
            folder.lock()
            permissions = self._permissions._replace(resume=not self._replaces_run)
            self.start = Start(folder, permissions, self._is_sharded)
        finally:
            folder.unlock()  # `begin` locks again. Until then, an initializer may fail.
        try:
            self._look_at_script(inventory)
            self._check_start(inventory, is_past_limit)
        except BaseException:
            self.start.close()
            raise

    def _look_at_script(self, inventory: Inventory) -> None:
        if self._state is None:
            self._definition = Definition(inventory, self.header)
            self._never_finite = _models.not_finite(inventory)  # Such as a mask of -inf.
            self._state = RunState(inventory)  # Last, since Ctrl-C may come before.
        self._state.settings.follow_edits(inventory)
        if self.start.is_branch:
            self._state.settings.prefer_edits(inventory, self.header)

    def _check_start(
        self, inventory: Inventory, is_past_limit: Callable[[int, float], bool] | None
    ) -> None:
        start = self.start
        if start.resumed is None:
            return
        assert self._state is not None
        start.refuse_misfit(inventory)
        start.refuse_diverged(self._never_finite)
        start.compare(self._definition, self._state.settings.defining)
        progress = start.resumed.name.iteration, self.header.get("epoch_detail", 0)
        if any(self._of_all(is_past_limit and is_past_limit(*progress))):
            start.refuse_finished()
        start.refuse_edited()

    def _folder_for(self, out: Path, inventory: Inventory) -> CheckpointFolder:
        ranks = self._communicator
        if ranks is None and any(hasattr(x, "communicator") for x in inventory.optimizers.values()):
            _ranks.end_job_on_error()
            raise ValueError(
                "the optimizer is ChainerMN's, so all ranks must save and resume together: give "
                "every rank a Checkpoint, and pass it communicator="
            )
        shard = getattr(unwrap(inventory.iterators.get("main")), "shard", None)
        self._is_sharded = shard is not None
        rank, n_ranks = (ranks.rank, ranks.size) if ranks else shard or (0, 1)
        return CheckpointFolder(out, rank, n_ranks, ranks)

    def _of_all(self, value: Any) -> list[Any]:
        return self._folder.of_all_ranks(value)

    def skip_finished(self, way_on: str = "raise the limit") -> None:
        """Called if nothing is left to train. It raises, unless the script has allowed that."""
        self.start.refuse_finished(way_on)
        print(f"The run in {self._folder.path} is finished, and has been loaded", file=sys.stderr)

    def preview(self) -> None:
        assert self._state is not None
        if self.start.resumed is not None:
            self._state.preview(self._take_inventory(), self.start.resumed.data)

    def begin(self, keeps_file_open: bool = False) -> None:
        """Takes the folder, and loads the run. `load_again` needs the file to be kept open."""
        assert self._state is not None
        inventory, start = self._take_inventory(), self.start
        self._saved_at, self._began_at = 0, _progress(inventory)
        self._has_begun = True
        self._folder.lock()
        if self._replaces_run and (aside := self._folder.set_aside()):
            print(f"Starting afresh. The old run's checkpoints are now in {aside}", file=sys.stderr)
        self._replaces_run = False
        self._check = None
        self._marks = Marks.of(self.header)
        self._steps: dict[str, int] = {}
        self._optimizers = inventory.actual_optimizers
        folders = [_unsaved.pop(optimizer, None) for optimizer in self._optimizers.values()]
        if start.resumed is None:
            if self._folder.path.absolute() in folders:
                messages.warn(
                    "this run was interrupted before its first save, so it goes on from the "
                    "weights that it has now, and will not end as an uninterrupted run would. "
                    "For that, build the model and the iterator anew"
                )
            self._state.begin(inventory, None)
        else:
            print(f"Resuming from {start.resumed.path}", file=sys.stderr)
            if start.differences:
                messages.warn(
                    f"the run goes on from {start.resumed.path}, although the script or its data "
                    f"has been edited:{_refusals.listed(start.differences)}"
                )
            start.warn_of_other_seeds(inventory)
            start.warn_of_other_file()
            self._load_start(inventory)
        if not keeps_file_open:
            start.close()
        self.stop_state = self._state.stop_trigger_copy(inventory)
        self.catcher.begin()

    def _load_start(self, inventory: Inventory) -> None:
        start = self.start
        assert start.resumed is not None
        _, name, data = start.resumed
        links = self._load(inventory, data, start.is_same_data, name.rank == self.rank)
        if self._is_finite(inventory) and not start.is_branch:
            self._marks = self._marks._replace(last_finite=name.iteration)
        self._go_on_from(inventory, links, compares=start.is_exact and not start.differences)

    def _load(
        self, inventory: Inventory, data: CheckpointData, is_same_data: bool, is_own: bool
    ) -> dict[str, Any]:
        assert self._state is not None
        links = self._state.begin(inventory, data, is_same_data)
        if is_own:  # From another rank's file, all ranks would draw the same masks.
            randomness.load_globals(data.header, data.arrays)
        return links

    def load_again(self) -> None:
        """Undoes whatever has changed the run since `begin` has loaded it."""
        assert self._state is not None
        self.cancel_update()  # The self-check's hooks are no part of the run.
        inventory = self._take_inventory()
        self._state.end(inventory)
        with warnings.catch_warnings(), closing(self.start):
            warnings.simplefilter("ignore", RuntimeWarning)  # The first load has warned already.
            self._load_start(inventory)
        self.before_update(self._saved_at + 1)

    def _is_finite(self, inventory: Inventory) -> bool:
        return all(self._of_all(_models.not_finite(inventory) <= self._never_finite))

    def _go_on_from(self, inventory: Inventory, links: dict[str, Any], compares: bool) -> None:
        """Starts the self-check. A save and a resume from it must both do exactly this."""
        iteration, folder = inventory.progress.iteration, self._folder
        self._saved_at = iteration
        self._optimizers = inventory.actual_optimizers
        notes = folder.path / folder.name(iteration).notes
        self._check = SelfCheck(notes, iteration, inventory, compares)
        randomness.reseed_cupy([link.device for link in links.values()], iteration, folder.rank)

    def before_update(self, iteration: int, on_noted: Callable[[], None] | None = None) -> None:
        """`iteration` is the one that the update leads to."""
        self._steps = {name: optimizer.t for name, optimizer in self._optimizers.items()}
        if self._check is not None:
            self._check.on_noted = on_noted
            self._check.before_update(iteration)

    def has_updated(self) -> bool:
        """Whether an optimizer has, on any rank, since `before_update`."""
        steps = {name: optimizer.t for name, optimizer in self._optimizers.items()}
        return any(self._of_all(steps != self._steps))

    def after_update(self) -> None:
        if self._check is not None:
            self._check.after_update()

    def cancel_update(self) -> None:
        if self._check is not None:
            self._check.cancel()

    def agree(self, reasons: Reasons) -> Reasons:
        """Joins the ranks' reasons to save, a caught signal included. Rank 0 decides the best."""
        if self.catcher.caught:
            reasons = reasons._replace(signal=self.catcher.caught)
        if self._communicator is None:
            return reasons
        by_rank = dict(self._of_all((self.rank, tuple(reasons))))
        joined = Reasons(*map(max, zip(*by_rank.values())))
        return joined._replace(is_best=Reasons(*by_rank[0]).is_best)

    def has_news(self, iteration: int) -> bool:
        return iteration > self._saved_at

    def save(self, reasons: Reasons, entries: dict[str, object]) -> bool:
        """Returns whether the checkpoint is in place. The `entries` go into its header."""
        assert self._state is not None
        inventory = self._take_inventory()
        iteration = inventory.progress.iteration
        # An optimizer that has made no update in this iteration is summing gradients.
        optimizers = inventory.actual_optimizers
        summing = {name for name in optimizers if self._steps.get(name) == optimizers[name].t}
        data, links = self._state.capture(inventory, self.stop_state, summing)

        is_finite = self._is_finite(inventory)
        marks = self._marks.after_save(iteration, is_finite, reasons.is_best, reasons.is_milestone)
        if not is_finite:
            self._warn_of_overflow()
        data.header.update(
            **marks._asdict(),
            **self._definition.record(self._state.settings.defining),
            **entries,
            origin=self.header.get("origin"),
            epoch_detail=getattr(inventory.progress, "epoch_detail", 0.0),
            sharded=self._is_sharded,
            final=reasons.is_final,
            is_first=not self._saved_at,
            process_rank=randomness.process_rank(),
        )
        is_in_place = self._folder.save(iteration, data)
        if is_in_place:
            self._marks = marks
            if self._keep is not None:
                self._folder.prune(iteration, marks, self._keep)
        self._go_on_from(inventory, links, compares=False)
        return is_in_place

    def finish(self, entries: dict[str, object]) -> None:
        """Makes the present iteration the run's end. If that is saved already, its arrays stay."""
        iteration = self._take_inventory().progress.iteration
        is_saved = not self.has_news(iteration) and self._folder.mark_as_final(iteration)
        if iteration and not is_saved:
            self.save(Reasons(is_final=True), entries)

    def _warn_of_overflow(self) -> None:
        advice = "No earlier checkpoint is without one"
        if self._marks.last_finite is not None:
            path = self._folder.path / str(self._folder.name(self._marks.last_finite))
            advice = f"The last checkpoint without one is {path}, which is kept"
        messages.warn(f"the weights hold a NaN or an infinity. {advice}")

    def load_last_save(self) -> None:
        """For a run that something may have changed since."""
        data = read_checkpoint(self._folder.path / str(self._folder.name(self._saved_at)))
        assert data is not None
        inventory = self._take_inventory()
        with closing(data):
            links = self._load(inventory, data, is_same_data=True, is_own=True)
        self._go_on_from(inventory, links, compares=False)

    def ends_all_ranks(self, signal: int) -> bool:
        return all(self._of_all(self.catcher.is_fatal(signal)))

    def wait_for_all_ranks(self) -> None:
        """Called before a rank exits, since the launcher then kills the others."""
        self._of_all(None)

    def unlock(self) -> None:
        self._folder.unlock()

    def close(self) -> None:
        """Gives the folder and the signals back. A signal that came too late to save for acts."""
        self.cancel_update()
        if self._has_begun and self._state is not None:
            self._has_begun = False
            self._folder.unlock()
            self.start.close()
            inventory = self._take_inventory()
            self._state.end(inventory)
            if not self._saved_at and _progress(inventory) != self._began_at:
                folder = self._folder.path.absolute()
                _unsaved.update(dict.fromkeys(inventory.actual_optimizers.values(), folder))
        self.catcher.end()


def _progress(inventory: Inventory) -> list[object]:
    """It differs from an earlier value once a batch has been served or an update made."""
    updates = [optimizer.t for optimizer in inventory.actual_optimizers.values()]
    return [*updates, *(getattr(x, "epoch_detail", 0) for x in inventory.iterators.values())]
