"""Datasets that raise, die or never return, and trainers that are interrupted."""

import contextlib
import copy
import ctypes
import faulthandler
import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
import warnings

import numpy
import pytest
import threadpoolctl
from support import Computed, Multiprocess, Serial, flat, load, noisy, save, take

pytestmark = pytest.mark.timeout(60)


def in_order(function, length=12, batch_size=2, **options):
    options = {"shuffle": False, "n_processes": 2, **options}
    return Multiprocess(Computed(length, function), batch_size, **options)


def at(index, action):
    return lambda i: action() if i == index else i


def throw(error):
    raise error


def report(caught):
    return "".join(traceback.format_exception(caught.type, caught.value, caught.tb))


def workers():
    return multiprocessing.active_children()


def test_an_exception_comes_from_the_next_that_would_serve_it(start_method):
    with in_order(at(7, lambda: throw(KeyError("oops"))), start_method=start_method) as iterator:
        assert flat(iterator, 3) == [0, 1, 2, 3, 4, 5]
        with pytest.raises(KeyError, match="oops") as caught:
            iterator.next()
        assert "index 7" in report(caught)
        assert "in throw" in report(caught)
        assert iterator.next() == [8, 9]


def test_the_serial_iterator_goes_on_after_an_exception_too():
    iterator = Serial(Computed(4, at(1, lambda: 1 / 0)), 2, shuffle=False)
    with pytest.raises(ZeroDivisionError) as caught:
        iterator.next()
    assert "index 1" in caught.value.__notes__[0]
    assert iterator.next() == [2, 3]


class TwoArguments(Exception):
    def __init__(self, path, line):
        super().__init__(f"{path}:{line}")
        self.line = line


class Formatting(Exception):
    def __init__(self, path):
        super().__init__(f"bad {path}")


@pytest.mark.parametrize("error", [TwoArguments("a", 1), Formatting("a"), OSError(2, "No", "a")])
def test_an_exception_keeps_its_type_and_message(error):
    with in_order(at(0, lambda: throw(error))) as iterator, pytest.raises(type(error)) as caught:
        iterator.next()
    assert str(caught.value) == str(error)


def test_an_exception_that_cannot_be_pickled(start_method):
    dataset = at(1, lambda: throw(LookupError(threading.Lock())))
    with in_order(dataset, start_method=start_method) as iterator:
        with pytest.raises(RuntimeError, match=r"LookupError.*index 1"):
            iterator.next()
        assert iterator.next() == [2, 3]


def test_an_example_that_cannot_be_pickled(start_method):
    with in_order(at(1, lambda: (1, threading.Lock())), start_method=start_method) as iterator:
        with pytest.raises(TypeError, match=r"index 1, a tuple.*lock"):
            iterator.next()
        assert iterator.next() == [2, 3]


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


def test_an_example_that_cannot_be_unpickled():
    with in_order(at(1, Unloadable)) as iterator:
        with pytest.raises(RuntimeError, match=r"indices \[0, 1\].*not a number"):
            iterator.next()
        assert iterator.next() == [2, 3]


@pytest.mark.parametrize("where", ["dataset", "converter", "sampler"])
def test_stop_iteration_does_not_end_the_epoch(make, where):
    orders = iter([range(8)])
    options = {
        "dataset": {"dataset": Computed(8, at(5, lambda: next(iter([]))))},
        "converter": {"converter": lambda batch: next(iter([]))},
        "sampler": {"order_sampler": lambda *_: next(orders)},
    }[where]
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(make(**{"dataset": range(8), "batch_size": 2, "repeat": False, **options}))


DEATHS = {
    "SIGKILL": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "SIGSEGV": lambda: (faulthandler.disable(), ctypes.string_at(0)),
    "code 3": lambda: sys.exit(3),
    "code 0": lambda: os._exit(0),
}


@pytest.mark.parametrize("death", DEATHS)
def test_a_dead_worker_is_replaced_and_the_same_batch_served(start_method, death, tmp_path):
    die, marker = DEATHS[death], tmp_path / "died"

    def example(i):
        if i == 5 and not marker.exists():
            marker.touch()
            die()
        return i, numpy.random.rand()

    with in_order(example, seed=0, start_method=start_method) as iterator:
        with pytest.warns(RuntimeWarning, match=rf"{death}.*indices \[4, 5\]") as caught:
            served = take(iterator, 9)
    assert served == take(Serial(Computed(12, example), 2, shuffle=False, seed=0), 9)
    assert sum("worker" in str(warning.message) for warning in caught) == 1


