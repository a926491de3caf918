"""Prefetching is only a guess at which tasks will be asked for.

A toggle, a reset or a new batch size makes the guess wrong, and it is then dropped. So nothing
has to remember to invalidate anything.
"""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice

from chainer_ext.core import Failure, Task, settings
from chainer_ext.executors._protocols import Executor, Job


class Prefetcher:
    def __init__(self, executor: Executor) -> None:
        self.executor = executor
        self._submitted: deque[tuple[int, bytes]] = deque()  # A fork inherits no tasks.

    def load(
        self,
        task: Task,
        guesses: Iterator[Task],
        timeout: float | None,
        on_stall: Callable[[Task], None],
    ) -> object:
        """The result or `Failure` of `task`, which `guesses` are expected to follow."""
        executor = self.executor
        if not executor.depth:
            executor.submit(task)
            return executor.take(timeout, on_stall)
        submitted, pid, now = self._submitted, os.getpid(), settings.capture()
        task = Task(task.spans, task.convert, now)
        self._submitted = deque([(0, b"")])  # If we are interrupted, the next call drops it all.
        if not submitted or submitted.popleft() != (pid, task.encode()):
            submitted.clear()
            executor.drop()
            executor.submit(task)
        if not submitted:
            self._guesses = guesses
        for guess in islice(self._guesses, max(executor.depth - len(submitted), 0)):
            guess = Task(guess.spans, guess.convert, now)
            submitted.append((pid, guess.encode()))
            executor.submit(guess)
        result = executor.take(timeout, on_stall)
        self._submitted = submitted
        return result

    def drop(self) -> None:
        if self._submitted:
            self._submitted = deque()
            self.executor.drop()


class InlineExecutor:
    """Runs each task in the caller's thread, when it is taken."""

    depth = 0

    def __init__(self, job: Job) -> None:
        self._job = job

    def submit(self, task: Task) -> None:
        self._task = task

    def take(self, timeout: float | None, on_stall: Callable[[Task], None]) -> object:
        try:
            return self._job.load(self._task)
        except Exception as error:
            return Failure(error)

    def drop(self) -> None:
        pass

    def close(self, patience: float) -> None:
        pass
