import copy
import functools
import pickle
import random
import time
from concurrent.futures import ThreadPoolExecutor

import chainer
import numpy
import pytest
from support import (
    Computed,
    Multiprocess,
    Multithread,
    Serial,
    assert_same,
    flat,
    load,
    noisy,
    save,
    take,
)

import chainer_ext


@pytest.mark.parametrize(
    ("last_batch", "batches", "ends"),
    [
        ("wrap", [[0, 1], [2, 3], [4, 0], [1, 2]], [False, False, True, False]),
        ("short", [[0, 1], [2, 3], [4], [0, 1]], [False, False, True, False]),
        ("drop", [[0, 1], [2, 3], [0, 1], [2, 3]], [False, True, False, True]),
    ],
)
def test_last_batch(make, last_batch, batches, ends):
    iterator = make(list(range(5)), 2, shuffle=False, last_batch=last_batch)
    assert [(iterator.next(), iterator.is_new_epoch) for _ in batches] == list(zip(batches, ends))
    once = make(list(range(5)), 2, repeat=False, shuffle=False, last_batch=last_batch)
    assert list(once) == [[0, 1], [2, 3], [4]][: 2 if last_batch == "drop" else 3]


def test_drop_moves_on_when_a_larger_batch_no_longer_fits(make):
    iterator = make(list(range(7)), 2, shuffle=False, last_batch="drop")
    take(iterator, 2)
    iterator.batch_size = 4
    assert iterator.next() == [0, 1, 2, 3]
    assert iterator.is_new_epoch


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"batch_size": 0}, ValueError, "batch_size.*0"),
        ({"batch_size": -3}, ValueError, "batch_size.*-3"),
        ({"batch_size": 2.5}, TypeError, "batch_size.*2.5"),
        ({"dataset": []}, ValueError, "size is 0"),
        ({"dataset": iter([1])}, TypeError, "dataset"),
        ({"last_batch": "pad"}, ValueError, "last_batch.*'pad'"),
        ({"last_batch": "drop", "batch_size": 9}, ValueError, "batch_size=9.* 3 "),
        ({"seed": -1}, ValueError, "seed.*-1"),
        ({"seed": 2**64}, ValueError, "seed"),
        ({"converter": 3}, TypeError, "converter.*3"),
        ({"shuffle": True, "order_sampler": sorted}, ValueError, "order_sampler"),
        ({"order_sampler": lambda *_: [0.5]}, TypeError, "integers"),
        ({"order_sampler": lambda *_: [3]}, IndexError, "index 3 for 3"),
    ],
)
def test_bad_arguments(make, options, error, message):
    with pytest.raises(error, match=message):
        make(**{"dataset": [1, 2, 3], "batch_size": 2, **options})


