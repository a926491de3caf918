"""The checkpoints in a trainer's folder, as all ranks together see them."""

from __future__ import annotations

import fcntl
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from chainer_ext.checkpoint import _format
from chainer_ext.checkpoint._format import CheckpointData, CheckpointName
from chainer_ext.core import Communicator, checks, seeding
from chainer_ext.files import locked
from chainer_ext.training import gather


class CheckpointFolder:
    def __init__(
        self, path: Path, rank: int, n_ranks: int, communicator: Communicator | None
    ) -> None:
        self.path, self.rank, self.n_ranks, self._communicator = path, rank, n_ranks, communicator
        self._written: set[CheckpointName] = set()
        self._lock = ExitStack()
        self._process_rank = rank if n_ranks > 1 else seeding.launcher_rank()
        self._draft = path / f".checkpoint-rank{self._process_rank}.tmp"
        #: The iteration of the newest checkpoint whose weights hold no NaN, which is never deleted.
        self.last_finite: int | None = None

    def name(self, iteration: int) -> CheckpointName:
        return CheckpointName(iteration, self.rank, self.n_ranks)

    def lock(self) -> None:
        """Takes the folder for this run, and tries whether it can be written."""

        def take() -> None:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = self.path / f".lock-rank{self._process_rank}"
            try:
                self._lock.enter_context(locked(lock, fcntl.LOCK_NB))
            except BlockingIOError:
                raise RuntimeError(
                    f"another run is using {self.path}: give this trainer another `out`"
                ) from None
            self._draft.write_bytes(b"\0")
            self._draft.unlink()

        self._on_all_ranks(take)

    def unlock(self) -> None:
        self._lock.close()

    def _on_all_ranks(self, action: Callable[[], None]) -> None:
        """If it fails on one rank, it raises on all, so that none is left waiting."""
        failure = None
        try:
            action()
        except (OSError, RuntimeError) as error:
            failure = error
        for each in filter(None, [failure, *gather(self._communicator, failure)]):
            raise each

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

    def save(self, iteration: int, data: CheckpointData, has_nan: bool, keep: int) -> None:
        name = self.name(iteration)
        if not any(gather(self._communicator, has_nan)):
            self.last_finite = iteration
        else:
            advice = "No earlier checkpoint is without one"
            if self.last_finite is not None:
                path = self.path / str(self.name(self.last_finite))
                advice = f"The last checkpoint without one is {path}, which is kept"
            checks.warn(f"the weights hold a NaN. {advice}")
        data.header["last_finite"] = self.last_finite

        def write() -> None:
            (self.path / name.notes).unlink(missing_ok=True)  # Left by a file that was deleted.
            _format.write_checkpoint(self.path / str(name), self._draft, data)

        self._on_all_ranks(write)  # Nothing is deleted, and no rank exits, until all have written.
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
        kept = [*sorted({name.iteration for name in names})[-keep:], self.last_finite]
        for name in names:
            if name.iteration not in kept:
                (self.path / name.notes).unlink(missing_ok=True)
                (self.path / str(name)).unlink(missing_ok=True)
        self._written = set(names)
