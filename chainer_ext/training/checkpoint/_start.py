"""Decides where a run starts from: afresh, from its own folder, or from another run's checkpoint.

A folder that holds another run is refused here, before anything is loaded or written.
"""

from __future__ import annotations

import os
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from chainer_ext import messages
from chainer_ext.iterators import communicator_of, given_seed
from chainer_ext.training.checkpoint import _format, _models, _refusals
from chainer_ext.training.checkpoint._folder import CheckpointFolder
from chainer_ext.training.checkpoint._format import CheckpointData, CheckpointName
from chainer_ext.training.checkpoint._inventory import Inventory
from chainer_ext.training.checkpoint._refusals import Definition
from chainer_ext.training.checkpoint._retention import Marks
from chainer_ext.user_code import randomness


class Permissions(NamedTuple):
    """What the script has declared."""

    resume: bool
    allow_edits: bool
    skip_finished: bool
    #: The checkpoint to branch from.
    origin: Path | None = None

    @classmethod
    def of(cls, resume: object, allow_edits: bool, skip_finished: bool) -> Permissions:
        if isinstance(resume, bool):
            return cls(resume, allow_edits, skip_finished)
        if isinstance(resume, (str, os.PathLike)) and resume:
            return cls(True, allow_edits, skip_finished, Path(resume))
        shown = messages.brief(resume)
        raise TypeError(f"resume must be True, False or the path of a checkpoint, not {shown}")


class Resumed(NamedTuple):
    path: Path
    name: CheckpointName
    data: CheckpointData


