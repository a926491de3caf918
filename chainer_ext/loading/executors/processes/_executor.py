"""A queue of tasks, answered in order whatever happens to the workers.

There is no thread. Workers go on with what they have been sent while the trainer computes, and
everything else happens inside `ProcessExecutor._take`.
"""

from __future__ import annotations

import atexit
import multiprocessing
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable

from chainer_ext import messages
from chainer_ext.loading import Loader, Result, Task
from chainer_ext.loading.executors._executor import (
    FINALIZED,
    PATIENCE,
    TICK,
    PrefetchingExecutor,
    warn_of_stall,
)
from chainer_ext.loading.executors.processes._buffers import MAX_HELD, Leases
from chainer_ext.loading.executors.processes._child import WorkerOptions
from chainer_ext.loading.executors.processes._codec import decode
from chainer_ext.loading.executors.processes._shipping import pickle_config
from chainer_ext.loading.executors.processes._supervisor import Supervisor
from chainer_ext.loading.executors.processes._worker import Request
from chainer_ext.systems import system
from chainer_ext.user_code.calling import Config

_HASTE = 1.0  # Seconds that workers get to end after Ctrl-C or `finalize`.
_LARGE = 8 << 20
_BUDGET = 1 << 30  # Bytes in flight, unless `prefetch` asks for more.
_FORK_ADVICE = (
    " A lock that was held when the workers were forked (OpenCV, BLAS, logging) blocks them for"
    ' ever: start_method="forkserver" or "spawn" avoids that.'
)


