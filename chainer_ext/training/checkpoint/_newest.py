"""Finds the checkpoint that all ranks go on from.

Hosts may have private disks, and come back in another order or be replaced. So a rank's file is
taken from whichever rank has it whole.
"""

from __future__ import annotations

import tempfile
from collections import defaultdict
from pathlib import Path
from typing import IO, Any, NamedTuple

from chainer_ext import messages
from chainer_ext.protocols import Communicator, from_all_ranks
from chainer_ext.training.checkpoint import _format
from chainer_ext.training.checkpoint._format import CheckpointData, CheckpointName

#: The bytes of a file that go into one message.
_CHUNK = 1 << 24


class Moment(NamedTuple):
    """One save, which has a file for each rank."""

    iteration: int
    n_ranks: int


class Search:
    """All ranks search together, and come to the same moment.

    Attributes:
        has_sent_files: Whether a rank could not see a file that another has.
    """

    def __init__(
        self, folder: Path, rank: int, n_ranks: int, communicator: Communicator | None
    ) -> None:
        self._folder, self._rank, self._n_ranks = folder, rank, n_ranks
        self._communicator: Any = communicator
        self.has_sent_files = False
        #: The ranks whose files are on this rank's disk.
        self._here: dict[Moment, list[int]] = defaultdict(list)
        for name in _format.list_checkpoints(folder):
            self._here[Moment(name.iteration, name.n_ranks)].append(name.rank)
        of_all = self._of_all(list(self._here))
        self._moments = sorted({moment for each in of_all for moment in each}, reverse=True)

    def newest(self, is_sharded: bool) -> tuple[CheckpointName, CheckpointData] | None:
        """The ranks of a sharded run stand at one place, so each can go on from any one's file."""
        attempts = [(moment, False) for moment in self._moments]
        if is_sharded and self._communicator is not None:
            # A kill may have cut the newest save short. The one before it is then still exact.
            attempts = attempts[:2] + [(moment, True) for moment in self._moments]
        for moment, any_will_do in attempts:
            if found := self._read_on_all(moment, any_will_do or moment.n_ranks != self._n_ranks):
                self._warn_of(self._moments[: self._moments.index(moment)])
                return found
        self._warn_of(self._moments)
        if self._moments and not self._is_cut_first_save():
            raise ValueError(
                f"every checkpoint in {self._folder} is damaged, or lacks the file of a rank. If "
                "the hosts have private disks, run on those that have the files. Only a run whose "
                "iterator has shard= can do without one. resume=False starts afresh"
            )
        return None

    def _of_all(self, value: Any) -> list[Any]:
        return from_all_ranks(self._communicator, value)

    def _path(self, moment: Moment, rank: int) -> Path:
        return self._folder / str(CheckpointName(moment.iteration, rank, moment.n_ranks))

    def _read_on_all(
        self, moment: Moment, any_will_do: bool
    ) -> tuple[CheckpointName, CheckpointData] | None:
        # On another number of ranks, all take rank 0's file.
        rank = self._rank if moment.n_ranks == self._n_ranks else 0
        data = _format.read_checkpoint(self._path(moment, rank))
        reports = self._of_all((self._rank, rank, data is not None))
        wanted = {reader: file for reader, file, is_whole in sorted(reports) if not is_whole}
        if wanted:
            holders = self._holders(moment, set(wanted.values()))
            if any_will_do:
                holders.update({file: reader for reader, file, is_whole in reports if is_whole})
                holders = holders or self._holders(moment, set(range(moment.n_ranks)))
                for reader, file in wanted.items():
                    wanted[reader] = file if file in holders else min(holders, default=file)
            if set(wanted.values()) <= set(holders):
                for reader, file in wanted.items():
                    received = self._pass(self._path(moment, file), holders[file], reader)
                    if received is not None:
                        rank, data = file, _format.read_checkpoint(received)
        if all(self._of_all(data is not None)) and data is not None:
            return CheckpointName(moment.iteration, rank, moment.n_ranks), data
        if data is not None:
            data.close()
        return None

    def _holders(self, moment: Moment, files: set[int]) -> dict[int, int]:
        """For each of these ranks' files that is whole on some disk, a rank that sees it."""
        whole = {}
        for file in files.intersection(self._here[moment]):
            if data := _format.read_checkpoint(self._path(moment, file)):
                data.close()
                whole[file] = self._rank
        holders: dict[int, int] = {}
        for each in self._of_all(whole):
            holders.update(each)
        return holders

    def _pass(self, path: Path, holder: int, reader: int) -> Path | IO[bytes] | None:
        """Returns the file on the rank `reader`, and None on the others."""
        if holder == reader:
            return path if self._rank == reader else None
        self.has_sent_files = True
        if self._rank == holder:
            with path.open("rb") as file:
                while chunk := file.read(_CHUNK):
                    self._communicator.send_obj(chunk, reader)
            self._communicator.send_obj(b"", reader)
        elif self._rank == reader:
            copy = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115 (its reader closes it)
            while chunk := self._communicator.recv_obj(holder):
                copy.write(chunk)
            copy.seek(0)
            return copy
        return None

    def _is_cut_first_save(self) -> bool:
        """A run that was killed while its ranks wrote their first checkpoint has little to lose."""
        moment, *older = self._moments
        files = {rank for each in self._of_all(self._here[moment]) for rank in each}
        headers = [_format.read_header(self._path(moment, x)) for x in self._here[moment][:1]]
        is_first = any(header.get("is_first") for header in headers)
        return any(self._of_all(is_first)) and not older and len(files) < moment.n_ranks

    def _warn_of(self, moments: list[Moment]) -> None:
        for moment in moments:
            path = self._path(moment, self._rank % moment.n_ranks)
            problem = "is damaged" if moment.n_ranks == 1 else "is not whole for every rank"
            messages.warn(f"the checkpoint {path} {problem}, and is passed over")
