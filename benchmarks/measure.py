"""Runs one contender in a process of its own, so that none inherits another's threads or heap."""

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


def isolated(function, module=None, watch_memory=False):
    """Returns what `function` returns, and the peak in bytes that its processes added."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    baseline = peak = memory()
    if (pid := os.fork()) == 0:
        os.setsid()
        try:
            warnings.simplefilter("ignore")
            os.environ["PYTHONWARNINGS"] = "ignore"  # For the resource tracker.
            if module:
                importlib.import_module({"spdl": "spdl.pipeline"}.get(module, module))
            result = function()
            sender.send(result)
            time.sleep(60)
        except BaseException:
            traceback.print_exc()
        os._exit(1)
    sender.close()
    try:
        deadline = time.monotonic() + 120
        while not receiver.poll(0.05 if watch_memory else 5):
            if time.monotonic() > deadline:
                raise TimeoutError("a contender hangs")
            peak = max(peak, memory()) if watch_memory else peak
        return receiver.recv(), peak - baseline
    finally:
        # Python's resource tracker ignores SIGTERM, and then removes what peers leave in /dev/shm.
        family = psutil.Process(pid).children(recursive=True)
        os.killpg(pid, signal.SIGTERM)
        os.waitpid(pid, 0)
        psutil.wait_procs([p for p in family if _is_running(p)], timeout=0.3)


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


_alive = []  # Generators are not closed: the process is ended, as some peers cannot stop cleanly.


def speed(contender, dataset, workload, seconds):
    """Examples a second, and the seconds to the first batch."""
    update = mlp_update()
    began = time.perf_counter()
    batches = contender(dataset, workload, True)
    _alive.append(batches)
    first = next(batches)
    wait = time.perf_counter() - began
    if not workload.epochs:
        del first
        return rate(batches, seconds) * workload.batch_size, wait
    update(first)
    del first
    steps = workload.epochs * len(dataset) // workload.batch_size
    for batch in itertools.islice(batches, steps - 1):
        update(batch)
    return steps * workload.batch_size / (time.perf_counter() - began), wait


def first_batches(contender, dataset, workload):
    dataset.flip_rate = 0  # Loaders seed their workers differently.
    batches = contender(dataset, workload, False)
    _alive.append(batches)
    return [copy.deepcopy(next(batches)) for _ in range(4)]


def limit(dataset, workload, seconds):
    """The bare gather; the model alone; or ``dataset[i]`` alone, on all the workers' cores."""
    if workload.serial:
        return speed(bare, dataset, workload, seconds)
    if workload.epochs:
        batch = next(bare(dataset, workload, True))
        return speed(lambda *_: itertools.repeat(batch), dataset, workload, seconds)
    rates = multiprocessing.SimpleQueue()
    for _ in range(WORKERS):
        examples = map(dataset.__getitem__, itertools.cycle(range(len(dataset))))
        multiprocessing.Process(target=lambda e=examples: rates.put(rate(e, seconds))).start()
    return sum(rates.get() for _ in range(WORKERS)), 0.0
