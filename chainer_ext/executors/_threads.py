"""Loads in threads, example by example and across batches.

Submitting a task puts a call for each thread that it can keep busy on one queue. A thread that
answers works on the task until no example is left to claim, and then takes the next call, so a slow
example holds up one thread only. The caller takes no lock that Ctrl-C could leave held.
"""

from __future__ import annotations

import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from itertools import count
from queue import SimpleQueue

from chainer_ext.core import Failure, Task, background, settings
from chainer_ext.executors._protocols import FINALIZED, GRACE, TICK, Job

_EXAMPLES_AHEAD = 20  # For each thread: twice what hides an example that takes ten times as long.


class _Request:
    def __init__(self, task: Task, job: Job, n_threads: int, place: int) -> None:
        self.task, self.shared = task, job.share(task)
        width = self.shared.width
        # Each call has a cost. Far back in the queue there is time for four examples a call.
        is_far = place * width >= _EXAMPLES_AHEAD // 2 * n_threads
        self.calls = min(-(-width // 4) if is_far else width, n_threads)
        self.dropped = False
        self.done = threading.Lock()
        self.done.acquire()
        self._answered = count(1)

    def answer(self) -> None:
        settings.apply_to_thread(self.task.settings)
        self.shared.work()
        if next(self._answered) == self.calls:
            try:
                self.result = None if self.dropped else self.shared.finish()
            except BaseException as error:
                self.result = Failure(error)
            background.loading.discard(self)
            self.done.release()


def _serve(calls: SimpleQueue[_Request | None]) -> None:
    while request := calls.get():
        request.answer()
        del request


class ThreadExecutor:
    def __init__(self, job: Job, n_threads: int, prefetch: int) -> None:
        self._job, self._n_threads, self._prefetch = job, n_threads, prefetch
        self.depth = max(prefetch, 2)
        self._closed = False
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._pid = os.getpid()
        self._queue: deque[_Request] = deque()
        self._calls: SimpleQueue[_Request | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []

    def submit(self, task: Task) -> None:
        while len(self._threads) < self._n_threads and not self._closed:
            name = f"chainer_ext-loader-{len(self._threads)}"
            thread = threading.Thread(None, _serve, name, (self._calls,), daemon=True)
            self._threads.append(thread)
            thread.start()
        request = _Request(task, self._job, self._n_threads, len(self._queue))
        self._queue.append(request)
        background.loading.add(request)
        for _ in range(request.calls):
            self._calls.put(request)
        ahead = _EXAMPLES_AHEAD * self._n_threads // request.shared.width
        self.depth = max(self._prefetch, 2, min(ahead, 2 * self._n_threads))

    def take(self, timeout: float | None, on_stall: Callable[[Task], None]) -> object:
        request, warned = self._queue[0], time.monotonic()
        while not self._closed and not request.done.acquire(timeout=TICK):
            if timeout is not None and time.monotonic() - warned >= timeout:
                warned = time.monotonic()
                on_stall(request.task)
        if self._closed:
            self._cancel()  # Also what was submitted after the threads had gone.
            raise RuntimeError(FINALIZED)
        self._queue.popleft()
        return vars(request).pop("result")  # Its traceback must not lead back to it.

    def drop(self) -> None:
        """Also waits for the examples being loaded, or else leaves their threads behind."""
        deadline = time.monotonic() + GRACE
        if self._pid == os.getpid():
            self._cancel()
            if all(
                hasattr(request, "result")
                or request.done.acquire(timeout=max(deadline - time.monotonic(), 0))
                for request in self._queue
            ):
                return self._queue.clear()
            self._dismiss()
        self._start_afresh()

    def _cancel(self) -> None:
        for request in list(self._queue):
            request.dropped = True
            request.shared.cancel()
            background.loading.discard(request)

    def _dismiss(self) -> None:
        for _ in range(self._n_threads):
            self._calls.put(None)

    def close(self, patience: float) -> None:
        self._closed = True
        if sys.is_finalizing():
            return
        self._cancel()
        self._dismiss()
        deadline = time.monotonic() + patience
        for thread in self._threads:
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join(max(deadline - time.monotonic(), 0))