@pytest.mark.filterwarnings("ignore:worker")
def test_a_batch_that_kills_again_is_an_error(start_method):
    with in_order(at(5, DEATHS["SIGKILL"]), start_method=start_method) as iterator:
        take(iterator, 2)
        began = time.monotonic()
        with pytest.raises(RuntimeError, match=r"indices \[4, 5\].*SIGKILL"):
            iterator.next()
        assert time.monotonic() - began < 5
        assert flat(iterator, 3) == [6, 7, 8, 9, 10, 11]


@pytest.mark.filterwarnings("ignore:worker")
def test_kills_from_outside_are_not_blamed_on_a_batch(start_method):
    options = {"seed": 0, "n_processes": 2, "n_prefetch": 6, "start_method": start_method}
    served = []
    with Multiprocess(noisy(9), 2, **options) as iterator:
        for _ in range(10):
            served.append(iterator.next())
            for process in workers():
                process.kill()
    assert served == take(Serial(noisy(9), 2, seed=0), 10)


def test_a_death_is_seen_although_a_grandchild_holds_the_socket(tmp_path):
    marker = tmp_path / "grandchild"

    def example(i):
        if not marker.exists():
            if (pid := os.fork()) == 0:
                time.sleep(40)
                os._exit(0)
            marker.write_text(str(pid))
            os._exit(1)
        return i

    with in_order(example, n_processes=1) as iterator:
        with pytest.warns(RuntimeWarning, match="code 1"):
            assert iterator.next() == [0, 1]
        os.kill(int(marker.read_text()), signal.SIGKILL)  # It was still there.


def stuck():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    ctypes.PyDLL(None).sleep(1000)  # Holds the GIL.


def test_a_stall_is_reported_and_finalize_ends_it_from_another_thread(start_method):
    iterator = in_order(at(3, stuck), dataset_timeout=None, start_method=start_method)
    iterator.next()
    iterator.dataset_timeout = 0.2
    timer = threading.Timer(0.6, iterator.finalize)
    began = time.monotonic()
    timer.start()
    with pytest.warns(Multiprocess.TimeoutWarning, match=r"indices \[2, 3\]"):
        with pytest.raises(RuntimeError, match="finalized"):
            iterator.next()
    timer.join()
    assert time.monotonic() - began < 0.6 + 2
    assert not workers()


def test_finalize_from_a_signal_handler():
    iterator = in_order(at(0, stuck))
    previous = signal.signal(signal.SIGUSR1, lambda *_: iterator.finalize())
    try:
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGUSR1)).start()
        with pytest.raises(RuntimeError, match="finalized"):
            iterator.next()
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert not workers()


def test_a_stuck_batch_that_is_no_longer_wanted_blocks_nothing():
    with in_order(at(2, stuck), n_processes=1) as iterator:
        iterator.next()
        iterator.reset()
        assert iterator.next() == [0, 1]


def test_a_frozen_worker_does_not_freeze_the_trainer():
    # Each task is larger than a socket's buffer.
    with in_order(lambda i: 0, 10**6, 10**5, n_processes=1, dataset_timeout=None) as iterator:
        assert iterator.next() == [0] * 10**5
        os.kill(workers()[0].pid, signal.SIGSTOP)
        threading.Timer(0.5, iterator.finalize).start()
        with pytest.raises(RuntimeError, match="finalized"):
            take(iterator, 9)


LOCK = threading.Lock()


def locked(i):
    with LOCK:
        return i


def test_a_lock_held_at_fork():
    with LOCK, warnings.catch_warnings():
        warnings.simplefilter("error", Multiprocess.TimeoutWarning)
        with in_order(locked, dataset_timeout=0.2, start_method="fork") as iterator:
            with pytest.raises(Multiprocess.TimeoutWarning, match="start_method"):
                iterator.next()
        with in_order(locked, start_method="spawn") as spawned:
            assert spawned.next() == [0, 1]


