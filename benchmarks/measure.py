"""Runs each contender in a process of its own, so that none inherits another's threads or heap."""

import contextlib
import copy
import importlib
import itertools
import multiprocessing
import os
import signal
import time
import traceback
import warnings

import psutil
from contenders import WORKERS, bare
from workloads import mlp_update


class Runner:
    """A process that answers with the next value of a generator, and is frozen in between.

    So contenders can take many short turns, which a machine's changing speed hits alike.
    """

    def __init__(self, generate, module=None):
        self._pipe, theirs = multiprocessing.Pipe()
        if (pid := os.fork()) == 0:
            try:
                os.setsid()
                warnings.simplefilter("ignore")
                os.environ["PYTHONWARNINGS"] = "ignore"  # For the resource tracker.
                if module:
                    importlib.import_module({"spdl": "spdl.pipeline"}.get(module, module))
                values = generate()
                theirs.send(None)
                while theirs.recv():
                    theirs.send(next(values))
            except BaseException:
                traceback.print_exc()
            os._exit(1)
        self._pid = pid
        theirs.close()
        self._pipe.recv()

    def ask(self, meanwhile=None):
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

    def __enter__(self):
        return self

    def __exit__(self, *_):
        # Some peers cannot stop cleanly. Python's resource tracker ignores SIGTERM, and then
        # removes what they leave in /dev/shm.
        family = psutil.Process(self._pid).children(recursive=True)
        os.killpg(self._pid, signal.SIGTERM)
        os.killpg(self._pid, signal.SIGCONT)
        os.waitpid(self._pid, 0)
        psutil.wait_procs([p for p in family if _is_running(p)], timeout=0.3)


def first_value(generate, module=None):
    with Runner(generate, module) as runner:
        return runner.ask()


def peak_memory(generate, module):
    """The most bytes that a contender's processes add during its first two values."""
    samples = [memory()]
    with Runner(generate, module) as runner:
        for _ in range(2):
            runner.ask(lambda: samples.append(memory()))
    return max(samples) - samples[0]


def _is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


def memory():
    """Proportional set size, which counts a shared page once over all the processes."""
    total = 0
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total


def rate(batches, seconds):
    """Batches a second, after a warm-up."""
    for duration in (seconds / 3, seconds):
        began, count = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - began) < duration or count < 10:
            batch = next(batches)  # noqa: F841  Held while the next one loads, as in training.
            count += 1
    return count / elapsed


def speeds(contender, dataset, workload, seconds):
    """Yields the seconds to the first batch, and then examples a second for ever."""
    update = mlp_update()
    began = time.perf_counter()
    batches = contender(dataset, workload, True)
    next(batches)
    yield time.perf_counter() - began
    while not workload.epochs:
        yield rate(batches, seconds) * workload.batch_size
    steps = workload.epochs * len(dataset) // workload.batch_size
    while True:
        began = time.perf_counter()
        for batch in itertools.islice(batches, steps):
            update(batch)
        yield steps * workload.batch_size / (time.perf_counter() - began)


def first_batches(contender, dataset, workload):
    dataset.flip_rate = 0  # Loaders seed their workers differently.
    batches = contender(dataset, workload, False)
    yield [copy.deepcopy(next(batches)) for _ in range(4)]


def limits(dataset, workload, seconds):
    """The bare gather; the model alone; or ``dataset[i]`` alone, on all the workers' cores."""
    if workload.serial:
        yield from speeds(bare, dataset, workload, seconds)
    if workload.epochs:
        batch = next(bare(dataset, workload, True))
        yield from speeds(lambda *_: itertools.repeat(batch), dataset, workload, seconds)
    yield 0.0
    rates = multiprocessing.SimpleQueue()
    examples = map(dataset.__getitem__, itertools.cycle(range(len(dataset))))
    while True:
        for _ in range(WORKERS):
            multiprocessing.Process(target=lambda: rates.put(rate(examples, seconds))).start()
        yield sum(rates.get() for _ in range(WORKERS))
