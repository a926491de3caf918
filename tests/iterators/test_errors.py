"""``on_error``, and the means to look inside an iterator."""

import tracemalloc

import numpy
import pytest
from support import Computed, Serial, flat, load, save, take

import chainer_ext
from chainer_ext.iterators.ordering import _orders

pytestmark = pytest.mark.filterwarnings("ignore:example")


def corrupt(size, *bad):
    def example(i):
        if i in bad:
            raise OSError(f"file {i} is corrupt")
        return int(i)

    return Computed(size, example)


class Bulk(Computed):
    def __getitems__(self, indices):
        return list(map(self.function, indices))


@pytest.mark.parametrize("bulk", [False, True])
@pytest.mark.parametrize("converter", [None, chainer_ext.concat_examples])
def test_skip_leaves_examples_out_and_passes_over_empty_batches(make, converter, bulk):
    dataset = corrupt(6, 1, 4, 5)
    dataset = Bulk(6, dataset.function) if bulk else dataset
    iterator = make(dataset, 2, shuffle=False, on_error="skip", converter=converter)
    seen = []
    with pytest.warns(RuntimeWarning) as caught:
        for _ in range(5):
            batch = chainer_ext.concat_examples(iterator.next()).tolist()
            assert iterator.indices.tolist() == batch
            seen.append((batch, iterator.is_new_epoch))
    assert seen == [([0], False), ([2, 3], False), ([0], True), ([2, 3], False), ([0], True)]
    messages = [str(each.message) for each in caught if each.category is RuntimeWarning]
    assert messages == [f"example {i} is skipped: OSError: file {i} is corrupt" for i in (1, 4, 5)]
    assert iterator.failed == load(save(iterator), Serial(dataset, 2)).failed == [1, 4, 5]


@pytest.mark.parametrize("bad", [[3], range(1, 40)])
def test_a_replacement_is_fixed_by_the_seed_and_the_position(make, bad):
    options = {"on_error": "replace", "seed": 1}
    iterator = make(corrupt(41, *bad), 4, **options)
    served = flat(iterator, 30)
    assert served[-4:] == iterator.indices.tolist()
    assert served == flat(Serial(corrupt(41, *bad), 6, **options), 20)
    planned = flat(Serial(range(41), 4, seed=1), 30)
    assert all(got not in bad and (got == i or i in bad) for got, i in zip(served, planned))
    assert iterator.failed == list(bad)


def test_replacements_respect_weights_and_budgets():
    sampler = chainer_ext.WeightedOrderSampler([1, 1, 1] + [0] * 30)
    iterator = Serial(corrupt(33, 0), 3, order_sampler=sampler, on_error="replace")
    assert set(flat(iterator, 40)) == {1, 2}
    sampler = chainer_ext.LengthBatchSampler([1] * 4 + [4] * 30, 4)
    iterator = Serial(corrupt(34, 0), shuffle=False, batch_sampler=sampler, on_error="replace")
    assert iterator.next() == [1, 1, 2, 3]


@pytest.mark.parametrize("on_error", ["skip", "replace"])
def test_too_many_errors_raise(make, on_error):
    iterator = make(corrupt(90, 0, 1, 5), 2, shuffle=False, on_error=on_error, max_errors=2, seed=0)
    with pytest.raises(OSError, match="file 5") as caught:
        take(iterator, 3)
    assert "max_errors=2" in caught.value.__notes__[-1]
    assert (iterator.failed, iterator.next()) == ([0, 1], [6, 7])


@pytest.mark.parametrize(
    "options",
    [
        {"on_error": "skip"},
        {"on_error": "skip", "repeat": False},
        {"on_error": "skip", "last_batch": "drop", "shuffle": False},
        {"on_error": "skip", "order_sampler": lambda *_: [1, 1, 1]},
        {"on_error": "replace"},
    ],
)
def test_a_dataset_that_always_fails_raises(make, options):
    with pytest.raises(OSError, match="corrupt"):
        make(corrupt(5, *range(5)), 2, **options).next()


def test_errors_of_the_converter_are_not_passed_over(make):
    with pytest.raises(ZeroDivisionError):
        make(corrupt(4), 2, on_error="skip", converter=lambda batch: 1 / 0).next()


@pytest.mark.parametrize("count", [0, 1, 4, 5, 23])
@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 3},
        {"batch_size": 3, "last_batch": "drop"},
        {"batch_size": 2, "repeat": False},
        {"batch_size": 3, "order_sampler": lambda order, at: numpy.roll(order, at + 1)},
        {"batch_sampler": chainer_ext.LengthBatchSampler(range(10), 20)},
    ],
)
def test_skip_moves_as_next_would_and_loads_nothing(make, options, count):
    skipping, serving = make(corrupt(10, *range(10)), **options), Serial(range(10), **options)
    load(save(serving), skipping).skip(count)
    for _ in range(count):
        next(serving, None)
    for name in ("seed", "epoch_detail", "previous_epoch_detail", "is_new_epoch"):
        assert getattr(skipping, name) == getattr(serving, name)
    skipping.dataset = range(10)
    assert next(skipping, None) == next(serving, None)


def test_the_seed_and_a_skip_give_a_batch_back(make):
    dataset = Computed(50, lambda i: (i, chainer_ext.current_rng().random()))
    iterator = make(dataset, 4)
    assert iterator.indices is None
    batch = take(iterator, 40)[-1]
    again = Serial(dataset, 4, seed=iterator.seed)
    again.skip(39)
    assert again.next() == batch
    assert iterator.indices.tolist() == [i for i, _ in batch]


def test_the_log_of_failures_is_not_copied_for_each_batch():
    iterator = Serial(
        Computed(10**5, lambda i: 1 // (int(i) % 2)),
        20000,
        shuffle=False,
        on_error="skip",
        max_errors=10**5,
    )
    iterator.next()
    iterator.batch_size = 2
    tracemalloc.start()
    take(iterator, 3)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(iterator.failed) == 10003 and peak < 100_000


def test_an_absurd_skip_or_number_of_ranks_is_refused_at_once(make):
    with pytest.raises(ValueError, match=r"skip.*1,048,576 epochs"):
        make(range(100), 10).skip(10**15)
    with pytest.raises(ValueError, match="size of shard"):
        make(range(100), 10, shard=(0, 10**12), seed=0)
    once = make(range(100), 10, repeat=False)
    once.skip(10**15)
    assert list(once) == []


def test_an_epoch_is_planned_once(make, monkeypatch):
    def permute(cursor, values, plain=_orders.permute):
        epochs.append(cursor.key.epoch)
        return plain(cursor, values)

    epochs = []
    monkeypatch.setattr(_orders, "permute", permute)
    take(make(Computed(6, int), 4), 12)
    assert epochs == list(range(len(epochs))) and len(epochs) >= 9
