import copy
import gc
import os
import signal
import threading
import time

import chainer
import numpy
import pytest
from support import KINDS, SEEDED, Computed, Multithread, Serial, flat, load, run_script, save, take

import chainer_ext
from chainer_ext import current_rng

pytestmark = pytest.mark.timeout(60)


def loaders():
    return [thread for thread in threading.enumerate() if thread.name.startswith("chainer_ext")]


def test_the_short_names_and_the_base_class():
    for name in ("Serial", "Multiprocess", "Multithread"):
        short = getattr(chainer_ext, f"{name}Iterator")
        assert short is getattr(chainer_ext, f"ToggleableShuffling{name}Iterator")
        assert issubclass(short, getattr(chainer.iterators, f"{name}Iterator"))


@pytest.mark.parametrize("batch_size", [1, 2, 6])
def test_examples_are_loaded_side_by_side_and_across_batches(batch_size):
    barrier = threading.Barrier(6)
    with Multithread(Computed(6, lambda i: barrier.wait(20)), batch_size, False, None, 6) as it:
        assert sorted(x for batch in it for x in batch) == list(range(6))


@pytest.mark.parametrize("batch_size", [1, 3, 8, 40])
def test_all_threads_work_at_once_also_far_into_the_queue(batch_size):
    barrier, met = threading.Barrier(8), threading.Event()

    def example(i):
        if i >= 400 and not met.is_set():
            barrier.wait(20), met.set()
        return i

    with Multithread(Computed(800, example), batch_size, False, False, 8) as iterator:
        assert [i for batch in iterator for i in batch] == list(range(800))
    assert met.is_set()


def test_a_slow_example_holds_up_one_thread_only():
    reached = threading.Event()
    dataset = Computed(12, lambda i: reached.wait(20) if i == 0 else i == 7 and reached.set())
    with Multithread(dataset, 4, shuffle=False, n_threads=2) as iterator:
        assert iterator.next()[0] is True


def test_the_first_exception_of_a_batch_comes_with_its_index():
    def example(i):
        time.sleep(0.05 * (i == 5))
        return 1 // (int(i) not in (5, 7)) * i

    with Multithread(Computed(12, example), 4, shuffle=False, n_threads=4) as iterator:
        assert iterator.next() == [0, 1, 2, 3]
        with pytest.raises(ZeroDivisionError) as caught:
            iterator.next()
        assert "index 5" in caught.value.__notes__[0]
        assert iterator.next() == [8, 9, 10, 11]


