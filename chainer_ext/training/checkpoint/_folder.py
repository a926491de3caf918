"""The checkpoints in a run's folder, as all ranks together see them."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from chainer_ext import messages
from chainer_ext.protocols import Communicator, T, from_all_ranks
from chainer_ext.systems import locked, replace, system
from chainer_ext.training.checkpoint import _format, _ranks
from chainer_ext.training.checkpoint._format import CheckpointData, CheckpointName
from chainer_ext.training.checkpoint._newest import Search
from chainer_ext.training.checkpoint._retention import Marks


class CheckpointFolder:
    def __init__(
        self, path: Path, rank: int, n_ranks: int, communicator: Communicator | None
    ) -> None:
        self.path = path
        self.rank, self.n_ranks = rank, n_ranks
        self._communicator = communicator
        #: This rank's files that may be deleted in time, oldest first. None until it first prunes.
        self._prunable: list[CheckpointName] | None = None
        self._lock = ExitStack()
        #: Whether the ranks have private disks, which may hold the files of other ranks.
        self._has_moved = False
        self._draft = path / f".checkpoint-rank{rank}.tmp"

    def name(self, iteration: int) -> CheckpointName:
        return CheckpointName(iteration, self.rank, self.n_ranks)

    def lock(self) -> None:
        """Takes the folder for this run, and tries whether it can be written."""

        def take() -> None:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = self.path / f".lock-rank{self.rank}"
            try:
                self._lock.enter_context(locked(lock, waits=False))
            except BlockingIOError:
                advice = "give this run another `out`"
                if self._communicator is None and _ranks.is_one_of_several():
                    _ranks.end_job_on_error()
                    advice = "give each rank another `out`, or pass communicator= on every rank"
                raise RuntimeError(f"another run is using {self.path}: {advice}") from None
            self._draft.write_bytes(b"\0")
            self._draft.unlink()

        self._on_all_ranks(take)

    def unlock(self) -> None:
        self._lock.close()

    def of_all_ranks(self, value: T) -> list[T]:
        return from_all_ranks(self._communicator, value)

    def _on_all_ranks(self, action: Callable[[], None]) -> None:
        """If it fails on one rank, it raises on all, so that none is left waiting."""
        failure = None
        try:
            action()
        except (OSError, RuntimeError) as error:
            failure = error
        for each in filter(None, [failure, *self.of_all_ranks(failure)]):
            raise each

    def newest(self, is_sharded: bool) -> tuple[CheckpointName, CheckpointData] | None:
        search = Search(self.path, self.rank, self.n_ranks, self._communicator)
        found = search.newest(is_sharded)
        self._has_moved = search.has_sent_files
        return found

    def origin(self, path: Path) -> tuple[CheckpointName, CheckpointData]:
        """The checkpoint to branch from. `path` may name the file of any rank."""
        name = _format.name_of(path.name)
        if name and name.n_ranks == self.n_ranks:
            name = self.name(name.iteration)
            path = path.with_name(str(name))
        data = None if path.is_dir() else _format.read_checkpoint(path)
        if not all(self.of_all_ranks(data is not None)) or data is None:
            raise ValueError(
                f"resume names {path}, which is missing, damaged or no checkpoint. "
                "chainer_ext.checkpoints(folder) lists the files of a run"
            )
        return name or CheckpointName(int(data.arrays["updater/iteration"]), 0, 1), data

    def set_aside(self) -> Path | None:
        """Moves the checkpoints, if there are any, into a subfolder, which it returns."""
        number = 1
        while self._own(_format.list_checkpoints(self.path / f"replaced-{number}")):
            number += 1
        target = self.path / f"replaced-{max(self.of_all_ranks(number))}"
        moved = []

        def move(names: list[CheckpointName]) -> None:
            for name in names:  # The newest goes last, so what a kill leaves can be resumed.
                if _format.is_checkpoint(self.path / str(name)):
                    target.mkdir(exist_ok=True)
                    moved.append(name)
                    for file in str(name), name.notes:
                        with suppress(FileNotFoundError):
                            replace(self.path / file, target / file)

        self._on_all_ranks(lambda: move(self._own(_format.list_checkpoints(self.path))))
        if self._communicator is not None:  # A private disk may have files of other ranks.
            self._on_all_ranks(lambda: move(_format.list_checkpoints(self.path)))
        return target if any(self.of_all_ranks(bool(moved))) else None

    def save(self, iteration: int, data: CheckpointData) -> bool:
        """The file appears whole or not at all. Returns whether it has, on every rank."""
        self._delete_file(self.name(iteration).notes)  # They are of an earlier file of this name.
        return self._put(iteration, lambda draft: _format.write_checkpoint(draft, data))

    def mark_as_final(self, iteration: int) -> bool:
        """Makes a saved checkpoint the run's end. Returns False if a rank lacks its file."""
        path = self.path / str(self.name(iteration))
        if not all(self.of_all_ranks(_format.is_checkpoint(path))):
            return False
        self._put(iteration, lambda draft: _format.copy_as_final(path, draft))
        return True

    def _put(self, iteration: int, write_to: Callable[[Path], None]) -> bool:
        path = self.path / str(self.name(iteration))
        is_in_place = False

        def write() -> None:
            try:
                write_to(self._draft)
            except OSError as error:
                message = f"cannot write a checkpoint: {error.strerror}"
                raise OSError(error.errno, message, str(path)) from error

        def put_in_place() -> None:
            nonlocal is_in_place
            try:
                replace(self._draft, path)
            except PermissionError:
                if not system.is_in_use(path):
                    raise
                messages.warn(f"{path} is open in another program, so this save is left out")
                return
            system.flush_folder(self.path)
            is_in_place = True

        # Nothing is deleted, and no rank exits, until all have written.
        try:
            self._on_all_ranks(write)
            self._on_all_ranks(put_in_place)
        finally:
            with suppress(OSError):
                self._draft.unlink()
        return all(self.of_all_ranks(is_in_place))

    def prune(self, iteration: int, marks: Marks, keep: int) -> None:
        """Called after each save. Only the first call lists the folder, which may be large.

        A file that cannot be deleted now, as on Windows while it is open, goes later.
        """
        if self._prunable is None:
            names, milestones = _format.list_checkpoints(self.path), set(marks.milestones)
            self._prunable = [
                name
                for name in (names if self._has_moved else self._own(names))
                if name.iteration not in milestones and _format.is_checkpoint(self.path / str(name))
            ]
        elif marks.milestones[-1:] == (iteration,):
            self._prunable = [name for name in self._prunable if name.iteration != iteration]
        elif self.name(iteration) not in self._prunable:
            self._prunable.append(self.name(iteration))
        # The best does not count towards `keep`, nor does a later file, which must be damaged.
        earlier = {name.iteration for name in self._prunable if name.iteration <= iteration}
        doomed = set(sorted(earlier - {marks.best})[:-keep]) - {marks.last_finite}
        self._prunable = [
            name for name in self._prunable if not (name.iteration in doomed and self._delete(name))
        ]

    def _own(self, names: list[CheckpointName]) -> list[CheckpointName]:
        """Those that this rank looks after. They may be of a run on more ranks."""
        return [name for name in names if name.rank % self.n_ranks == self.rank]

    def _delete(self, name: CheckpointName) -> bool:
        self._delete_file(name.notes)
        return self._delete_file(str(name))

    def _delete_file(self, name: str) -> bool:
        with suppress(PermissionError):
            (self.path / name).unlink(missing_ok=True)
            return True
        return False
