"""The checkpoints in a trainer's folder, as all ranks together see them."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from chainer_ext.checkpoint import _format
from chainer_ext.checkpoint._format import CheckpointData, CheckpointName
from chainer_ext.core import Communicator, checks
from chainer_ext.training import gather


class CheckpointFolder:
    def __init__(
        self, path: Path, rank: int, n_ranks: int, communicator: Communicator | None
    ) -> None:
        self.path, self.rank, self.n_ranks, self._communicator = path, rank, n_ranks, communicator
        self._written: set[CheckpointName] = set()

    def newest(self) -> tuple[CheckpointName, CheckpointData] | None:
        """The newest that is whole on every rank. Of another number of ranks, rank 0's file."""
        listings = gather(self._communicator, _format.list_checkpoints(self.path))
        names = {name for listing in listings for name in listing}
        moments = sorted({(name.iteration, name.n_ranks) for name in names}, reverse=True)
        for iteration, n_ranks in moments:
            name = CheckpointName(iteration, self.rank if n_ranks == self.n_ranks else 0, n_ranks)
            content = b""
            with suppress(FileNotFoundError):
                content = (self.path / str(name)).read_bytes()
            if n_ranks != self.n_ranks and self._communicator is not None:
                content = gather(self._communicator, b"" if self.rank else content)[0]
            data = _format.read_checkpoint(content)
            if all(gather(self._communicator, data is not None)) and data is not None:
                return name, data
            problem = "is damaged or missing" if data is None else "lacks the file of another rank"
            message = f"the checkpoint {self.path / str(name)} {problem}, and is passed over"
            checks.warn(message)
        # A run that was killed while its ranks wrote their first checkpoint has nothing to lose.
        if len(moments) > 1 or (moments and len(names) >= moments[0][1]):
            raise ValueError(
                f"every checkpoint in {self.path} is damaged: delete them to start afresh"
            )
        return None

    def save(self, iteration: int, data: CheckpointData, keep: int) -> None:
        name, failure = CheckpointName(iteration, self.rank, self.n_ranks), None
        try:
            _format.write_checkpoint(self.path, name, data)
        except OSError as error:
            failure = error
        # Nothing is deleted, and no rank exits, until all have written.
        for each in filter(None, [failure, *gather(self._communicator, failure)]):
            raise each
        self._written.add(name)
        self._prune(iteration, keep)

    def _prune(self, iteration: int, keep: int) -> None:
        names = [
            name
            for name in _format.list_checkpoints(self.path)
            if name.iteration <= iteration
            and name.rank % self.n_ranks == self.rank
            and (name in self._written or _format.is_checkpoint(self.path / str(name)))
        ]
        kept = sorted({name.iteration for name in names})[-keep:]
        for name in names:
            if name.iteration not in kept:
                (self.path / str(name)).unlink(missing_ok=True)
        self._written = set(names)
