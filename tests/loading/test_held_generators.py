"""Generators that a dataset, a converter or a sampler holds are seeded or saved."""

import functools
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


def test_workers_draw_as_the_serial_class_does_and_never_twice(start_method):
    expected = flat(Serial(every_holder(), 4, seed=1), 16)
    assert [len(set(column)) for column in zip(*expected)] == [64] * len(HOLDERS)
    with Multiprocess(
        every_holder(), 4, n_processes=2, seed=1, start_method=start_method
    ) as iterator:
        assert flat(iterator, 16) == expected


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_snapshot_goes_on_with_the_same_draws(holder):
    first = Serial(HOLDERS[holder](), 5)
    take(first, 3)
    resumed = load(save(first), Serial(HOLDERS[holder](), 5))
    assert take(resumed, 9) == take(first, 9)


def test_a_generator_is_put_back_and_equal_ones_stay_together():
    pair = chainer.datasets.TupleDataset(*(Noisy(numpy.random.RandomState(n)) for n in (0, 0, 1)))
    assert all(x == mask != other for x, mask, other in Serial(pair, 9).next())
    assert pair[0][0] == numpy.random.RandomState(0).rand()


@pytest.mark.no_threads
def test_a_converters_generator_is_seeded(make):
    def draws():
        generator = numpy.random.default_rng()
        iterator = make(range(8), 2, seed=0, converter=lambda _: generator.random(2))
        return [iterator.next().arrays[0] for _ in range(8)]

    assert draws() == draws() and len(set(draws())) == 8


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


def test_the_format_3_fixture_goes_on_with_the_same_batches():
    iterator = load((FIXTURES / "format_3.npz").read_bytes(), sampled())
    found = [(iterator.next(), iterator.indices) for _ in range(20)]
    assert numpy.array_equal(found, numpy.load(FIXTURES / "format_3_continuation.npy"))


def augmented(rows):
    library = pytest.importorskip("albumentations")
    pipeline = library.Compose([library.HorizontalFlip(), library.RandomBrightnessContrast(p=1)])

    def augment(example):
        picture = abs(example[0]).clip(0, 1).reshape(2, 2, 1)
        return pipeline(image=picture)["image"].ravel(), example[1]

    return TransformDataset(rows, augment)


def test_albumentations_in_four_workers_and_through_a_resume(tmp_path):
    def pictures(kind):
        with kind(
            augmented([(numpy.float32([0.1, 0.3, 0.5, 0.7]), 0)] * 64), 4, seed=0
        ) as iterator:
            return [x.tobytes() for x, _ in flat(iterator, 16)]

    workers = functools.partial(Multiprocess, n_processes=4)
    assert pictures(workers) == pictures(Serial)
    assert len(set(pictures(Serial))) == 64
    assert_exact(lambda out: script(out, iterator=lambda: workers(augmented(table()), 4)), tmp_path)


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
