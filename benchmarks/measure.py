"""Runs each contender in a process of its own, so that none inherits another's threads or heap."""

import contextlib
import gc
import importlib
import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import time
import traceback
import warnings
import zlib

import chainer
import numpy
import psutil
from contenders import bare
from workloads import mlp_update

# Ends a process group once its input closes, which it does however the benchmark ends. Python's
# resource tracker ignores SIGTERM, and then removes what a peer leaves in /dev/shm.
_REAPER = "read line; kill -TERM -$0; kill -CONT -$0; sleep 1; kill -KILL -$0"
_reapers = []


class Runner:
    """A process that answers with the next value of a generator, and is frozen in between.

    So contenders can take many short turns, which a machine's changing speed hits alike.
    """

    def __init__(self, generate, module=None):
        self._pipe, theirs = multiprocessing.Pipe()
        if (pid := os.fork()) == 0:
            try:
                os.setsid()
                for end in [self._pipe, *(reaper.stdin for reaper in _reapers)]:
                    end.close()
                warnings.simplefilter("ignore")
                os.environ["PYTHONWARNINGS"] = "ignore"  # For the resource tracker.
                if module:
                    sys.stderr = open(os.dup(2), "w", 1)  # noqa: SIM115  For our own errors.
                    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # The helpers of peers are noisy.
                    importlib.import_module({"spdl": "spdl.pipeline"}.get(module, module))
                values = generate()
                with contextlib.suppress(EOFError, ConnectionError):
                    while theirs.recv():
                        theirs.send(next(values))
            except BaseException:
                traceback.print_exc()
            os._exit(1)
        self._pid = pid
        theirs.close()
        options = {
            "stdin": subprocess.PIPE,
            "stderr": subprocess.DEVNULL,
            "start_new_session": True,
        }
        self._reaper = subprocess.Popen(["sh", "-c", _REAPER, str(pid)], **options)
        _reapers[:] = [*(each for each in _reapers if each.poll() is None), self._reaper]

    def ask(self, meanwhile=None):
        with contextlib.suppress(ProcessLookupError):  # It has yet to make its group.
            os.killpg(self._pid, signal.SIGCONT)
        self._pipe.send(True)
        deadline = time.monotonic() + 120
        while not self._pipe.poll(0.05 if meanwhile else 5):
            if time.monotonic() > deadline:
                raise TimeoutError("a contender hangs")
            if meanwhile:
                meanwhile()
        value = self._pipe.recv()
        os.killpg(self._pid, signal.SIGSTOP)
        return value

    def close(self):
        if not self._reaper.stdin.closed:
            family = psutil.Process(self._pid).children(recursive=True)
            self._reaper.stdin.close()
            os.waitpid(self._pid, 0)
            psutil.wait_procs(family, timeout=0.1)


def peak_memory(generate):
    """The most bytes that a contender's processes add during its first two turns."""
    for reaper in _reapers:  # Until all earlier contenders have gone.
        reaper.wait()
    gc.collect()  # Or an earlier workload's data may be freed between two samples.
    samples = [memory()]
    with contextlib.closing(Runner(generate)) as runner:
        for _ in range(3):
            runner.ask(lambda: samples.append(memory()))
    return max(samples) - samples[0]


def memory():
    """Proportional set size, which counts a shared page once over all the processes."""
    total = 0
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total


def seconds(function, *args, **kwargs):
    began = time.perf_counter()
    function(*args, **kwargs)
    return time.perf_counter() - began


def rate(batches, seconds):
    """Batches a second, after a warm-up."""
    for duration in (seconds / 3, seconds):
        began, count = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - began) < duration or count < 5:
            batch = next(batches)  # noqa: F841  Held while the next one loads, as in training.
            count += 1
    return count / elapsed


def speeds(contender, dataset, workload, seconds):
    """Sets the contender up, which is not timed, and then yields examples a second for ever."""
    multiprocessing.set_start_method(workload.start_method, force=True)
    update = mlp_update()
    batches = contender(dataset, workload, True)
    for _ in range(4 * workload.n_processes):  # Until every worker has started.
        next(batches)
    yield None
    while not workload.steps:
        yield rate(batches, seconds) * workload.batch_size
    while True:
        began = time.perf_counter()
        for batch in itertools.islice(batches, workload.steps):
            update(batch)
        yield workload.steps * workload.batch_size / (time.perf_counter() - began)


def checksums(contender, dataset, workload):
    """Of the first batches, in order. They show that all contenders deliver the same data."""

    def checksum(nest):
        if isinstance(nest, numpy.ndarray):
            return nest.shape, nest.dtype.name, zlib.crc32(nest.tobytes())
        return list(map(checksum, nest))

    if hasattr(dataset, "flip_rate"):
        dataset.flip_rate = 0  # Loaders seed their workers differently.
    yield checksum(itertools.islice(contender(dataset, workload, False), 3))


def limits(dataset, workload, seconds):
    """A batch function made by hand; the model alone; or ``dataset[i]`` alone, on both cores."""
    if workload.by_hand:
        yield from speeds(bare, workload.by_hand(dataset), workload, seconds)
    if type(dataset) is chainer.datasets.TupleDataset:
        yield from speeds(bare, dataset, workload, seconds)
    if workload.steps:
        batch = next(bare(dataset, workload, True))
        yield from speeds(lambda *_: itertools.repeat(batch), dataset, workload, seconds)
    yield None
    context = multiprocessing.get_context("fork")
    rates, examples = (
        context.SimpleQueue(),
        map(dataset.__getitem__, itertools.cycle(range(len(dataset)))),
    )
    while True:
        for _ in range(2):
            context.Process(target=lambda: rates.put(rate(examples, seconds))).start()
        yield rates.get() + rates.get()