class ProcessExecutor(PrefetchingExecutor):
    """Keeps at least `prefetch` tasks in flight behind the one that is being taken."""

    _warned_of_memory = False  # Once a process.

    def __init__(self, loader: Loader, options: WorkerOptions, prefetch: int) -> None:
        if multiprocessing.current_process().daemon:
            raise RuntimeError(
                "a daemon process, such as a worker of multiprocessing.Pool, cannot start worker "
                "processes: use chainer_ext.MultithreadIterator there"
            )
        super().__init__(loader)
        system.allow_many_files()
        options = _with_start_method(options, loader)
        self._options, self._prefetch = options, prefetch
        self._supervisor = Supervisor(loader, options)
        self._closed = False
        self._disown()
        _executors.add(self)

    def _disown(self) -> None:
        self._supervisor.disown()
        # Not a lock, which Ctrl-C at the wrong instruction would leave held for ever.
        self._taker: int | None = None
        self._forget_tasks()

    def _forget_tasks(self) -> None:
        self._submitted.clear()
        self._queue: deque[Request] = deque()
        self._leases = Leases()

    def _depth(self) -> int:
        # Two tasks a worker: one to run, and one to go on with while the trainer is away. For
        # large batches one extra task in all is enough, and more would only crowd the caches.
        size, workers = self._supervisor.result_bytes, self._options.n_workers
        wanted = 2 * workers if 0 < size < _LARGE else workers + 1
        return max(self._prefetch, min(wanted, _BUDGET // size if size else 8))

    def _submit(self, task: Task, config: Config) -> None:
        if not self._queue:  # All tasks in the queue have the same config.
            self._pickled_config = pickle_config(config)
        self._supervisor.has_unassigned = True
        self._queue.append(Request(task, self._pickled_config))

    def refresh(self) -> None:
        self._stop(PATIENCE)

    def drop(self) -> None:
        super().drop()
        unwanted, self._queue = self._queue, deque()
        for request in unwanted:
            request.dropped = True
            if request.reply is not None:
                request.free_buffer()

    def _take(self, timeout: float | None) -> Result:
        try:
            self._taker = threading.get_ident()
            return self._wait(timeout)
        except BaseException:
            # Ctrl-C can land in the middle of any bookkeeping. Tasks can be run again.
            self._stop()
            raise
        finally:
            self._taker = None
            if self._closed:
                self._stop()

    def _wait(self, timeout: float | None) -> Result:
        supervisor = self._supervisor
        if not self._closed:
            self._leases.collect()
            supervisor.listen(0)
        began = warned = inspected = time.monotonic()
        while not self._closed:
            request = self._queue[0]
            if len(request.deaths) > 1:
                self._queue.popleft()
                what, how = request.task, ", the second ".join(request.deaths)
                message = f"two workers died loading {what}: the first {how}"
                return Result.failed(RuntimeError(message))
            if supervisor.has_unassigned or request.worker is None:
                self._assign()
            if supervisor.warnings or supervisor.starved:
                self._warn()
            if request.reply is not None:
                return self._open(self._queue.popleft())
            supervisor.listen(TICK)
            now = time.monotonic()
            if now - inspected >= TICK and request.reply is None:
                inspected = now
                supervisor.inspect(request, began)
                if timeout is not None and now - warned >= timeout:
                    warned = now
                    is_forked = self._options.start_method == "fork"
                    warn_of_stall(request.task, timeout, _FORK_ADVICE if is_forked else "")
        raise RuntimeError(FINALIZED)

    def _assign(self) -> None:
        self._supervisor.has_unassigned = False
        for request in self._queue:
            # A task that may have killed a worker waits for its turn. So it is blamed for a second
            # death only if that comes within one `_take`, not for any two kills from outside.
            waits = request.worker is not None or (request.deaths and request is not self._queue[0])
            if not waits and not self._supervisor.give(request):
                break
        self._supervisor.limit_buffers(2 * self._depth() + MAX_HELD)

    def _warn(self) -> None:
        warnings = self._supervisor.warnings
        if self._supervisor.starved and not self._warned_of_memory:
            ProcessExecutor._warned_of_memory = True
            warnings.append(
                "shared memory is full, so batches take a slower way. "
                f"{system.FULL_MEMORY_ADVICE}, or lower n_processes or n_prefetch"
            )
        while warnings:
            messages.warn(warnings.pop(0))

    def _open(self, request: Request) -> Result:
        assert request.worker is not None and request.reply is not None
        encoded, size = request.reply
        memory = self._leases.open(request.worker.buffers, request.buffer, size)
        try:
            return decode(encoded, memory)  # type: ignore[no-any-return]
        except Exception as error:
            what = request.task
            failure = RuntimeError(f"cannot unpickle what a worker loaded for {what}: {error!r}")
            failure.__cause__ = error
            return Result.failed(failure)

    def _stop(self, patience: float = _HASTE) -> None:
        self._keep_batches()
        self._forget_tasks()
        self._supervisor.stop(patience)

    def _keep_batches(self) -> None:
        self._leases.retire()

    def close(self, patience: float = _HASTE) -> None:
        if self._closed:  # Also at the interpreter's very end, when modules are gone.
            return
        self._closed = True
        # A `_take` in another thread stops the workers itself, within a tick. If a signal handler
        # has called us from within `_take`, that does so once the handler has returned.
        deadline = time.monotonic() + 2 * patience
        while self._taker not in (None, threading.get_ident()) and time.monotonic() < deadline:
            time.sleep(0.01)
        if self._taker is None:
            self._stop(patience)


def _with_start_method(options: WorkerOptions, loader: Loader) -> WorkerOptions:
    chosen = options.start_method or multiprocessing.get_start_method(allow_none=True)
    method = chosen or multiprocessing.get_all_start_methods()[0]
    if method == "fork" and loader.held_objects.has_polars:
        # A forked Polars waits for ever for its threads. A script that expects forks has no
        # `__main__` guard, so it is not imported: what it defines is sent along.
        return options._replace(start_method="spawn", imports_main=False)
    return options._replace(start_method=method)


_executors: weakref.WeakSet[ProcessExecutor] = weakref.WeakSet()


def _for_all(method: Callable[[ProcessExecutor], None]) -> None:
    for executor in list(_executors):
        method(executor)


system.on_fork(
    before=lambda: _for_all(ProcessExecutor._keep_batches),
    after_in_child=lambda: _for_all(ProcessExecutor._disown),
)
atexit.register(_for_all, ProcessExecutor.close)