class Start:
    """Made while the folder is locked.

    Attributes:
        resumed: The checkpoint to load, or None for a fresh run.
        header: That checkpoint's. Empty for a fresh run.
        is_branch: Whether the checkpoint is another run's, as named by ``resume``.
        differences: How the script differs from the saved run's, once `compare` has run.
        is_exact: Whether every rank goes on from a file of its own.
        is_same_data: Whether the saved run had this rank's training data.
    """

    def __init__(
        self, folder: CheckpointFolder, permissions: Permissions, is_sharded: bool
    ) -> None:
        self._folder, self._permissions, self._is_sharded = folder, permissions, is_sharded
        origin = permissions.origin
        found = folder.newest(is_sharded) if permissions.resume else None
        self.resumed = found and Resumed(folder.path / str(found[0]), *found)
        self.is_branch = origin is not None and found is None
        if origin is not None and self.is_branch:
            self.resumed = Resumed(origin, *folder.origin(origin))
            # The best and the milestones are files of the other folder.
            self.resumed.data.header.update(Marks()._asdict(), origin=_short_name(origin))
        self.header = self.resumed.data.header if self.resumed else {}
        if origin is not None and self.header.get("origin") != _short_name(origin):
            self.close()
            raise _refusals.other_origin(origin, folder.path)
        self.allows_edits = permissions.allow_edits or self.is_branch
        self.differences: list[str] = []
        self._objections: list[str] = []
        self.is_same_data = True
        name = self.resumed and self.resumed.name
        self._is_own = name is None or name == folder.name(name.iteration)
        self.is_exact = all(folder.of_all_ranks(self._is_own))

    def close(self) -> None:
        if self.resumed is not None:
            self.resumed.data.close()

    def refuse_misfit(self, inventory: Inventory) -> None:
        """Raises for a checkpoint that this run cannot load, whatever the script allows."""
        assert self.resumed is not None
        path, name, data = self.resumed
        n_ranks = self._folder.n_ranks
        if not self.is_exact and not (self._is_sharded and data.header["sharded"]):
            raise ValueError(
                f"{path} is of a run on {name.n_ranks} ranks, not {n_ranks}: only a run whose "
                "iterator has shard= resumes on another number. resume=False starts afresh"
                if name.n_ranks != n_ranks
                else f"{path} lacks the file of a rank, and is of a run without shard="
            )
        if any(hasattr(each, "communicated_target") for each in inventory.optimizers.values()):
            raise ValueError(
                "ChainerMN's optimizer with double_buffering=True cannot be resumed, since a "
                "gradient is always under way: switch that off to go on"
            )
        for how in filter(None, self._folder.of_all_ranks(_models.other_model(inventory, data))):
            raise _refusals.other_model(path, how)

    def refuse_diverged(self, never_finite: Container[str]) -> None:
        """`never_finite` are the weights that the script itself gives an infinity, as a mask."""
        assert self.resumed is not None
        path, name, data = self.resumed
        last_finite = self.header.get("last_finite")
        is_only_loaded = self.header.get("final") and self._permissions.skip_finished
        if last_finite == name.iteration or is_only_loaded:
            return
        # A user who names the checkpoint knows best whether its infinities are meant.
        has_diverged = _models.has_diverged(data, None if self.is_branch else never_finite)
        if any(self._folder.of_all_ranks(has_diverged)):
            finite = path.with_name(str(name._replace(iteration=last_finite or 0)))
            raise _refusals.diverged_run(path, finite if last_finite else None)

    def compare(self, definition: Definition, settings: Mapping[str, object]) -> None:
        assert self.resumed is not None
        of_data = list(definition.data_differences(self.header))
        of_settings = list(definition.setting_differences(self.header, settings))
        # Ranks without a communicator all write under one name.
        writer, reader = self.header.get("process_rank"), randomness.process_rank()
        if self.resumed.name.n_ranks == self._folder.n_ranks == 1 and writer not in (None, reader):
            of_settings.append(f"it was saved by MPI rank {writer}, and this is rank {reader}")
        self.is_same_data = not of_data
        self.differences = self._joined(of_settings + of_data)
        # An unchanged script may well scale its rate or its batch size by the number of ranks,
        # or give one rank other extensions.
        self._objections = self._joined(of_settings + of_data if self._is_own else of_data)

    def warn_of_other_seeds(self, inventory: Inventory) -> None:
        """A refusal would stop a requeued script that draws its seed."""
        assert self.resumed is not None
        for name, iterator in inventory.iterators.items():
            seed = given_seed(iterator)
            saved = self.resumed.data.arrays.get(f"updater/iterator:{name}/chainer_ext_seed")
            # Under a communicator, all ranks take the seed of rank 0.
            is_used = self._folder.rank == 0 or communicator_of(iterator) is None
            if is_used and seed is not None and saved is not None and int(saved) != seed:
                messages.warn(
                    f"the iterator {name!r} has seed={seed}, but the run goes on with its saved "
                    f"seed, {saved}. For a run with the new seed, give it another `out`"
                )

    def warn_of_other_file(self) -> None:
        assert self.resumed is not None
        name = self.resumed.name
        if name.n_ranks == self._folder.n_ranks and not self._is_own:
            messages.warn(
                f"no disk has a whole file of rank {self._folder.rank}, so it goes on from that of "
                f"rank {name.rank}. The batches stay the same, but not its dropout masks"
            )

    def _joined(self, lines: list[str]) -> list[str]:
        of_all = self._folder.of_all_ranks(lines)
        return list(dict.fromkeys(line for each in of_all for line in each))

    def refuse_edited(self) -> None:
        if self.resumed is not None and self._objections and not self.allows_edits:
            raise _refusals.other_run(self.resumed.path, self._objections)

    def refuse_finished(self, way_on: str = "raise the limit") -> None:
        """Called if nothing is left to train. It raises, unless the script has allowed that."""
        assert self.resumed is not None
        if self._objections or not self._permissions.skip_finished:
            raise _refusals.finished_run(self.resumed.path, self._objections, way_on)


def _short_name(origin: Path) -> str:
    """Its folder's name and its iteration, which stay if the runs are moved to another disk."""
    name: Any = _format.name_of(origin.name)
    file = origin.name if name is None else CheckpointName(name.iteration, 0, 1)
    return f"{origin.absolute().parent.name}/{file}"
