"""What an executor does, and what it asks of the job that it runs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

from chainer_ext.core import ResultWriter, Task


class Job(Protocol):
    def load(self, task: Task) -> object:
        """The result, made in this thread."""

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

    def close(self) -> None:
        """Ends the workers. Safe from any thread, and from a signal handler."""
