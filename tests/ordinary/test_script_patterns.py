"""Ordinary scripts that a rule of an extension or a sampler could harm."""

import warnings

import chainer
import numpy
import pytest
from harness import BATCH, SIZE, Net, pairs
from support import Serial, flat

import chainer_ext

# What the Evaluator's refusal of an endless iterator could harm


class Augmenting(chainer.dataset.Iterator):
    """For augmentation at test time, it serves the examples `repeat` times."""

    def __init__(self, dataset, repeat=3):
        self.dataset, self.repeat = dataset, repeat
        self.reset()

    def reset(self):
        self.left = self.repeat

    def __next__(self):
        if not self.left:
            raise StopIteration
        self.left -= 1
        return self.dataset[:]


class Chained(list):
    """Ready batches, with a method by the name that other libraries have for it."""

    def repeat(self, count):
        return Chained(self * count)


class FewBatches(chainer.iterators.SerialIterator):
    """Each evaluation takes the next two batches of a large set."""

    def reset(self):
        if not hasattr(self, "left"):
            super().reset()
        self.left = 2

    def __next__(self):
        if not self.left:
            raise StopIteration
        self.left -= 1
        return super().__next__()


@pytest.mark.filterwarnings("ignore:The `repeat` property", "ignore:This iterator does not have")
@pytest.mark.parametrize(
    "build",
    [
        lambda: Augmenting(pairs()),
        lambda: Chained([pairs()[:BATCH]]).repeat(2),
        lambda: FewBatches(pairs(), BATCH, shuffle=False),
    ],
    ids=["a count named repeat", "a method named repeat", "a subclass that stops"],
)
def test_an_iterator_that_ends_is_evaluated_as_by_chainer(build):
    model = Net()
    stock = chainer.training.extensions.Evaluator({"main": build()}, model)
    ours = chainer_ext.Evaluator({"main": build()}, model)
    ours.initialize(None)
    assert ours() == pytest.approx(stock())


# What the redraw after an assignment of weights could harm


def test_priorities_that_are_assigned_after_each_batch_are_followed():
    """Prioritized replay. Drawing anew each time must not serve the same batch again."""
    sampler = chainer_ext.WeightedOrderSampler(numpy.ones(1000))
    iterator = Serial(range(1000), 50, order_sampler=sampler, seed=0)
    batches = []
    for step in range(40):
        sampler.weights = numpy.where(numpy.arange(1000) < 500, 1, 3 + step / 1000)
        batches.append(iterator.next())
    assert len(set(map(tuple, batches))) == 40
    assert numpy.mean(numpy.array(batches) >= 500) == pytest.approx(0.75, abs=0.04)
    assert iterator.epoch_detail == 2


def test_hard_examples_first_still_serves_each_once_an_epoch():
    """Without replacement, the losses of each batch only reorder what is left."""
    rng = numpy.random.default_rng(0)
    sampler = chainer_ext.WeightedOrderSampler(numpy.ones(SIZE), replacement=False)
    iterator = Serial(range(SIZE), 4, order_sampler=sampler, seed=0)
    served = []
    for _ in range(SIZE):
        served += iterator.next()
        sampler.weights = rng.uniform(0.1, 9, SIZE)
    assert numpy.sort(numpy.reshape(served, (4, SIZE))).tolist() == [list(range(SIZE))] * 4


def test_a_sampler_of_ones_own_is_asked_as_chainer_asks_it():
    """It counts its calls, and the script assigns its weights."""

    class Rotating:
        calls, weights = 0, None

        def __call__(self, order, position):
            self.calls += 1
            return numpy.roll(numpy.arange(SIZE), self.calls)

    def serve(package):
        sampler, served = Rotating(), []
        iterator = package.SerialIterator(range(SIZE), 4, order_sampler=sampler)
        for step in range(12):
            served += iterator.next()
            sampler.weights = numpy.full(SIZE, step)
        return served

    assert serve(chainer_ext) == serve(chainer.iterators)


# What a one-pass iterator's following of the training's epoch could harm


class Staged(chainer_ext.EpochDataset):
    def __len__(self):
        return 4

    def get_example(self, i):
        return self.elapsed_epochs


def epochs_of_passes(iterator, count):
    seen = []
    for _ in range(count):
        iterator.reset()
        seen += set(flat(iterator, 2))
    return seen


def test_a_loop_by_passes_counts_its_epochs_after_a_look_at_one_batch():
    dataset = Staged()
    Serial(dataset, 2).next()
    assert epochs_of_passes(Serial(dataset, 2, repeat=False), 4) == [0, 1, 2, 3]


def test_a_loop_by_passes_is_told_of_an_idle_iterator_that_holds_its_epoch():
    """As in a notebook, the iterator of that look is still in a variable."""
    dataset = Staged()
    look = Serial(dataset, 2)
    look.next()
    train = Serial(dataset, 2, repeat=False)
    with pytest.warns(RuntimeWarning, match="stays in epoch 0.*delete the other"):
        epochs_of_passes(train, 3)
    del look
    assert epochs_of_passes(train, 3) == [0, 1, 2]


def test_two_models_are_scored_within_an_epoch_and_an_ensemble_at_the_end():
    dataset = Staged()
    train, test = Serial(dataset, 1), Serial(dataset, 2, repeat=False)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(8):
            train.next()
            assert epochs_of_passes(test, 2) == [train.epoch] * 2
        assert epochs_of_passes(test, 5) == [2] * 5