def test_a_stall_is_reported_and_ctrl_c_or_finalize_ends_the_wait():
    go = threading.Event()
    dataset = Computed(4, lambda i: go.wait(30) and i)
    iterator = Multithread(dataset, 2, shuffle=False, dataset_timeout=0.2)
    with pytest.warns(Multithread.TimeoutWarning, match=r"indices \[0, 1\]"):
        threading.Timer(0.6, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            iterator.next()
        threading.Timer(2.5, iterator.finalize).start()
        with pytest.raises(RuntimeError, match="finalized"):
            iterator.next()
    go.set()
    with iterator:
        assert iterator.next() == [0, 1]


def test_a_stuck_example_that_is_no_longer_wanted_blocks_nothing():
    stuck, go = threading.Event(), threading.Event()
    dataset = Computed(8, lambda i: (stuck.set(), go.wait(30)) if i == 2 else i)
    with Multithread(dataset, 2, shuffle=False) as iterator:
        iterator.next()
        stuck.wait()
        iterator.reset()
        assert iterator.next() == [0, 1]
        go.set()


def test_threads_end_with_the_iterator_and_start_again_after_finalize():
    gc.collect()
    before = set(loaders())
    iterator = Multithread(Computed(8, int), 2, shuffle=False, n_threads=3)
    iterator.next()
    assert len(set(loaders()) - before) == 3
    iterator.finalize()
    assert set(loaders()) <= before
    assert iterator.next() == [2, 3]
    iterator.finalize()
    iterator.reset()
    assert iterator.next() == [0, 1]
    del iterator
    assert set(loaders()) <= before


def test_a_forked_child_goes_on_with_threads_of_its_own():
    with Multithread(Computed(8, int), 2, shuffle=False, n_threads=2) as iterator:
        iterator.next()
        if (pid := os.fork()) == 0:
            os._exit(flat(iterator, 3) != [2, 3, 4, 5, 6, 7])
        assert os.waitpid(pid, 0)[1] == 0


def test_threads_neither_seed_nor_restore_the_global_generators():
    numpy.random.seed(3)
    with Multithread(Computed(6, lambda i: numpy.random.rand()), 2, False, False, seed=0) as it:
        drawn = [*flat(it, 3), numpy.random.rand()]
    assert drawn == numpy.random.RandomState(3).rand(7).tolist()


@pytest.mark.parametrize("kind", SEEDED)
def test_seeding_and_forking_wait_for_a_thread_that_is_drawing_from_numpy(kind):
    """Writing the generator under such a thread crashes, and forking under it hangs the worker."""
    generator, drawing, unchanged = (
        numpy.random.random.__self__._bit_generator,
        threading.Event(),
        [],
    )

    def draw():
        with generator.lock:
            before = repr(generator.state)
            drawing.set()
            time.sleep(0.3)
            unchanged.append(repr(generator.state) == before)

    with KINDS[kind](Computed(2, int), 2, shuffle=False) as iterator:
        threading.Thread(target=draw).start()
        drawing.wait()
        assert (iterator.next(), unchanged) == ([0, 1], [True])


def test_samplers_and_hooks_run_seeded_in_the_callers_thread():
    class Hooked(chainer_ext.EpochDataset):
        def __len__(self):
            return 7

        def prepare_epoch(self, epoch):
            return threading.get_ident(), numpy.random.rand()

        def get_example(self, i):
            numpy.random.rand(), time.sleep(0.001)
            return i, self.epoch_state

    def sampler(order, position):
        assert threading.current_thread() is threading.main_thread()
        time.sleep(0.005)
        return numpy.random.permutation(7)

    def serve(kind):
        with kind(Hooked(seed=0), 3, seed=0, order_sampler=sampler) as iterator:
            return take(iterator, 8), iterator.start_shuffle(), take(iterator, 8)

    assert serve(KINDS["multithread"]) == serve(Serial)


def slow_draws(size):
    time.sleep(0.02)
    return numpy.random.permutation(size)


class Drawing(chainer_ext.EpochDataset):
    level = None

    def __len__(self):
        return 9

    def get_example(self, i):
        return i, self.level


class DrawingAtTheEnd(Drawing):
    def on_epoch_end(self):
        self.level = slow_draws(9).tolist()


class DrawingToPrepare(Drawing):
    level = Drawing.epoch_state

    def prepare_epoch(self, epoch):
        return slow_draws(9).tolist()


@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (Drawing, {"batch_size": 9, "order_sampler": lambda *_: slow_draws(9)}),
        (Drawing, {"batch_sampler": lambda *_: [slow_draws(9)]}),
        (DrawingAtTheEnd, {"batch_size": 9}),
        (DrawingToPrepare, {"batch_size": 9}),
    ],
)
@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_the_threads_of_another_iterator_take_no_seeded_draws(kind, dataset, options):
    def serve(between):
        with kind(dataset(seed=0), seed=0, **options) as iterator:
            return [(between(), iterator.next())[1] for _ in range(3)]

    expected = serve(int)
    noisy = Computed(99, lambda i: (time.sleep(0.002), numpy.random.rand()))
    with Multithread(noisy, 10) as other:
        assert serve(other.next) == expected


def test_stuck_threads_of_another_iterator_hold_a_sampler_up_once(monkeypatch):
    monkeypatch.setattr("chainer_ext.user_code.calling._background._PATIENCE", 0.1)
    go = threading.Event()
    with Multithread(Computed(8, lambda i: i and go.wait(30)), 1, shuffle=False) as other:
        other.next()
        with pytest.warns(RuntimeWarning, match="still loading") as caught:
            iterator = Serial(range(2), batch_sampler=lambda *_: [[1, 0]])
            assert flat(iterator, 2) == [1, 0, 1, 0]
        assert len(caught) == 1
        go.set()


