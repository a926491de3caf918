"""Ours and stock's iterators, driven side by side."""

import copy
import pickle
import threading

import chainer
import numpy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import KINDS, Multiprocess, Serial, flat, load, save

Stock = chainer.iterators.SerialIterator
ATTRIBUTES = (
    "epoch", "is_new_epoch", "epoch_detail", "previous_epoch_detail", "current_position",
    "_epoch_size", "batch_size", "repeat",
)  # fmt: skip


class Rotating:
    """A sampler that depends on both of its arguments, and may change the epoch's size."""

    def __init__(self, length, size):
        self.length, self.size = length, size

    def __call__(self, order, position):
        return numpy.roll(numpy.resize(order, self.size), position + 1) % self.length


def pickled(iterator):
    return pickle.loads(pickle.dumps(iterator))


calls = st.sampled_from(["next"] * 5 + ["reset", "copy", "pickle", "swap"]) | st.integers(1, 12)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=120)
@given(
    length=st.integers(1, 9),
    batch_size=st.integers(1, 12),
    repeat=st.booleans(),
    ordering=st.sampled_from([False, True]) | st.integers(1, 14),
    calls=st.lists(calls, min_size=8, max_size=25),
)
def test_agrees_with_stock_serial(kind, length, batch_size, repeat, ordering, calls):
    options = {"shuffle": ordering}
    if not isinstance(ordering, bool):
        options = {"order_sampler": Rotating(length, ordering)}
    arguments = list(range(length)), batch_size, repeat
    ours, stock = KINDS[kind](*arguments, **options), Stock(*arguments, **options)
    for call in calls:
        if call == "next":
            mine, theirs = next(ours, None), next(stock, None)
            if ordering is True and theirs is not None:  # Stock does not define which order.
                assert len(mine) == len(theirs)
            else:
                assert mine == theirs
        elif call == "reset":
            ours.reset()
            stock.reset()
        elif call == "copy":
            ours, stock = copy.copy(ours), copy.copy(stock)
        elif call == "pickle":
            ours, stock = pickled(ours), pickled(stock)
        elif call == "swap":
            arguments = ours.dataset, ours.batch_size, repeat
            ours, stock = (
                load(save(stock), KINDS[kind](*arguments, **options)),
                load(save(ours), Stock(*arguments, **options)),
            )
        else:
            ours.batch_size = stock.batch_size = call
        for name in ATTRIBUTES:
            assert getattr(ours, name) == getattr(stock, name), name
    ours.finalize()


@pytest.mark.filterwarnings("ignore:setDaemon")
@settings(max_examples=15)
@given(st.integers(1, 9), st.booleans(), st.lists(st.sampled_from("nnnnrcs"), min_size=8))
@pytest.mark.slow
def test_agrees_with_stock_multiprocess(batch_size, repeat, calls):
    def make(kind):
        return kind(list(range(7)), batch_size, repeat, None, 2, 2, 64, Rotating(7, 7), 30.0, None)

    kinds = Multiprocess, chainer.iterators.MultiprocessIterator
    pair = list(map(make, kinds))
    for call in calls:
        old = list(pair)
        if call == "n":
            assert next(pair[0], None) == next(pair[1], None)
        elif call == "r":
            for iterator in pair:
                iterator.reset()
        elif call == "c":
            pair = list(map(copy.copy, pair))
        else:
            pair = [load(save(other), make(kind)) for kind, other in zip(kinds, pair[::-1])]
        for name in (*ATTRIBUTES, "n_processes", "n_prefetch", "shared_mem", "dataset_timeout"):
            assert getattr(pair[0], name) == getattr(pair[1], name), name
        if pair != old:
            old[1].finalize()
    for iterator in pair:
        iterator.finalize()


def test_they_are_subclasses():
    assert issubclass(Serial, Stock)
    assert issubclass(Multiprocess, chainer.iterators.MultiprocessIterator)
    assert Multiprocess.TimeoutWarning is chainer.iterators.MultiprocessIterator.TimeoutWarning


@pytest.mark.parametrize("shuffle", [False, True])
def test_assigning_a_sampler_takes_effect(make, shuffle):
    iterator = make(list(range(6)), 2, shuffle=shuffle)
    iterator.next()
    iterator.order_sampler = chainer.iterators.ShuffleOrderSampler(numpy.random.RandomState(1))
    iterator.reset()
    assert flat(iterator, 3) == numpy.random.RandomState(1).permutation(6).tolist()
    iterator.order_sampler = None
    iterator.reset()
    assert flat(iterator, 3) == list(range(6))


def test_a_subclass_that_overrides_dunder_next_is_not_bypassed():
    class Doubling(Serial):
        def __next__(self):
            return super().__next__() * 2

    assert Doubling([1, 2], 1, shuffle=False).next() == [1, 1]


def test_a_subclass_may_have_attributes_of_its_own_under_our_newer_names():
    class Guarded(Serial):
        def __init__(self):
            super().__init__([1], 1)
            self._lock, self.seed, self.indices, self.failed = threading.Lock(), 1, 2, 3

        def __next__(self):
            with self._lock:
                return super().__next__()

    iterator = Guarded()
    load(save(iterator), iterator)
    assert (iterator.next(), iterator.seed, iterator.indices, iterator.failed) == ([1], 1, 2, 3)
