"""The life of a worker process: tasks in, results out, in order."""

from __future__ import annotations

import fcntl
import gc
import os
import pickle
import select
import signal
import socket
import sys
from collections import defaultdict
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import NamedTuple

import threadpoolctl

from chainer_ext.core import Failure, Task, settings
from chainer_ext.executors._protocols import Job
from chainer_ext.executors.processes._buffers import BufferWriter
from chainer_ext.executors.processes._channel import Channel
from chainer_ext.executors.processes._codec import ResultPickler
from chainer_ext.executors.processes._errors import Portable
from chainer_ext.executors.processes._shipping import JobFile
from chainer_ext.executors.processes._signals import SignalHold

# What a worker says.
READY, BROKEN, BEGUN, DONE = range(4)


class WorkerOptions(NamedTuple):
    n_workers: int
    #: How many tasks a worker runs before it is replaced.
    max_tasks: int | None
    start_method: str
    initializer: Callable[[int], object] | None


def main(
    job_file: JobFile, worker_id: int, end: socket.socket, lifeline: Connection, hold: SignalHold
) -> None:
    gc.freeze()  # Collecting the trainer's objects would copy their pages and run finalizers.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the trainer to handle.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.set_wakeup_fd(-1)
    hold.end_in_child()
    _die_with_parent(lifeline.fileno())
    channel = Channel(end, blocking=True)
    try:
        try:
            job, initializer = job_file.open()
            if "OMP_NUM_THREADS" not in os.environ:
                threadpoolctl.threadpool_limits(1)  # The workers are the parallelism.
            if initializer is not None:
                initializer(worker_id)
        except Exception as error:
            channel.send((BROKEN, pickle.dumps(Portable(error))))
            return
        channel.send((READY,))
        _serve(job, channel)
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


def _serve(job: Job, channel: Channel) -> None:
    buffers: defaultdict[int, BufferWriter] = defaultdict(BufferWriter)
    while True:
        for data, announce, number, dropped in channel.receive():
            for old in dropped:
                buffers.pop(old, None)
            if announce:
                channel.send((BEGUN,))
            buffer = buffers[number]
            buffer.begin()
            writer = ResultPickler(buffer)
            try:
                task = Task.decode(data)
                settings.apply_to_process(task.settings)
                encoded = writer.encode(job.write(task, writer))
            except Exception as error:
                encoded = writer.encode(Failure(Portable(error)))  # type: ignore[arg-type]
            for stream in filter(None, (sys.stdout, sys.stderr)):
                stream.flush()  # Workers are ended by a signal, which flushes nothing.
            grown = buffer.descriptor is not None
            channel.send((DONE, encoded, buffer.used, grown, buffer.starved), buffer.descriptor)
