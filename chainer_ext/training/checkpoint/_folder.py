"""The checkpoints in a run's folder, as all ranks together see them."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from chainer_ext import messages
from chainer_ext.protocols import Communicator, from_all_ranks
from chainer_ext.systems import locked, replace, system
from chainer_ext.training.checkpoint import _format
from chainer_ext.training.checkpoint._format import CheckpointData, CheckpointName
from chainer_ext.training.checkpoint._retention import Marks
from chainer_ext.user_code import randomness


class CheckpointFolder:
    def __init__(
        self, path: Path, rank: int, n_ranks: int, communicator: Communicator | None
    ) -> None:
        self.path = path
        self.rank, self.n_ranks = rank, n_ranks
        self._communicator = communicator
        self._written: set[CheckpointName] = set()
        #: The files of a replaced run that could not be deleted yet.
        self._left_over: set[CheckpointName] = set()
        self._lock = ExitStack()
        self._process_rank = rank if n_ranks > 1 else randomness.process_rank()
        self._draft = path / f".checkpoint-rank{self._process_rank}.tmp"

    def name(self, iteration: int) -> CheckpointName:
        return CheckpointName(iteration, self.rank, self.n_ranks)

    def lock(self) -> None:
        """Takes the folder for this run, and tries whether it can be written."""

        def take() -> None:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = self.path / f".lock-rank{self._process_rank}"
            try:
                self._lock.enter_context(locked(lock, waits=False))
            except BlockingIOError:
                raise RuntimeError(
                    f"another run is using {self.path}: give this run another `out`"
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
        for each in filter(None, [failure, *from_all_ranks(self._communicator, failure)]):
            raise each

    def newest(self) -> tuple[CheckpointName, CheckpointData] | None:
        """The newest that is whole on every rank. Of another number of ranks, rank 0's file."""
        listings = from_all_ranks(self._communicator, _format.list_checkpoints(self.path))
        names = {name for listing in listings for name in listing}
        moments = sorted({(name.iteration, name.n_ranks) for name in names}, reverse=True)
        for iteration, n_ranks in moments:
            name = CheckpointName(iteration, self.rank if n_ranks == self.n_ranks else 0, n_ranks)
            content = b""
            with suppress(FileNotFoundError):
                content = (self.path / str(name)).read_bytes()
            if n_ranks != self.n_ranks and self._communicator is not None:
                content = from_all_ranks(self._communicator, b"" if self.rank else content)[0]
            data = _format.read_checkpoint(content)
            if all(from_all_ranks(self._communicator, data is not None)) and data is not None:
                return name, data
            problem = "is damaged or missing" if data is None else "lacks the file of another rank"
            message = f"the checkpoint {self.path / str(name)} {problem}, and is passed over"
            messages.warn(message)
        # A run that was killed while its ranks wrote their first checkpoint has nothing to lose.
        if len(moments) > 1 or (moments and len(names) >= moments[0][1]):
            raise ValueError(
                f"every checkpoint in {self.path} is damaged: pass resume=False to start afresh"
            )
        return None

    def save(self, iteration: int, data: CheckpointData, replaces_run: bool) -> bool:
        """The file appears whole or not at all. Returns whether it has, on every rank.

        With `replaces_run`, the folder's other checkpoints go once the new one is safely written.
        """
        name = self.name(iteration)
        path = self.path / str(name)

        def write() -> None:
            try:
                _format.write_checkpoint(self._draft, data)
            except OSError as error:
                message = f"cannot write a checkpoint: {error.strerror}"
                raise OSError(error.errno, message, str(path)) from error

        def put_in_place() -> None:
            self._delete_file(name.notes)  # They would be those of an earlier file of this name.
            try:
                replace(self._draft, path)
            except PermissionError:
                if not system.is_in_use(path):
                    raise
                messages.warn(f"{path} is open in another program, so this save is left out")
                return
            system.flush_folder(self.path)
            self._written.add(name)

        # Nothing is deleted, and no rank exits, until all have written.
        self._written.discard(name)
        try:
            self._on_all_ranks(write)
            if replaces_run:
                self._on_all_ranks(self._delete_old_run)
            self._on_all_ranks(put_in_place)
        finally:
            with suppress(OSError):
                self._draft.unlink()
        return all(from_all_ranks(self._communicator, name in self._written))

    def _delete_old_run(self) -> None:
        """Before the new file has its name, or a kill could leave a folder of two runs."""
        self._left_over = {name for name in self._own_checkpoints() if not self._delete(name)}

    def prune(self, iteration: int, marks: Marks, keep: int) -> None:
        """A file that cannot be deleted now, as on Windows while it is open, goes later."""
        left_over = self._left_over - self._written
        self._left_over = {name for name in left_over if not self._delete(name)}
        names = [name for name in self._own_checkpoints() if name.iteration <= iteration]
        kept = marks.to_keep((name.iteration for name in names), keep)
        for name in names:
            if name.iteration not in kept:
                self._delete(name)

    def _own_checkpoints(self) -> list[CheckpointName]:
        """Those that this rank is to delete in time, oldest first. A user's file is none."""
        return [
            name
            for name in _format.list_checkpoints(self.path)
            if name.rank % self.n_ranks == self.rank
            and (name in self._written or _format.is_checkpoint(self.path / str(name)))
        ]

    def _delete(self, name: CheckpointName) -> bool:
        self._delete_file(name.notes)
        return self._delete_file(str(name))

    def _delete_file(self, name: str) -> bool:
        with suppress(PermissionError):
            (self.path / name).unlink(missing_ok=True)
            return True
        return False
