"""What all executors do, and how those with workers load ahead.

Prefetching is only a guess at which tasks will be asked for. A toggle, a reset or a new batch size
makes the guess wrong, and it is then dropped. So nothing has to remember to invalidate anything.
"""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Iterator
from itertools import islice

import chainer

from chainer_ext import messages
from chainer_ext.loading import Loader, ReadAhead, Result, Task
from chainer_ext.user_code.calling import Config

TICK = 0.1  # Seconds between looks at what raises no event.
GRACE = 2.0  # Seconds that the wanted task waits behind one that is no longer wanted.
PATIENCE = 5.0  # Seconds that a worker gets to end, if its successors may need its locks.
FINALIZED = "the iterator was finalized while next() was waiting for a batch"


class Executor:
    """Loads each task in the caller's thread."""

    #: Whether it loads beside the caller with the same global generators, as threads do.
    shares_generators = False

    def __init__(self, loader: Loader) -> None:
        self.loader = loader
        self._read_ahead = ReadAhead.of(loader)

    def load(self, task: Task, guesses: Iterator[Task], timeout: float | None) -> Result:
        """The result of `task`, which `guesses` are expected to follow."""
        result = self._read_ahead.load(task) if self._read_ahead else None
        return result or self.loader.load(task)

    def drop(self) -> None:
        """Forgets what has been loaded ahead."""

    def refresh(self) -> None:
        """Makes the next batch see a change to the dataset."""
        self.drop()

    def close(self, patience: float) -> None:
        """Ends the workers within `patience` seconds. Safe from any thread or signal handler."""


class PrefetchingExecutor(Executor):
    """Keeps a queue of tasks, which a subclass answers in order."""

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        self._submitted: deque[object] = deque()
        #: The process that submitted them, and its config. None if the queue cannot be trusted.
        self._pid: int | None = None
        self._config: Config | None = None

    def load(self, task: Task, guesses: Iterator[Task], timeout: float | None) -> Result:
        submitted = self._submitted
        config, pid = Config.current(), os.getpid()
        is_trusted = self._pid == pid and config.equals(self._config)
        self._pid = None  # If Ctrl-C interrupts what follows, the next call starts afresh.
        if not (is_trusted and submitted and submitted.popleft() == task.encode()):
            self.drop()
            self._config = config
            self._submit(task, config)
        if not submitted:
            self._guesses = guesses
        for guess in islice(self._guesses, max(self._depth() - len(submitted), 0)):
            submitted.append(guess.encode())
            self._submit(guess, config)
        result = self._take(timeout)
        self._pid = pid
        return result

    def drop(self) -> None:
        self._submitted.clear()

    def _depth(self) -> int:
        """How many tasks are worth submitting behind the one that is wanted."""
        raise NotImplementedError

    def _submit(self, task: Task, config: Config) -> None:
        raise NotImplementedError

    def _take(self, timeout: float | None) -> Result:
        """The result of the first task. Warns of a stall every `timeout` seconds."""
        raise NotImplementedError


def warn_of_stall(task: Task, timeout: float, advice: str = "") -> None:
    message = (
        f"still waiting for {task} after {timeout} s.{advice} "
        "If the dataset is only slow, raise dataset_timeout."
    )
    messages.warn_again(message, chainer.iterators.MultiprocessIterator.TimeoutWarning)
