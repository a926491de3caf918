"""Generators that a dataset, a converter or a sampler holds are saved, and seeded in workers."""

import copy
import functools
import json
import random
import weakref

import chainer
import numpy
import pytest
from chainer.datasets import TransformDataset
from small_runs import assert_exact, script, table
from support import FIXTURES, Multiprocess, Serial, flat, load, save, take

import chainer_ext

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
GLOBAL = numpy.random.RandomState(0)


class Noisy:
    def __init__(self, generator):
        self.generator = generator

    def __len__(self):
        return 32

    def __getitem__(self, i):
        return float(self.generator.random())


class UsesAGlobal:
    def __len__(self):
        return 32

    def __getitem__(self, i):
        return GLOBAL.rand()


def in_a_closure():
    generator = numpy.random.default_rng()
    return TransformDataset(range(32), lambda i: generator.random())


class Slotted:
    __slots__ = ("source",)

    def __init__(self):
        self.source = random.Random()

    def __call__(self, i):
        return self.source.random()


class InTheClass:
    shared = (random.Random(),)

    def __call__(self, i):
        return self.shared[0].random()


def draw(i, generator):
    return generator.random()


HOLDERS = {
    "slot": lambda: TransformDataset(range(32), Slotted()),
    "class": lambda: TransformDataset(range(32), InTheClass()),
    "partial": lambda: TransformDataset(
        range(32), functools.partial(draw, generator=random.Random())
    ),
    "RandomState": lambda: Noisy(numpy.random.RandomState(0)),
    "Generator": lambda: Noisy(numpy.random.default_rng()),
    "Random": lambda: Noisy(random.Random()),
    "closure": in_a_closure,
    "bound method": lambda: TransformDataset(range(32), Noisy(random.Random()).__getitem__),
    "global": UsesAGlobal,
}


def every_holder():
    return chainer.datasets.TupleDataset(*[make() for make in HOLDERS.values()])


def test_workers_never_draw_twice_whatever_their_number_and_start_method(start_method):
    dataset = every_holder()
    with Multiprocess(dataset, 4, n_processes=1, seed=1) as iterator:
        expected = flat(iterator, 16)
    assert [len(set(column)) for column in zip(*expected)] == [64] * len(HOLDERS)
    with Multiprocess(dataset, 4, n_processes=2, seed=1, start_method=start_method) as iterator:
        assert flat(iterator, 16) == expected


@pytest.mark.no_threads
def test_a_snapshot_and_a_copy_go_on_with_the_same_draws(make):
    first = make(every_holder(), 5)
    take(first, 3)
    snapshot = save(first)
    with copy.copy(first) as twin:
        expected = take(twin, 9)
    assert take(load(snapshot, make(every_holder(), 5)), 9) == expected


def test_the_trainers_process_draws_as_chainer_does():
    assert flat(Serial(Noisy(random.Random(3)), 4), 2) == flat(
        chainer.iterators.SerialIterator(Noisy(random.Random(3)), 4), 2
    )


def test_in_workers_a_generators_own_seed_counts_and_equal_ones_stay_together():
    pair = chainer.datasets.TupleDataset(*(Noisy(numpy.random.RandomState(n)) for n in (0, 0, 1)))
    with Multiprocess(pair, 9, n_processes=2) as iterator:
        assert all(x == mask != other for x, mask, other in iterator.next())
    assert pair[0][0] == numpy.random.RandomState(0).rand()


@pytest.mark.no_threads
def test_a_converters_generator_follows_its_seed(make):
    def draws(seed):
        generator = numpy.random.default_rng(seed)
        iterator = make(range(8), 2, seed=0, converter=lambda _: generator.random(2))
        return [iterator.next().arrays[0] for _ in range(8)]

    assert draws(1) == draws(1) and len({*draws(1), *draws(2)}) == 16


def test_another_ranks_states_are_not_loaded():
    first = Serial(Noisy(random.Random(0)), 4, seed=0, shard=(0, 2))
    other = load(save(first), Serial(Noisy(random.Random(1)), 4, seed=0, shard=(1, 2)))
    assert other.next()[0] == random.Random(1).random()


def test_the_test_iterator_gets_other_global_draws():
    dataset = TransformDataset(range(8), lambda _: numpy.random.rand())
    train, test = chainer_ext.make_iterators(dataset, dataset, 8, seed=0)
    assert not set(train.next()) & set(test.next())


def test_a_pack_follows_the_datasets_own_seed_and_leaves_its_generator():
    def packed(dataset, n_processes):
        return list(chainer_ext.pack(dataset, n_processes=n_processes, seed=0))

    dataset = Noisy(random.Random(1))
    assert packed(dataset, 0) == packed(dataset, 2) != packed(Noisy(random.Random(2)), 0)
    assert dataset[0] == random.Random(1).random()


def test_a_pack_of_an_unseeded_source_opens_again_by_its_version(tmp_path):
    options = {"exist_ok": True, "version": 1, "n_processes": 0}
    first, second = (
        list(chainer_ext.pack(Noisy(random.Random()), tmp_path / "pack", **options))
        for _ in range(2)
    )
    assert first == second


