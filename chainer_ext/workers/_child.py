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
from typing import Any, Protocol

import threadpoolctl

from chainer_ext.workers._channel import Channel
from chainer_ext.workers._codec import Failure, Outbox
from chainer_ext.workers._errors import Portable
from chainer_ext.workers._shipping import Parcel
from chainer_ext.workers._signals import SignalHold
from chainer_ext.workers._slabs import SlabWriter

# What a worker says.
READY, BROKEN, BEGUN, DONE = range(4)


class Job(Protocol):
    def start(self, worker_id: int) -> None:
        """Runs once in each worker, before its first task."""

    def run(self, task: bytes, outbox: Outbox) -> Any:
        """Returns the result. It must depend on the task alone, which may be run again."""


def main(
    parcel: Parcel, worker_id: int, end: socket.socket, lifeline: Any, hold: SignalHold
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
            job = parcel.open()
            if "OMP_NUM_THREADS" not in os.environ:
                threadpoolctl.threadpool_limits(1)  # The workers are the parallelism.
            job.start(worker_id)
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
    slabs: defaultdict[int, SlabWriter] = defaultdict(SlabWriter)
    while True:
        for task, announce, number, dropped in channel.receive():
            for old in dropped:
                slabs.pop(old, None)
            if announce:
                channel.send((BEGUN,))
            slab = slabs[number]
            slab.begin()
            outbox = Outbox(slab)
            try:
                encoded = outbox.encode(job.run(task, outbox))
            except Exception as error:
                encoded = outbox.encode(Failure(Portable(error)))  # type: ignore[arg-type]
            for stream in filter(None, (sys.stdout, sys.stderr)):
                stream.flush()  # Workers are ended by a signal, which flushes nothing.
            grown = slab.descriptor is not None
            channel.send((DONE, encoded, slab.used, grown, slab.starved), slab.descriptor)