@pytest.mark.parametrize(
    "options",
    [
        {"n_processes": -1},
        {"maxtasksperchild": 0},
        {"dataset_timeout": -1},
        {"start_method": "thread"},
    ],
)
def test_bad_worker_arguments(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Multiprocess([1], 1, **options)


def test_numpy_integers_are_accepted(make):
    assert make([1, 2], numpy.int32(2), shuffle=False, seed=numpy.uint64(2**63)).next() == [1, 2]


def test_an_empty_single_pass_just_stops(make):
    iterator = make([], 4, repeat=False)
    assert list(iterator) == []
    assert list(load(save(iterator), make([], 4, repeat=False))) == []


class Counting:
    """A sampler with state, and a `serialize` for it."""

    def __init__(self):
        self.calls = 0

    def __call__(self, order, position):
        self.calls += 1
        return numpy.roll(numpy.arange(len(order)), self.calls)

    def serialize(self, serializer):
        self.calls = serializer("calls", self.calls)


def test_a_sampler_is_called_once_an_epoch_whatever_is_dropped():
    sampler = Counting()
    with Multiprocess(range(6), 2, order_sampler=sampler, n_prefetch=8, n_processes=2) as iterator:
        for size in [2, 1, 4, 3] * 5:
            iterator.batch_size = size
            iterator.next()
            assert sampler.calls == iterator.epoch + 1


@pytest.mark.parametrize(
    "sampler",
    [
        Counting,
        lambda: chainer.iterators.ShuffleOrderSampler(numpy.random.RandomState(None)),
        lambda: chainer.iterators.ShuffleOrderSampler(numpy.random.default_rng()),
    ],
)
def test_a_samplers_state_is_saved_and_copied(make, sampler):
    iterator = make(range(7), 3, order_sampler=sampler())
    take(iterator, 4)
    twins = [load(save(iterator), make(range(7), 3, order_sampler=sampler())), copy.copy(iterator)]
    expected = take(iterator, 12)
    assert [take(twin, 12) for twin in twins] == [expected, expected]


def test_a_sampler_that_changes_its_length(make):
    iterator = make(range(4), 2, order_sampler=lambda order, _: order[:-1])
    with pytest.raises(ValueError, match="2 indices after 3"):
        take(iterator, 2)


def test_a_dataset_that_changes_its_length(make):
    examples = list(range(4))
    iterator = make(examples, 2)
    take(iterator, 2)
    examples += [4, 5]
    assert sorted(flat(iterator, 3)) == examples
    first = iterator.next()
    examples += [6, 7]
    assert sorted(first + flat(iterator, 2)) == examples[:6]
    assert sorted(flat(iterator, 4)) == examples
    iterator.next()
    del examples[3:]
    with pytest.raises(ValueError, match="from 8 to 3"):
        iterator.next()
    iterator.reset()
    assert sorted(flat(iterator, 2)[:3]) == examples


def test_assigning_a_dataset_takes_effect(make):
    iterator = make([1, 2], 2, shuffle=False)
    iterator.next()
    iterator.dataset = [3, 4]
    assert iterator.next() == [3, 4]


def test_elapsed_epochs_survives_reset(make):
    iterator = make(range(4), 3, repeat=False)
    for _ in range(3):
        iterator.reset()
        list(iterator)
    iterator.reset()
    assert (iterator.epoch, iterator.elapsed_epochs) == (0, 3)


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
@pytest.mark.parametrize(
    "options", [{"shuffle": False}, {}, {"order_sampler": chainer.iterators.ShuffleOrderSampler()}]
)
def test_copies_are_faithful_and_independent(make, duplicate, options):
    options = {**options, "seed": 4, "last_batch": "short"}
    expected = take(make(range(7), 3, **options), 12)
    original = make(range(7), 3, **options)
    take(original, 2)
    with duplicate(original) as twin:
        assert take(twin, 10) == expected[2:]
    assert take(original, 10) == expected[2:]


def test_a_copy_keeps_the_worker_options():
    twin = copy.copy(Multiprocess([1], 1, n_processes=3, n_prefetch=5, dataset_timeout=7))
    assert (twin.n_processes, twin.n_prefetch, twin.dataset_timeout) == (3, 5, 7)


# Randomness


@pytest.mark.parametrize("options", [{}, {"maxtasksperchild": 1}, {"n_prefetch": 8}])
def test_draws_are_distinct_and_those_of_the_serial_iterator(options):
    with Multiprocess(noisy(50), 10, seed=7, n_processes=3, **options) as iterator:
        examples = flat(iterator, 20)
    assert examples == flat(Serial(noisy(50), 10, seed=7), 20)
    assert len({draw for _, *draws in examples for draw in draws}) == 400


def test_every_start_method_gives_the_same_stream(start_method):
    draw, other = numpy.random.rand, random.random  # Bound to the global generators.
    dataset = Computed(9, lambda i: (i, draw(), other()))
    with Multiprocess(dataset, 4, seed=7, n_processes=2, start_method=start_method) as iterator:
        assert take(iterator, 8) == take(Serial(dataset, 4, seed=7), 8)


def test_draws_are_fixed_by_the_seed_and_differ_after_reset(make):
    def draws():
        iterator = make(Computed(4, lambda i: (i, draw())), 2, shuffle=False, seed=0)
        return iterator.next(), iterator.reset() or iterator.next()

    is_threads = isinstance(make([0], 1), Multithread)  # They leave the global generators alone.
    draw = (lambda: chainer_ext.current_rng().random()) if is_threads else numpy.random.rand
    first, second = draws()
    assert [a[0] == b[0] and a[1] != b[1] for a, b in zip(first, second)] == [True, True]
    assert draws() == (first, second)


@pytest.mark.no_threads
def test_numpy_random_seed_fixes_the_stream_whatever_the_trainer_draws(make):
    streams = []
    for draws in (0, 3):
        numpy.random.seed(0)
        iterator = make(noisy(6), 4)
        streams.append([(iterator.next(), numpy.random.rand(draws))[0] for _ in range(6)])
    assert streams[0] == streams[1]
    assert take(make(noisy(6), 4), 6) != streams[0]


@pytest.mark.parametrize("normals", [1, 2])  # After an odd number NumPy holds a spare one.
@pytest.mark.no_threads
def test_the_trainers_generators_are_left_as_they_were(make, normals):
    def draws(between):
        numpy.random.seed(5)
        random.seed(5)
        return [
            (*numpy.random.randn(normals), random.gauss(0, 1), between())[:-1] for _ in range(9)
        ]

    iterator = make(
        noisy(5),
        3,
        order_sampler=lambda order, _: numpy.random.permutation(order),
        converter=lambda batch: numpy.random.randn(3),
    )
    assert draws(iterator.next) == draws(list)
    before = numpy.random.get_state()[2:]
    iterator.next()
    assert numpy.random.get_state()[2:] == before


@pytest.mark.skipif(not hasattr(numpy.random, "set_bit_generator"), reason="needs NumPy 1.24")
def test_another_global_bit_generator_is_left_as_it_was():
    twister = numpy.random.get_bit_generator()
    numpy.random.set_bit_generator(numpy.random.PCG64(1))
    try:
        Serial(noisy(4), 2, seed=0).next()
        assert numpy.random.rand() == numpy.random.RandomState(numpy.random.PCG64(1)).rand()
    finally:
        numpy.random.set_bit_generator(twister)


# converter= and __getitems__

RAGGED = Computed(7, lambda i: (numpy.full(i + 1, i, "f"), i))
UNIFORM = Computed(7, lambda i: {"x": numpy.full(2000, i, "f"), "t": numpy.int32(i)})
ARRAYS = chainer.datasets.TupleDataset(numpy.eye(7), numpy.arange(7))


@pytest.mark.parametrize(
    ("dataset", "converter"),
    [
        (RAGGED, functools.partial(chainer_ext.concat_examples, padding=-1)),
        (RAGGED, lambda batch, device: [x for x, _ in batch]),
        (RAGGED, chainer.dataset.converter()(lambda batch, device: batch[0][0])),
        (UNIFORM, chainer_ext.concat_examples),
        (ARRAYS, chainer_ext.concat_examples),
        (ARRAYS, chainer.dataset.concat_examples),
        (ARRAYS, lambda batch, device=0: (device, batch[0][0])),
    ],
)
def test_a_converter_on_the_iterator(make, dataset, converter):
    iterator = make(dataset, 3, shuffle=False, converter=converter)
    for rows in take(chainer.iterators.SerialIterator(dataset, 3, shuffle=False), 5):
        batch = iterator.next()
        assert len(batch) == 3
        assert_same(batch.arrays, converter(rows, None))
        assert_same(chainer_ext.concat_examples(batch, -1), batch.arrays)


def test_a_converter_is_seeded_alike_in_both_classes():
    options = {"seed": 1, "converter": lambda batch: numpy.random.rand()}
    with Multiprocess(ARRAYS, 3, n_processes=2, **options) as iterator:
        draws = [iterator.next().arrays for _ in range(6)]
    serial = Serial(ARRAYS, 3, **options)
    assert draws == [serial.next().arrays for _ in range(6)]
    assert len(set(draws)) == 6


class Bulk(Computed):
    def __getitems__(self, indices):
        return [(i, len(indices)) for i in indices if i != self.function]


def test_getitems_reads_a_batch_at_once(make):
    assert make(Bulk(4, None), 2, shuffle=False).next() == [(0, 2), (1, 2)]
    with pytest.raises(ValueError, match="1 examples for 2 indices"):
        make(Bulk(4, 1), 2, shuffle=False).next()


def test_getitems_is_not_taken_from_behind_a_wrapper(make):
    class Wrapper(Computed):
        def __getattr__(self, name):
            return getattr(Bulk(4, None), name)

    assert make(Wrapper(4, str), 2, shuffle=False).next() == ["0", "1"]


def test_threads_may_share_an_iterator(make):
    iterator = make(Computed(60, lambda i: time.sleep(0.001) or i), 2)
    with ThreadPoolExecutor(3) as pool:
        shares = list(pool.map(flat, [iterator] * 3, [10] * 3))
    assert sorted(i for share in shares for i in share) == list(range(60))


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("n_processes", lambda: Multiprocess([1], 1, n_processes=10**5)),
        ("n_threads", lambda: Multithread([1], 1, n_threads=10**5)),
        ("n_prefetch", lambda: Multithread([1], 1, n_prefetch=10**7)),
        ("batch_size", lambda: Serial([1], 10**8)),
        ("batch_size", lambda: Serial(range(10**13), 10**12, shuffle=False)),
        ("dataset", lambda: Serial(range(10**13), 1)),
        ("n_virtual_batches", lambda: chainer_ext.BootstrapDataset([1], [1], 10**11, 1, 1)),
        ("virtual_batch_size", lambda: chainer_ext.BootstrapDataset([1], [1], 1, 10**11, 1)),
    ],
)
def test_absurd_sizes_are_refused_by_name(name, call):
    with pytest.raises(ValueError, match=name):
        call()


@pytest.mark.parametrize("options", [{"repeat": False}, {"last_batch": "short"}])
def test_a_huge_batch_size_is_valid_where_batches_end_with_the_epoch(make, options):
    assert make(range(3), 10**18, shuffle=False, **options).next() == [0, 1, 2]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"batch_size": 4}, 2.5),
        ({"batch_size": 4, "repeat": False}, 3),
        ({"batch_size": 4, "last_batch": "short"}, 3),
        ({"batch_size": 4, "last_batch": "drop"}, 2),
        ({"batch_size": 1, "shard": (1, 2), "seed": 0}, 5),
        ({"batch_sampler": [[0], [1, 2], [3], [4]]}, 4),
    ],
)
def test_batches_per_epoch(make, options, expected):
    iterator = make(range(10), **options)
    assert iterator.batches_per_epoch == expected
    calls = 0
    while not iterator.epoch:
        iterator.next()
        calls += 1
    assert calls == numpy.ceil(expected)
