"""Loads in threads, example by example and across batches.

Submitting a task puts a call for each thread that it can keep busy on one queue. A thread that
answers works on the task until no example is left to claim, and then takes the next call, so a slow
example holds up one thread only. The caller takes no lock that Ctrl-C could leave held.
"""

from __future__ import annotations

import atexit
import os
import sys
import threading
import time
import weakref
from collections import deque
from queue import SimpleQueue

from chainer_ext.loading import Loader, Result, Sink, Task, Witnesses
from chainer_ext.loading.executors._executor import (
    FINALIZED,
    GRACE,
    PATIENCE,
    TICK,
    PrefetchingExecutor,
    warn_of_stall,
)
from chainer_ext.loading.executors._shared_sink import SharedSink
from chainer_ext.user_code import calling
from chainer_ext.user_code.calling import Config, background

_EXAMPLES_AHEAD = 20  # For each thread, so that a slow example leaves none of them idle.


class _Request:
    """A task on its way through the threads, with `place` tasks ahead of it in the queue."""

    def __init__(
        self, task: Task, config: Config, loader: Loader, n_threads: int, place: int
    ) -> None:
        self.task, self._config, self._loader = task, config, loader
        self._source = loader.choose(task)
        self.sink = SharedSink(loader, task) if self._source.is_divisible else loader.new_sink(task)
        #: They are asked just before the user's code first sees the examples.
        self.witnesses = self.sink.witnesses
        width = len(task.indices) if self._source.is_divisible else 1
        #: How many threads it can keep busy.
        self.width = width
        # Waking a thread has a cost. So a task that will not be wanted for a while is left to
        # fewer threads, each of which reads about eight of its examples.
        is_far = place * width >= _EXAMPLES_AHEAD // 2 * n_threads
        self.calls = min(-(-width // 8) if is_far else width, n_threads)
        self._calls_left = deque(range(self.calls))
        self.dropped = self.is_done = False
        self.done = threading.Lock()
        self.done.acquire()

    def answer(self) -> None:
        """Reads what is left to claim. The thread that ends the last call makes the result."""
        self._config.apply_to_thread()
        sink = self.sink
        try:
            try:
                if not self.dropped:
                    self._source.read(self.task, sink)
            finally:
                is_last = self._calls_left.pop() == 0
            if is_last and not self.dropped:
                self._finish()
        except BaseException as error:
            self.result = Result.failed(error)
        if is_last:
            background.loading.discard(self)
            self.is_done = True
            self.done.release()

    def _finish(self) -> None:
        rows = self.sink.contents()
        if self.task.convert and self.witnesses is not None:
            if self.witnesses.any_has_changed():
                return  # The caller finds that too, and reads the batch again.
            self.witnesses = None  # The converter may write into the examples.
        self.result = self._loader.finish(self.task, rows, self.sink.bad_examples)

    def wait(self, deadline: float) -> bool:
        """Whether it is done by then. An interrupted `_take` may have acquired the lock already."""
        return self.is_done or self.done.acquire(timeout=max(deadline - time.monotonic(), 0))


def _serve(calls: SimpleQueue[_Request | None]) -> None:
    calling.in_loader_thread.set(True)
    while request := calls.get():
        request.answer()
        del request


class ThreadExecutor(PrefetchingExecutor):
    shares_generators = True

    def __init__(self, loader: Loader, n_threads: int, prefetch: int) -> None:
        super().__init__(loader)
        self._n_threads, self._prefetch = n_threads, prefetch
        self._closed = False
        self._start_afresh()
        _executors.add(self)
        # Registered anew, so that it runs before the exit handlers of the dataset's libraries.
        atexit.unregister(_end_all)
        atexit.register(_end_all)

    def _start_afresh(self) -> None:
        self._owner = os.getpid()
        self._queue: deque[_Request] = deque()
        self._calls: SimpleQueue[_Request | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []

    def _depth(self) -> int:
        ahead = _EXAMPLES_AHEAD * self._n_threads // self._queue[-1].width
        return max(self._prefetch, 2, min(ahead, 2 * self._n_threads))

    def _submit(self, task: Task, config: Config) -> None:
        while len(self._threads) < self._n_threads and not self._closed:
            name = f"chainer_ext-loader-{len(self._threads)}"
            thread = threading.Thread(None, _serve, name, (self._calls,), daemon=True)
            self._threads.append(thread)
            _threads.add(thread)
            thread.start()
        request = _Request(task, config, self.loader, self._n_threads, len(self._queue))
        self._queue.append(request)
        background.loading.add(request)
        for _ in range(request.calls):
            self._calls.put(request)

    def _take(self, timeout: float | None) -> Result:
        request, warned = self._queue[0], time.monotonic()
        while not self._closed and not request.done.acquire(timeout=TICK):
            if timeout is not None and time.monotonic() - warned >= timeout:
                warned = time.monotonic()
                warn_of_stall(request.task, timeout)
        if self._closed:
            self._cancel()  # Also what was submitted after the threads had gone.
            raise RuntimeError(FINALIZED)
        self._queue.popleft()
        if request.witnesses is not None and self._may_be_refilled(request.witnesses):
            return self._read_again(request.task, request.witnesses)
        result: Result = vars(request).pop("result")  # Or an error's traceback would form a cycle.
        return result

    def _may_be_refilled(self, witnesses: Witnesses) -> bool:
        """Loading ahead may refill a batch too, so the first one waits briefly for the second."""
        if witnesses.is_thorough and self._queue:
            deadline = time.monotonic() + TICK
            while not self._queue[0].is_done and time.monotonic() < deadline:
                time.sleep(0.001)
        return witnesses.any_has_changed()

    def _read_again(self, task: Task, witnesses: Witnesses) -> Result:
        """The script may have changed a witness, and not the dataset. So we read with nothing else
        running, and the dataset refills only if that changes a witness once more.
        """
        self.drop()
        renewed = witnesses.renewed()
        return self.loader.load(task, lambda task: Sink(task, self.loader.copy, renewed))

    def drop(self) -> None:
        """Also waits for the examples being loaded, or else leaves their threads behind."""
        super().drop()
        deadline = time.monotonic() + GRACE
        if self._owner == os.getpid():
            self._cancel()
            if all(request.wait(deadline) for request in self._queue):
                self._queue.clear()
                return
            self._dismiss()
        self._start_afresh()

    def _cancel(self) -> None:
        for request in list(self._queue):
            request.dropped = True
            request.sink.cancel()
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
        _join(self._threads, patience)


def _join(threads: list[threading.Thread], patience: float) -> None:
    deadline = time.monotonic() + patience
    for thread in threads:
        if thread.is_alive() and thread is not threading.current_thread():
            thread.join(max(deadline - time.monotonic(), 0))


_executors: weakref.WeakSet[ThreadExecutor] = weakref.WeakSet()
_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


def _end_all() -> None:
    """Python stops daemon threads wherever they are, which crashes or hangs a C library."""
    for executor in list(_executors):
        executor.close(0)
    _join(list(_threads), PATIENCE)
