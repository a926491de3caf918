"""The life of a worker process: tasks in, results out, in order."""

from __future__ import annotations

import errno
import functools
import gc
import multiprocessing
import os
import pickle
import signal
import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import threadpoolctl

from chainer_ext import messages
from chainer_ext.loading import Loader, Result, Task
from chainer_ext.loading.executors.processes import _sharing
from chainer_ext.loading.executors.processes._buffers import BufferWriter
from chainer_ext.loading.executors.processes._codec import ResultPickler
from chainer_ext.loading.executors.processes._errors import Portable
from chainer_ext.loading.executors.processes._shipping import JobFile
from chainer_ext.loading.executors.processes._signals import SignalHold
from chainer_ext.loading.executors.processes._stacking_sink import StackingSink
from chainer_ext.systems import system
from chainer_ext.user_code import calling
from chainer_ext.user_code.randomness import libraries

# What a worker says.
READY, BROKEN, BEGUN, DONE = range(4)


class WorkerOptions(NamedTuple):
    n_workers: int
    #: How many tasks a worker runs before it is replaced.
    max_tasks: int | None = None
    #: None stands for multiprocessing's.
    start_method: str | None = None
    initializer: Callable[[int], object] | None = None
    #: Whether a worker that is not forked imports the main script, as multiprocessing has it.
    imports_main: bool = True


def main(
    job_file: JobFile,
    worker_id: int,
    end: Any,
    lifeline: Any,
    hold: SignalHold,
    offsets: _sharing.Offsets,
) -> None:
    gc.freeze()  # Collecting the trainer's objects would copy their pages and run finalizers.
    libraries.keep_inherited()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    system.hold_lifeline(lifeline)
    signal.set_wakeup_fd(-1)
    hold.end_in_child()
    # The dataset may start processes, as they get a lifeline too.
    vars(multiprocessing.current_process())["_config"]["daemon"] = False
    channel = system.Channel(end, blocking=True)
    try:
        try:
            loader = _set_up(job_file, worker_id, offsets)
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


def _set_up(job_file: JobFile, worker_id: int, offsets: _sharing.Offsets) -> Loader:
    loader: Loader
    loader, initializer = job_file.open()
    if job_file.is_inherited:
        loader.held_objects.look_again()  # The dataset may have opened something since.
        _sharing.separate_files(loader.held_objects, offsets)
    _sharing.close_sockets(loader.held_objects)
    system.keep_freed_memory()
    _use_one_thread(job_file.is_inherited)
    if initializer is not None:
        initializer(worker_id)
        loader.held_objects.look_again()
    return loader  # type: ignore[no-any-return]


def _use_one_thread(is_forked: bool) -> None:
    """The workers are the parallelism. The variables serve libraries that are imported later."""
    torch, cv2, _ = libraries.imported()
    asked = os.environ.get("OMP_NUM_THREADS")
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


def _serve(loader: Loader, channel: system.Channel) -> None:
    calling.in_loader_thread.set(False)  # A loader thread may have forked this process.
    calling.in_worker.set(True)
    buffers: defaultdict[int, BufferWriter] = defaultdict(BufferWriter)
    while True:
        for data, config, announce, number, dropped in channel.receive():
            for old in dropped:
                buffers.pop(old, None)
            if announce:
                channel.send((BEGUN,))
            buffer, task = buffers[number], Task.decode(data)
            known = libraries.imported()
            encoded = _run(loader, task, config, buffer)
            if libraries.imported() != known:  # Its generator was not seeded for this task.
                encoded = _run(loader, task, config, buffer)
            for stream in (sys.stdout, sys.stderr):
                with suppress(Exception):  # Closed, or not a file at all.
                    stream.flush()  # A worker's end flushes nothing.
            descriptor = buffer.take_descriptor()
            reply = DONE, encoded, buffer.used, descriptor is not None, buffer.starved
            channel.send(reply, descriptor)


_unpickle_config = functools.lru_cache(maxsize=1)(pickle.loads)


def _run(loader: Loader, task: Task, config: bytes, buffer: BufferWriter) -> bytes | slice:
    buffer.begin()
    pickler = ResultPickler(buffer)
    try:
        _unpickle_config(config).apply_to_process()
        result = loader.load(task, functools.partial(StackingSink, loader, pickler))
        if result.failure and loader.held_objects.sockets:
            _explain_closed_socket(result.failure.error)
        return pickler.encode(result)
    except Exception as error:
        return pickler.encode(Result.failed(error))


def _explain_closed_socket(error: BaseException) -> None:
    if getattr(error, "errno", None) in (errno.EBADF, errno.ENOTSOCK):
        note = "workers cannot share a socket, so each has closed it: connect in worker_init"
        messages.add_note(error, note)