class Reshuffled(chainer_ext.EpochDataset):
    """Its hooks and its examples all draw from one generator."""

    def __init__(self, seed):
        super().__init__(seed=0)
        self.noise, self.order = numpy.random.RandomState(seed), numpy.arange(8)

    def __len__(self):
        return 8

    def prepare_epoch(self, epoch):
        return self.noise.rand()

    def on_epoch_end(self):
        self.noise.shuffle(self.order)

    def get_example(self, i):
        return int(self.order[i]), self.epoch_state, self.noise.rand()


@pytest.mark.no_threads
def test_hooks_that_share_an_unseeded_generator_resume_exactly(make):
    first = make(Reshuffled(None), 4)
    take(first, 5)
    resumed = load(save(first), make(Reshuffled(None), 4))
    assert take(resumed, 5) == take(first, 5)


def test_prepare_epoch_follows_the_generators_own_seed():
    states = [Serial(Reshuffled(seed), 4, seed=0).next()[0][1] for seed in (1, 1, 2)]
    assert states[0] == states[1] != states[2]


def sampled(kind=Serial):
    sampler = chainer.iterators.ShuffleOrderSampler(numpy.random.RandomState(3))
    return kind(Noisy(random.Random()), 5, order_sampler=sampler, seed=0)


@pytest.mark.no_threads
def test_a_samplers_generator_goes_into_the_snapshot(make):
    first = sampled(make)
    take(first, 9)
    resumed = load(save(first), sampled(make))
    for _ in range(20):
        assert (first.next(), first.indices.tolist()) == (resumed.next(), resumed.indices.tolist())


def test_the_format_3_fixture_goes_on_with_the_same_indices():
    """Its draws were seeded from a path, and so ignored the generator's own seed."""
    iterator = load((FIXTURES / "format_3.npz").read_bytes(), sampled())
    found = [iterator.next() and iterator.indices for _ in range(20)]
    assert numpy.array_equal(found, numpy.load(FIXTURES / "format_3_continuation.npy")[:, 1])


@pytest.mark.no_threads
def test_the_format_4_fixture_goes_on_with_the_same_batches(make):
    iterator = load((FIXTURES / "format_4.npz").read_bytes(), make(Reshuffled(None), 4))
    continuations = json.loads((FIXTURES / "format_4_continuations.json").read_text())
    assert numpy.array_equal(take(iterator, 5), continuations[type(iterator).__name__])


def augmented(rows, seed=None):
    library = pytest.importorskip("albumentations")
    steps = [library.HorizontalFlip(), library.RandomBrightnessContrast(p=1)]
    pipeline = library.Compose(steps, seed=seed)

    def augment(example):
        picture = abs(example[0]).clip(0, 1).reshape(2, 2, 1)
        return pipeline(image=picture)["image"].ravel(), example[1]

    return TransformDataset(rows, augment)


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("kind", [Serial, functools.partial(Multiprocess, n_processes=4)])
def test_albumentations_never_repeats_itself_and_resumes_exactly(kind, seed):
    def iterator():
        return kind(augmented([(numpy.float32([0.1, 0.3, 0.5, 0.7]), 0)] * 32, seed), 4)

    def pictures(iterator, count):
        return [x.tobytes() for x, _ in flat(iterator, count)]

    with iterator() as first, iterator() as second:
        before = pictures(first, 5)
        load(save(first), second)
        after = pictures(first, 11)
        assert pictures(second, 11) == after
    assert len({*before, *after}) == 64


def test_a_run_with_albumentations_resumes_exactly(tmp_path):
    assert_exact(
        lambda out: script(out, iterator=lambda: Serial(augmented(table(), 0), 4)), tmp_path
    )


def test_a_batch_sampler_of_the_users_may_offer_its_settings():
    class Logged(chainer_ext.LengthBatchSampler):
        def __call__(self, epoch, shuffle):
            return super().__call__(epoch, shuffle)

    first, resumed = (Serial(range(40), batch_sampler=Logged([2] * 40, n)) for n in (20, 6))
    first.next()
    assert max(map(len, take(load(save(first), resumed), 5))) == 3


@pytest.mark.gpu
def test_forked_workers_leave_the_trainers_cupy_generator_alone(tmp_path):
    cupy = chainer.backends.cuda.cupy
    cupy.random.seed(0)
    watcher = weakref.finalize(cupy.random.get_random_state(), (tmp_path / "destroyed").touch)
    with Multiprocess(
        TransformDataset(range(8), float), 4, n_processes=1, start_method="fork"
    ) as iterator:
        take(iterator, 2)
    watcher.detach()
    assert not (tmp_path / "destroyed").exists()


class DrawsFromItsState(chainer_ext.EpochDataset):
    def __len__(self):
        return 16

    def prepare_epoch(self, epoch):
        return {"noise": numpy.random.default_rng(epoch)}

    def get_example(self, i):
        return self.epoch_state["noise"].random()


def test_a_generator_in_an_epochs_state_is_seeded_for_each_batch():
    def make(kind, **options):
        return kind(DrawsFromItsState(seed=0), 4, seed=0, **options)

    expected = flat(make(Serial), 12)
    assert len(set(expected)) == 48
    with make(Multiprocess, n_processes=2) as workers:
        assert flat(workers, 6) == expected[:24]
        snapshot = save(workers)
    resumed = make(Serial)
    load(snapshot, resumed)
    assert flat(resumed, 6) == expected[24:]
