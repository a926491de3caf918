import os

import numpy
import pytest
from chainer import datasets
from support import Multiprocess, Serial, flat, load, save, take

import chainer_ext
from chainer_ext import BatchedDataset, EpochDataset, unwrap_batch


class Stamped(EpochDataset):
    """Example i is (i, the epoch that it sees)."""

    def __len__(self):
        return 5

    def get_example(self, i):
        return i, self.elapsed_epochs


class Holder:
    __slots__ = ("parts",)

    def __init__(self, dataset):
        self.parts = {"all": [dataset]}

    def __len__(self):
        return 5

    def __getitem__(self, i):
        return self.parts["all"][0][i]


WRAPPERS = {
    "none": lambda d: d,
    "transform": lambda d: datasets.TransformDataset(d, tuple),
    "split": lambda d: datasets.split_dataset(datasets.ConcatenatedDataset(d, [0]), 5)[0],
    "own": Holder,
}


def stamps(count, first=0):
    return [(n % 5, first + n // 5) for n in range(count)]


@pytest.mark.parametrize("batch_size", [1, 3, 12])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_each_example_sees_its_own_epoch(make, wrapper, batch_size):
    dataset, fresh = Stamped(elapsed_epochs=2), Stamped(elapsed_epochs=2)
    iterator = make(WRAPPERS[wrapper](dataset), batch_size, shuffle=False)
    served = flat(iterator, 7)
    resumed = load(save(iterator), make(WRAPPERS[wrapper](fresh), batch_size))
    assert dataset.elapsed_epochs == fresh.elapsed_epochs == 2 + 7 * batch_size // 5
    assert served + flat(resumed, 7) == stamps(14 * batch_size, first=2)


def test_far_ahead_in_workers(start_method):
    options = {"n_processes": 2, "n_prefetch": 8, "start_method": start_method}
    with Multiprocess(Stamped(), 3, shuffle=False, **options) as iterator:
        assert flat(iterator, 20) == stamps(60)


class Changing(Stamped):
    level = 0

    def on_epoch_end(self):  # Without super().
        self.level += 1

    def get_example(self, i):
        return i, self.level


@pytest.mark.parametrize("converter", [None, list])
@pytest.mark.parametrize("batch_size", [1, 3, 12])
@pytest.mark.parametrize("wrapper", ["none", "own"])
def test_state_from_on_epoch_end_is_never_stale(make, wrapper, batch_size, converter):
    def serve(iterator):
        batches = [iterator.next() for _ in range(6)]
        return [x for batch in batches for x in (batch.arrays if converter else batch)]

    first, second = (
        make(WRAPPERS[wrapper](Changing()), batch_size, shuffle=False, converter=converter)
        for _ in range(2)
    )
    assert serve(first) + serve(load(save(first), second)) == stamps(12 * batch_size)


def test_state_that_a_dataset_saves_is_not_advanced_twice(make):
    class Saving(Changing):
        def serialize(self, serializer):
            super().serialize(serializer)
            self.level = serializer("level", self.level)

    iterator = make(Saving(), 5, shuffle=False)
    take(iterator, 2)
    snapshot = save(iterator)
    assert load(snapshot, make(Saving(), 5)).next() == stamps(5, 2)
    take(iterator, 2)
    assert load(snapshot, iterator).next() == stamps(5, 2)


def test_a_dataset_hidden_in_a_closure():
    plain, changing = Stamped(), Changing()
    hidden = datasets.TransformDataset(range(5), lambda i: plain[i])
    assert flat(Serial(hidden, 5, shuffle=False), 2) == stamps(10)
    take(Serial(datasets.TransformDataset(range(5), lambda i: changing[i]), 5), 2)
    assert changing.elapsed_epochs == 2


def test_two_iterators_count_no_epoch_twice():
    dataset = Changing()
    first, second = datasets.split_dataset(dataset, 3)
    take(Serial(first, 3), 4)
    with pytest.warns(RuntimeWarning, match="ahead"):
        take(Serial(second, 2), 4)
    assert (dataset.level, dataset.elapsed_epochs) == (4, 4)


class Prepared(Stamped):
    calls = ()

    def prepare_epoch(self, epoch):
        self.calls += (epoch,)
        return epoch, numpy.random.rand()

    def get_example(self, i):
        return self.epoch_state, self.calls, os.getpid()


def test_epoch_state_is_computed_once_and_alike_in_each_process():
    with Multiprocess(Prepared(seed=1), 2, n_processes=2, n_prefetch=8) as iterator:
        examples = flat(iterator, 10)
    assert len({pid for _, _, pid in examples}) == 2
    assert all(len(calls) == len(set(calls)) for _, calls, _ in examples)
    states = [state for state, _, _ in examples]
    assert states == [state for state, _, _ in flat(Serial(Prepared(seed=1), 2), 10)]
    assert [epoch for epoch, _ in states] == [n // 5 for n in range(20)]
    assert len({draw for _, draw in states}) == 4


def test_rng_is_fixed_by_seed_epoch_and_index():
    keys = [(seed, epoch, i) for seed in (0, 1) for epoch in (0, 1) for i in (0, 1)]
    draws = [[Stamped(epoch, seed).rng(i).random() for seed, epoch, i in keys] for _ in range(2)]
    assert draws[0] == draws[1]
    assert len(set(draws[0])) == 8


def test_counting_by_hand():
    dataset = Stamped(3)
    dataset.on_epoch_end()
    twin = load(save(dataset), Stamped())
    assert (twin[0], twin.rng(1).random()) == ((0, 4), dataset.rng(1).random())
    dataset.reset()
    assert dataset.elapsed_epochs == 0
    assert Serial(dataset, 1, shuffle=False).next() == [(0, 0)]


class Rows(BatchedDataset):
    def get_example(self, i):
        return list(range(self.sample_number))[self.rows(i)]


def test_batched_dataset():
    dataset = Rows(numpy.int64(5), 2)
    assert (len(dataset), dataset.steps_per_epoch) == (3, 3)
    assert dataset[:] == [[0, 1], [2, 3], [4]]
    assert dataset[-1] == [4]
    with pytest.raises(IndexError, match="3"):
        dataset[3]
    with pytest.raises(ValueError, match=r"batch_size.*0"):
        dataset.batch_size = 0
    assert dataset.batch_size == 2


@pytest.mark.parametrize("size", [2, 5])  # One changes the length, and one does not.
def test_a_new_batch_size_reaches_workers_and_snapshots(make, size):
    dataset = Rows(8, 4)
    iterator = make(dataset, 1)
    take(iterator, 2)
    dataset.batch_size = size
    resumed = load(save(iterator), make(Rows(8, 4), 1))
    for each in (iterator, resumed):
        assert sorted(unwrap_batch(each.next()) for _ in range(len(dataset))) == dataset[:]


def test_a_refused_snapshot_leaves_the_dataset_alone():
    dataset = Rows(8, 4, seed=1)
    with pytest.raises(ValueError, match=r"of 10 .* has 4"):
        load(save(Serial(Rows(20, 2, seed=2), 1)), Serial(dataset, 1))
    assert (dataset.batch_size, dataset.seed) == (4, 1)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((0, 1), ValueError, "sample_number.*0"),
        ((4, 1.5), TypeError, "batch_size.*1.5"),
        ((4, 2, -1), ValueError, "elapsed_epochs.*-1"),
        ((4, 2, 0, "x"), TypeError, "seed.*'x'"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        Rows(*arguments)


class Growing(chainer_ext.EpochDataset):
    def __init__(self):  # Without the base's constructor, as DatasetMixin allows.
        self.step = 10

    def __len__(self):
        return self.step * (self.elapsed_epochs + 1)

    def get_example(self, i):
        return self.elapsed_epochs, int(i)


@pytest.mark.parametrize("last_batch", ["wrap", "short"])
def test_a_length_that_follows_the_epoch_is_served_whole(make, last_batch):
    iterator, seen = make(Growing(), 4, last_batch=last_batch), []
    while iterator.epoch < 4:
        seen += iterator.next()
    for epoch in range(4):
        assert sorted(i for e, i in seen if e == epoch) == list(range(10 * (epoch + 1)))
