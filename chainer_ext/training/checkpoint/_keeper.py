"""Keeps one run: decides whether to resume, saves, checks, and answers signals.

An adapter calls, in this order::

    open ── preview ── begin ──▶ before_update ── after_update ── agree ── save ──▶ close
                                      ▲                                 │
                                      └─────────────────────────────────┘

With a communicator every rank does so, and all come to the same decisions.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from chainer_ext import messages
from chainer_ext.iterators import revive, unwrap
from chainer_ext.protocols import Communicator, from_all_ranks
from chainer_ext.training.checkpoint import _models, _refusals
from chainer_ext.training.checkpoint._folder import CheckpointFolder
from chainer_ext.training.checkpoint._format import FORMAT, CheckpointData, CheckpointName
from chainer_ext.training.checkpoint._inventory import Inventory
from chainer_ext.training.checkpoint._parts import StateCopy
from chainer_ext.training.checkpoint._refusals import Definition, Permissions
from chainer_ext.training.checkpoint._retention import Marks
from chainer_ext.training.checkpoint._run_state import RunState
from chainer_ext.training.checkpoint._self_check import SelfCheck
from chainer_ext.training.checkpoint._signal_catcher import SignalCatcher
from chainer_ext.user_code import randomness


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
        header: That of the checkpoint which the run resumes from. Empty for a fresh run.
        stop_state: The adapter has it taken before the stop trigger answers.
    """

    def __init__(
        self,
        take_inventory: Callable[[], Inventory],
        keep: int,
        signals: Iterable[int],
        communicator: Communicator | None,
        permissions: Permissions,
    ) -> None:
        self._take_inventory = take_inventory
        self._keep = keep
        self._communicator = communicator
        self._permissions = permissions
        self._replaces_run = not permissions.resume
        self._state: RunState | None = None
        self._check: SelfCheck | None = None
        self._has_begun = False
        self.catcher = SignalCatcher(signals)
        self.header: dict[str, Any] = {}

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
            self._resumed = None if self._replaces_run else folder.newest()
        finally:
            folder.unlock()  # `begin` locks again. Until then, an initializer may fail.
        self.header = self._resumed[1].header if self._resumed else {}
        if self._state is None:
            self._state = RunState(inventory)
            self._definition = Definition(inventory, self.header)
            self._never_finite = _models.not_finite(inventory)  # Such as a mask of -inf.
        self._state.settings.follow_edits(inventory)
        self._differences: list[str] = []
        if self._resumed is not None:
            self._compare(inventory, *self._resumed, is_past_limit)

    def _folder_for(self, out: Path, inventory: Inventory) -> CheckpointFolder:
        ranks = self._communicator
        if ranks is None and any(hasattr(x, "communicator") for x in inventory.optimizers.values()):
            raise ValueError(
                "the optimizer is ChainerMN's, so all ranks must save and resume together: give "
                "every rank a Checkpoint, and pass it communicator="
            )
        shard = getattr(unwrap(inventory.iterators.get("main")), "shard", None)
        self._is_sharded = shard is not None
        rank, n_ranks = (ranks.rank, ranks.size) if ranks else shard or (0, 1)
        return CheckpointFolder(out, rank, n_ranks, ranks)

    def _compare(
        self,
        inventory: Inventory,
        name: CheckpointName,
        data: CheckpointData,
        is_past_limit: Callable[[int, float], bool] | None,
    ) -> None:
        assert self._state is not None
        header, n_ranks = data.header, self._folder.n_ranks
        self._path = path = self._folder.path / str(name)
        if name.n_ranks != n_ranks and not (self._is_sharded and header["sharded"]):
            raise ValueError(
                f"{path} is of a run on {name.n_ranks} ranks, not {n_ranks}: only a run whose "
                "iterator has shard= resumes on another number. resume=False starts afresh"
            )
        if any(hasattr(each, "communicated_target") for each in inventory.optimizers.values()):
            raise ValueError(
                "ChainerMN's optimizer with double_buffering=True cannot be resumed, since a "
                "gradient is always under way: switch that off to go on"
            )
        for how in filter(None, self._of_all(_models.other_model(inventory, data))):
            raise _refusals.other_model(path, how)

        of_data = list(self._definition.data_differences(header))
        of_settings = list(
            self._definition.setting_differences(header, self._state.settings.defining)
        )
        self._differences = self._joined(of_settings + of_data)
        # An unchanged script may well scale its rate or its batch size by the number of ranks.
        self._objections = self._differences if name.n_ranks == n_ranks else self._joined(of_data)
        is_over = is_past_limit and is_past_limit(name.iteration, header.get("epoch_detail", 0))
        if any(self._of_all(is_over)):
            self._refuse_finished()
        if self._objections and not self._permissions.allow_edits:
            raise _refusals.other_run(path, self._objections)

    def _of_all(self, value: Any) -> list[Any]:
        return from_all_ranks(self._communicator, value)

    def _joined(self, lines: list[str]) -> list[str]:
        return list(dict.fromkeys(line for each in self._of_all(lines) for line in each))

    def _refuse_finished(self) -> None:
        if self._objections or not self._permissions.skip_finished:
            raise _refusals.finished_run(self._path, self._objections)

    def skip_finished(self) -> None:
        """Called if nothing is left to train. It raises, unless the script has allowed that."""
        self._refuse_finished()
        print(f"The run in {self._folder.path} is finished, and has been loaded", file=sys.stderr)

    def preview(self) -> None:
        assert self._state is not None
        if self._resumed is not None:
            self._state.preview(self._take_inventory(), self._resumed[1])

    def begin(self) -> None:
        """Takes the folder, and loads the run."""
        assert self._state is not None
        self._has_begun = True
        self._folder.lock()
        resumed, self._resumed = self._resumed, None
        inventory = self._take_inventory()
        self._check = None
        self._saved_at = 0
        self._marks = Marks.of(self.header)
        self._steps: dict[str, int] = {}
        self._optimizers = inventory.actual_optimizers
        if resumed is None:
            self._state.begin(inventory, None)
        else:
            print(f"Resuming from {self._path}", file=sys.stderr)
            self._load(inventory, *resumed)
        parts = self._state.parts(inventory)
        self.stop_state = StateCopy([x for x in parts if x.identity.role == "stop_trigger"])
        self.catcher.begin()

    def _load(self, inventory: Inventory, name: CheckpointName, data: CheckpointData) -> None:
        assert self._state is not None
        if self._differences:
            messages.warn(
                f"the run goes on from {self._path}, although the script or its data has been "
                f"edited:{_refusals.listed(self._differences)}"
            )
        links = self._state.begin(inventory, data)
        if name.rank == self._folder.rank:  # Or all ranks would draw the same masks.
            randomness.load_globals(data.header, data.arrays)
        if self._is_finite(inventory):
            self._marks = self._marks._replace(last_finite=name.iteration)
        self._go_on_from(inventory, links, compares=not self._differences)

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

    def after_update(self) -> None:
        if self._check is not None:
            self._check.after_update()

    def cancel_update(self) -> None:
        if self._check is not None:
            self._check.cancel()

    def agree(self, reasons: Reasons) -> Reasons:
        """One rank's reason is every rank's. A signal that has come is added."""
        if self.catcher.caught:
            reasons = reasons._replace(signal=self.catcher.caught)
        if self._communicator is None:
            return reasons
        return Reasons(*map(max, zip(*self._of_all(tuple(reasons)))))

    def has_news(self, iteration: int) -> bool:
        return iteration > self._saved_at

    def save(self, reasons: Reasons, observation: dict[str, list[float]]) -> CheckpointData:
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
            observation=observation,
            epoch_detail=getattr(inventory.progress, "epoch_detail", 0.0),
            sharded=self._is_sharded,
            final=reasons.is_final,
        )
        if self._folder.save(iteration, data, self._replaces_run):
            self._marks = marks
            self._folder.prune(iteration, marks, self._keep)
        self._replaces_run = False
        self._go_on_from(inventory, links, compares=False)
        return data

    def _warn_of_overflow(self) -> None:
        advice = "No earlier checkpoint is without one"
        if self._marks.last_finite is not None:
            path = self._folder.path / str(self._folder.name(self._marks.last_finite))
            advice = f"The last checkpoint without one is {path}, which is kept"
        messages.warn(f"the weights hold a NaN or an infinity. {advice}")

    def go_back_to(self, data: CheckpointData) -> None:
        """Loads what `save` has just returned, after something may have changed the run."""
        assert self._state is not None
        inventory = self._take_inventory()
        data.header["format"] = FORMAT
        links = self._state.begin(inventory, data)
        randomness.load_globals(data.header, data.arrays)
        self._go_on_from(inventory, links, compares=False)

    def ends_all_ranks(self, signal: int) -> bool:
        return all(self._of_all(self.catcher.is_fatal(signal)))

    def wait_for_all_ranks(self) -> None:
        """A rank that ends has the others killed."""
        self._of_all(None)

    def unlock(self) -> None:
        self._folder.unlock()

    def close(self) -> None:
        """Gives the folder and the signals back. A signal that came too late to save for acts."""
        self.cancel_update()
        if self._has_begun and self._state is not None:
            self._has_begun = False
            self._folder.unlock()
            self._state.settings.end(self._take_inventory())
        self.catcher.end()
