"""The trainer's handle on one worker process."""

from __future__ import annotations

import importlib
import multiprocessing
import os
import signal
import sys
import time
import types
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from multiprocessing.process import BaseProcess

from chainer_ext.loading import Loader, Task
from chainer_ext.loading.executors.processes import _child
from chainer_ext.loading.executors.processes._buffers import BufferPool
from chainer_ext.loading.executors.processes._shipping import JobFile
from chainer_ext.loading.executors.processes._signals import SignalHold
from chainer_ext.systems import system


class Request:
    """A task on its way through a worker."""

    def __init__(self, task: Task, config: bytes) -> None:
        self.task, self.config = task, config
        self.worker: Worker | None = None
        self.buffer = 0
        #: The encoded result and the bytes that it takes in the buffer.
        self.reply: tuple[bytes | slice, int] | None = None
        self.dropped = False
        #: How the workers ended that died with this task at the head of their queue.
        self.deaths: list[str] = []
        self.begun = False

    def free_buffer(self) -> None:
        assert self.worker is not None
        self.worker.buffers.release(self.buffer)


class Worker:
    """A worker process, and what it has been given.

    Attributes:
        requests: Sent and not yet answered, in the order in which the worker runs them.
        ready_at: When the worker had finished starting, or None.
    """

    def __init__(self, number: int) -> None:
        self.number = number
        self.requests: deque[Request] = deque()
        self.tasks_given = 0
        self.ready_at: float | None = None
        self.buffers = BufferPool()
        self.process: BaseProcess | None = None
        ours, self._their_end = system.Channel.pair()
        self.channel = system.Channel(ours, blocking=False)
        self.lifeline = system.Lifeline()

    def start(self, loader: Loader, options: _child.WorkerOptions) -> None:
        job_file, hold = JobFile((loader, options.initializer)), SignalHold()
        self._has_initializer = options.initializer is not None
        is_forked = options.start_method == "fork"
        if options.start_method == "forkserver":
            _preload_in_fork_server()
        offsets = system.file_offsets() if is_forked else {}
        lifeline = self.lifeline.their_end
        process = multiprocessing.get_context(options.start_method).Process(  # type: ignore[attr-defined]
            target=_child.main,
            args=(job_file, self.number, self._their_end, lifeline, hold, offsets),
            name=f"chainer_ext-worker-{self.number}",
            daemon=True,
        )
        try:
            with closing(job_file), self._their_end, lifeline, _main_script(options.imports_main):
                if is_forked:
                    hold.begin()
                with _one_accelerate_thread():
                    process.start()
                self.process = process
                self.lifeline.attach(process)
        finally:
            hold.end()

    def give(self, request: Request) -> None:
        request.worker = self
        request.buffer, dropped = self.buffers.lend()
        self.requests.append(request)
        self.tasks_given += 1
        # Only on a second attempt is it worth a message to know that the task was reached.
        task, announce = request.task.encode(), bool(request.deaths)
        self.channel.send((task, request.config, announce, request.buffer, dropped))

    def blocks(self, request: Request, since: float, grace: float) -> bool:
        """Whether `request` has been waiting behind some other task for `grace` seconds."""
        is_on_another = self.requests and self.requests[0] is not request
        if self.ready_at is None or request.reply or not is_on_another:
            return False
        return time.monotonic() - max(since, self.ready_at) > grace

    def ask_to_end(self) -> None:
        """The worker ends after its task. One that has run no user code yet is killed."""
        has_spoken = self.channel.hang_up() or self.ready_at is not None
        if self.process is not None and not (has_spoken or self._has_initializer):
            self.process.kill()

    def wait(self, deadline: float) -> bool:
        """Whether the worker has ended by then."""
        if self.process is not None:
            self.process.join(max(deadline - time.monotonic(), 0))
        return self.process is None or not self.process.is_alive()

    def reap(self, patience: float) -> int | None:
        """Lets go of a worker that is dead or dying, and returns its exit code."""
        code = None
        if self.process is not None:
            self.process.join(patience)
            code = self.process.exitcode
            self.process.kill()
        self.let_go()
        return code

    def let_go(self) -> None:
        self.channel.close()
        self.lifeline.close()
        self.process = None
        self.requests.clear()  # They point back here, and a cycle would hold on to the buffers.


def _preload_in_fork_server() -> None:
    """Has the fork server import Chainer once for all workers. Its list has no public getter."""
    server = importlib.import_module("multiprocessing.forkserver")._forkserver
    if __package__ not in server._preload_modules:
        multiprocessing.set_forkserver_preload([*server._preload_modules, __package__])


@contextmanager
def _main_script(is_imported: bool) -> Iterator[None]:
    """Hides the script from multiprocessing, if a worker is not to import it."""
    main = sys.modules["__main__"]
    try:
        if not is_imported:
            sys.modules["__main__"] = types.ModuleType("__main__")
        yield
    finally:
        sys.modules["__main__"] = main


@contextmanager
def _one_accelerate_thread() -> Iterator[None]:
    """Apple's BLAS has no call to limit its threads, only a variable that a worker must inherit."""
    name = "VECLIB_MAXIMUM_THREADS"
    is_chosen = name in os.environ
    try:
        os.environ.setdefault(name, os.environ.get("OMP_NUM_THREADS", "1"))
        yield
    finally:
        if not is_chosen:
            os.environ.pop(name, None)


def stop(workers: list[Worker], patience: float) -> None:
    """Ends workers as gently as `patience` allows: a killed one keeps the user's locks for ever."""
    began = time.monotonic()
    try:
        for worker in workers:
            worker.ask_to_end()
        busy = [worker for worker in workers if not worker.wait(began + min(patience * 0.6, 2.0))]
        for worker in busy:
            with suppress(OSError):  # It has ended meanwhile.
                worker.lifeline.unwind()
        for worker in busy:
            worker.wait(began + patience)
    finally:
        for worker in workers:
            if worker.process is not None:
                worker.process.kill()
        for worker in workers:
            worker.reap(patience=0.5)


def describe_exit(code: int | None) -> str:
    if code is None:
        return "closed its connection"
    if code >= 0:
        return f"exited with code {code}"
    names = {number.value: number.name for number in signal.Signals}
    name = names.get(-code, "a signal")
    hint = ", perhaps for lack of memory" if name == "SIGKILL" else ""
    return f"was killed by {name} (signal {-code}){hint}"