@pytest.mark.filterwarnings("error:a MultithreadIterator is still loading")
def test_a_sampler_does_not_wait_for_the_thread_that_runs_it():
    def example(i):
        return Serial([i], batch_sampler=lambda *_: [[0]]).next()[0]

    with Multithread(Computed(4, example), 2, shuffle=False) as iterator:
        assert flat(iterator, 2) == [0, 1, 2, 3]


@pytest.mark.filterwarnings("error:a MultithreadIterator is still loading")
def test_a_sampler_does_not_wait_for_a_batch_that_ctrl_c_gave_up():
    go, main = threading.Event(), threading.get_ident()

    def example(i):
        if i == 0:
            time.sleep(0.2)
            signal.pthread_kill(main, signal.SIGINT)
            go.wait(50)
        return i

    def batches(epoch, shuffle):
        return [[1], [1]] if shuffle else [[0], [0]]

    with Multithread(Computed(2, example), shuffle=False, batch_sampler=batches) as iterator:
        with pytest.raises(KeyboardInterrupt):
            iterator.next()
        iterator.start_shuffle()
        assert iterator.next() == [1]
        go.set()


def test_chainers_thread_snapshots_load():
    for shuffle in (True, False):
        with chainer.iterators.MultithreadIterator(range(9), 3, shuffle=shuffle) as theirs:
            theirs.next()
            with load(save(theirs), Multithread(range(9), 3)) as ours:
                assert take(ours, 2) == take(theirs, 2)


def test_a_sampler_that_cannot_be_copied_is_shared(make):
    class Sampler:
        def __init__(self):
            self.random = numpy.random

        def __call__(self, order, position):
            return self.random.permutation(len(order))

    iterator = make(range(12), 4, order_sampler=Sampler())
    iterator.next()
    with copy.copy(iterator) as twin:
        assert twin.order_sampler is iterator.order_sampler
        assert take(twin, 6) == take(iterator, 6)


# current_rng

DRAWING = Computed(7, lambda i: (current_rng().random(), current_rng().random()))


def test_current_rng_depends_on_neither_the_class_nor_the_batch_size(make):
    iterator = make(DRAWING, 3, seed=1)
    examples = flat(iterator, 7)
    assert examples == flat(Serial(DRAWING, 7, seed=1), 3)
    assert flat(load(save(iterator), Serial(DRAWING, 1)), 6) == flat(iterator, 2)
    iterator.reset()
    examples += flat(iterator, 7) + flat(make(DRAWING, 3, seed=2), 7)
    assert len({draw for example in examples for draw in example}) == 2 * 63


def test_a_converter_and_getitems_get_generators_of_their_own(make):
    class Bulk(Computed):
        def __getitems__(self, indices):
            return current_rng().random(len(indices)).tolist()

    def serve(kind, dataset):
        iterator = kind(dataset, 3, seed=1, converter=lambda rows: [*rows, current_rng().random()])
        return [draw for _ in range(5) for draw in iterator.next().arrays]

    draws = serve(make, Bulk(7, None))
    assert draws == serve(Serial, Bulk(7, None))
    assert len({*draws, *flat(Serial(Computed(7, lambda i: DRAWING[i][0]), 3, seed=1), 5)}) == 35


def test_current_rng_outside_user_code():
    take(Serial(DRAWING, 3), 1)
    with pytest.raises(RuntimeError, match="current_rng"):
        current_rng()


# Exits, and Python without a GIL


def test_threads_are_not_stopped_within_an_example_at_exit(tmp_path):
    script = """
        import atexit, time, chainer, chainer_ext
        running = set()
        atexit.register(lambda: print(len(running)))  # As a library that closes its files.

        def example(i):
            running.add(i), time.sleep(0.05), running.discard(i)

        dataset = chainer.datasets.TransformDataset(range(999), example)
        iterator = chainer_ext.MultithreadIterator(dataset, 4, n_threads=4)
        iterator.next()
    """
    assert run_script(tmp_path, script).stdout == "0\n"


def test_each_example_is_claimed_once():
    with Multithread(Computed(20000, int), 1000, n_threads=4) as iterator:
        for _ in range(100):
            assert iterator.next() == iterator.indices.tolist()
