"""The life of a worker process: tasks in, results out, in order."""

from __future__ import annotations

import fcntl
import functools
import gc
import multiprocessing.util
import os
import pickle
import select
import signal
import socket
import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import NamedTuple

import threadpoolctl

from chainer_ext.core import Task, gate, libraries
from chainer_ext.executors.processes import _files
from chainer_ext.executors.processes._buffers import BufferWriter
from chainer_ext.executors.processes._channel import Channel
from chainer_ext.executors.processes._codec import ResultPickler
from chainer_ext.executors.processes._errors import Portable
from chainer_ext.executors.processes._shipping import JobFile
from chainer_ext.executors.processes._signals import SignalHold
from chainer_ext.executors.processes._stacking_sink import StackingSink
from chainer_ext.sources import Loader, Result

# What a worker says.
READY, BROKEN, BEGUN, DONE = range(4)
#: Makes a worker leave the user's code by an exception, which releases the locks that it holds.
UNWIND = signal.SIGURG


class WorkerOptions(NamedTuple):
    n_workers: int
    #: How many tasks a worker runs before it is replaced.
    max_tasks: int | None
    start_method: str
    initializer: Callable[[int], object] | None


def main(
    job_file: JobFile,
    worker_id: int,
    end: socket.socket,
    lifeline: Connection,
    hold: SignalHold,
    offsets: _files.Offsets,
) -> None:
    gc.freeze()  # Collecting the trainer's objects would copy their pages and run finalizers.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the trainer to handle.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(UNWIND, lambda *_: sys.exit(0))
    signal.set_wakeup_fd(-1)
    hold.end_in_child()
    _die_with_parent(lifeline.fileno())
    # The dataset may start processes, as they get a lifeline too.
    vars(multiprocessing.current_process())["_config"]["daemon"] = False
    multiprocessing.util.register_after_fork(lifeline, _pass_on)
    channel = Channel(end, blocking=True)
    try:
        try:
            _files.reopen(offsets)
            loader, initializer = job_file.open()
            _use_one_thread(job_file.is_inherited)
            if initializer is not None:
                initializer(worker_id)
        except Exception as error:
            channel.send((BROKEN, pickle.dumps(Portable(error))))
            return
        channel.send((READY,))
        _serve(loader, channel)
    except EOFError:
        os._exit(0)
    except SystemExit as exit:
        # An orderly exit would wait for the dataset's threads, and look like a stall.
        os._exit(exit.code if isinstance(exit.code, int) else 1)


def _die_with_parent(lifeline: int) -> None:
    """Has the kernel end this process when the trainer's end of the pipe closes.

    SIGIO's default action does it, even in C code that holds the GIL against a watchdog thread.
    """
    signal.signal(signal.SIGIO, signal.SIG_DFL)
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    poller = select.poll()
    poller.register(lifeline, select.POLLIN)
    if poller.poll(0):  # It closed before we were listening.
        os._exit(0)


def _pass_on(lifeline: Connection) -> None:
    # An open pipe signals one owner, so each process opens it again.
    _die_with_parent(os.open(f"/proc/self/fd/{lifeline.fileno()}", os.O_RDONLY | os.O_NONBLOCK))


def _use_one_thread(is_forked: bool) -> None:
    """The workers are the parallelism. The variables serve libraries that are imported later."""
    (torch, cv2, _), asked = libraries.imported(), os.environ.get("OMP_NUM_THREADS")
    # OpenMP hangs after a fork if it may use threads, whatever the user has asked for.
    if asked is None or (is_forked and asked != "1"):
        os.environ.setdefault("OMP_NUM_THREADS", "1")
        threadpoolctl.threadpool_limits(1, "openmp" if asked else None)
    if torch and (asked is None or is_forked):
        torch.set_num_threads(1)
    if "OPENCV_FOR_THREADS_NUM" not in os.environ:
        os.environ["OPENCV_FOR_THREADS_NUM"] = "1"
        if cv2:
            cv2.setNumThreads(0)


def _serve(loader: Loader, channel: Channel) -> None:
    gate.in_loader_thread.set(False)  # A loader thread may have forked this process.
    gate.in_worker.set(True)
    buffers: defaultdict[int, BufferWriter] = defaultdict(BufferWriter)
    while True:
        for data, settings, announce, number, dropped in channel.receive():
            for old in dropped:
                buffers.pop(old, None)
            if announce:
                channel.send((BEGUN,))
            buffer, task, known = buffers[number], Task.decode(data), libraries.imported()
            encoded = _run(loader, task, settings, buffer)
            if libraries.imported() != known:  # Its generator was not seeded for this task.
                encoded = _run(loader, task, settings, buffer)
            for stream in (sys.stdout, sys.stderr):
                with suppress(Exception):  # Closed, or not a file at all.
                    stream.flush()  # A worker's end flushes nothing.
            descriptor = buffer.take_descriptor()
            reply = DONE, encoded, buffer.used, descriptor is not None, buffer.starved
            channel.send(reply, descriptor)


_unpickle_settings = functools.lru_cache(maxsize=1)(pickle.loads)


def _run(loader: Loader, task: Task, settings: bytes, buffer: BufferWriter) -> bytes | slice:
    buffer.begin()
    pickler = ResultPickler(buffer)
    try:
        _unpickle_settings(settings).apply_to_process()
        return pickler.encode(loader.load(task, StackingSink(loader, task, pickler)))
    except Exception as error:
        return pickler.encode(Result.failed(error))