def test_an_interrupted_wait_loses_no_batch(tmp_path):
    go = tmp_path / "go"
    with in_order(lambda i: i if go.exists() else stuck()) as iterator:
        threading.Timer(0.3, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            iterator.next()
        go.touch()
        assert iterator.next() == [0, 1]


class Handle(Computed):
    def open(self, worker_id):
        self.opened = worker_id, os.getpid()

    def get_example(self, i):
        return *self.opened, os.getpid()


def test_worker_init_opens_handles_and_only_workers_load(start_method):
    dataset = Handle(8, None)
    options = {"worker_init": dataset.open, "start_method": start_method, "maxtasksperchild": 2}
    with Multiprocess(dataset, 1, n_processes=2, **options) as iterator:
        examples = flat(iterator, 8)
    assert {worker_id for worker_id, _, _ in examples} == {0, 1}
    assert all(opener == reader != os.getpid() for _, opener, reader in examples)
    assert len({reader for _, _, reader in examples}) >= 4


@pytest.mark.filterwarnings("ignore:worker")
@pytest.mark.parametrize(
    ("worker_init", "error", "message"),
    [
        (lambda _: open("/no/such/file"), FileNotFoundError, "/no/such/file"),  # noqa: SIM115
        (lambda _: sys.exit(2), RuntimeError, "code 2 while starting"),
        (lambda _: DEATHS["SIGKILL"](), RuntimeError, "SIGKILL.* while starting"),
    ],
)
def test_a_failing_worker_init_is_an_error_and_no_loop(worker_init, error, message):
    with in_order(int, worker_init=worker_init) as iterator, pytest.raises(error, match=message):
        iterator.next()
    assert iterator.current_position == 0


def test_a_dataset_that_cannot_be_sent():
    with Multiprocess([threading.Lock()], 1, start_method="spawn") as iterator:
        with pytest.raises(TypeError, match=r"lock.*worker_init"):
            iterator.next()


def test_multiprocessing_objects_and_memmaps_stay_shared(start_method, tmp_path):
    counter = multiprocessing.get_context(start_method).Value("i", 0)
    mapped = numpy.lib.format.open_memmap(tmp_path / "x.npy", "w+", "i8", (4,))

    def example(i):
        with counter.get_lock():
            counter.value += 1
        mapped[i] = 7

    with in_order(example, 4, repeat=False, start_method=start_method) as iterator:
        list(iterator)
    assert (counter.value, mapped.tolist()) == (4, [7] * 4)


def test_after_finalize():
    iterator = in_order(int)
    iterator.next()
    iterator.finalize()
    iterator.finalize()
    assert not workers()
    with pytest.raises(RuntimeError, match="finalized"):
        iterator.next()
    with pytest.raises(NotImplementedError):
        iterator.reset()
    assert load(save(iterator), Serial(range(12), 2)).next() == [2, 3]
    with copy.copy(iterator) as again:
        assert again.next() == [2, 3]


def test_workers_start_late_and_end_with_the_iterator():
    iterator = in_order(at(2, lambda: 1 / 0))
    assert not workers()
    iterator.next()
    assert len(workers()) == 2
    with contextlib.suppress(ZeroDivisionError):
        iterator.next()
    gc.disable()
    try:
        del iterator
        assert not workers()
    finally:
        gc.enable()


def test_a_forked_child_neither_ends_nor_shares_the_workers():
    with in_order(lambda i: numpy.full(2000, i)) as iterator:
        iterator.next()
        before = {process.pid for process in workers()}
        if (pid := os.fork()) == 0:
            try:
                right = [x[0] for x in flat(iterator, 5)] == list(range(2, 12))
                iterator.finalize()
            finally:
                os._exit(0 if right else 1)
        assert os.waitpid(pid, 0)[1] == 0
        assert [x[0] for x in flat(iterator, 5)] == list(range(2, 12))
        assert {process.pid for process in workers()} == before


def test_batches_are_loaded_in_parallel_at_batch_size_1():
    barrier = multiprocessing.Barrier(3)
    with in_order(lambda i: barrier.wait(20), 3, 1, repeat=False, n_processes=3) as iterator:
        assert sorted(flat(iterator, 3)) == [0, 1, 2]


def test_the_default_worker_count_respects_affinity():
    cpus = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cpus)])
    try:
        assert Multiprocess([1], 1).n_processes == 1
    finally:
        os.sched_setaffinity(0, cpus)


def test_workers_use_one_blas_thread(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    with threadpoolctl.threadpool_limits(2):
        with in_order(lambda i: threadpoolctl.threadpool_info()) as iterator:
            assert {library["num_threads"] for library in iterator.next()[0]} == {1}
