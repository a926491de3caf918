"""What an executor does, and what it asks of the job that it runs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

from chainer_ext.core import ResultWriter, Task

TICK = 0.1  # Seconds between looks at what raises no event.
GRACE = 2.0  # Seconds that the wanted task waits behind one that is no longer wanted.
PATIENCE = 5.0  # Seconds that a worker gets to end, if its successors may need its locks.
FINALIZED = "the iterator was finalized while next() was waiting for a batch"


class SharedTask(Protocol):
    """A task that several threads work on."""

    #: How many threads it can keep busy.
    @property
    def width(self) -> int: ...

    def work(self) -> None:
        """Loads examples until none is left to claim."""

    def cancel(self) -> None: ...

    def finish(self) -> object:
        """The result. Called once, by the last thread whose `work` ends."""


class Job(Protocol):
    def load(self, task: Task) -> object:
        """The result, made in this thread."""

    def share(self, task: Task) -> SharedTask: ...

    def write(self, task: Task, writer: ResultWriter) -> object:
        """What a worker process sends for `rebuild` to make the result from."""

    def rebuild(self, written: Any, /) -> object: ...


class Executor(Protocol):
    """A queue of tasks, answered in order."""

    @property
    def depth(self) -> int:
        """How many tasks are worth submitting behind the one that is wanted."""

    def submit(self, task: Task) -> None: ...

    def take(self, timeout: float | None, on_stall: Callable[[Task], None]) -> object:
        """The result or `Failure` of the first task. Calls `on_stall` every `timeout` seconds."""

    def drop(self) -> None:
        """Forgets the tasks that have not been taken."""

    def close(self, patience: float) -> None:
        """Ends the workers within `patience` seconds. Safe from any thread or signal handler."""
