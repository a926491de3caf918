import collections
import functools
import sys

import chainer
import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, Multiprocess, Serial, flat, take

import chainer_ext
from chainer_ext import (
    BlockShuffleOrderSampler,
    BucketOrderSampler,
    BufferShuffleOrderSampler,
    make_iterators,
)


@given(st.integers(0, 60), st.integers(1, 70))
def test_buffer_shuffle_brings_nothing_too_early(length, size):
    order = BufferShuffleOrderSampler(size)(numpy.arange(length)[::-1], 0)
    assert sorted(order) == list(range(length))
    assert all(index - place <= size - 1 for place, index in enumerate(order))


def test_buffer_shuffle_has_the_distribution_of_a_real_buffer():
    numpy.random.seed(0)
    sampler = BufferShuffleOrderSampler(3)
    counts = collections.Counter(tuple(sampler(numpy.arange(5), 0)) for _ in range(10800))
    # A buffer chooses among 3, 3, 3, 2 and 1 examples in turn: 54 orders, equally likely.
    assert len(counts) == 54
    assert 150 < min(counts.values()) < max(counts.values()) < 250


@given(st.lists(st.integers(0, 9), min_size=1, max_size=50), st.integers(1, 9), st.integers(0, 4))
def test_buckets_serve_every_example_once(lengths, batch_size, before):
    sampler, n = BucketOrderSampler(lengths, batch_size, pool_batches=2), len(lengths)
    iterator = Serial(range(n), batch_size, shuffle=False, order_sampler=sampler, seed=0)
    served = flat(iterator, before)
    iterator.start_shuffle()
    served += flat(iterator, 3 * n)
    assert [sorted(served[k * n : k * n + n]) for k in range(3)] == [list(range(n))] * 3


@pytest.fixture(scope="module")
def word_lengths():
    sys.path.insert(0, str(ROOT / "examples"))
    import sortagrad

    return numpy.array([len(word) for word, _ in sortagrad.load_words(20000)[0].entries])


def padding(iterator, count):
    return sum(max(batch) * len(batch) - sum(batch) for batch in take(iterator, count))


@pytest.mark.parametrize("how", ["wrap", "short", "drop", "stock", "switched on"])
def test_buckets_cut_padding_to_under_a_third(word_lengths, how):
    numpy.random.seed(0)
    options = {"order_sampler": BucketOrderSampler(word_lengths, 64)}
    if how == "stock":
        iterator = chainer.iterators.SerialIterator(word_lengths, 64, **options)
    elif how == "switched on":
        iterator = Serial(word_lengths, 64, shuffle=False, **options)
        take(iterator, 313)  # Into the second epoch, and out of step with its start.
        iterator.start_shuffle()
    else:
        iterator = Serial(word_lengths, 64, last_batch=how, **options)
    plain = padding(Serial(word_lengths, 64), 312)
    for _ in range(3):
        assert padding(iterator, 312) < plain / 3
    longest = [max(batch) for batch in take(iterator, 200)]
    assert abs(numpy.corrcoef(longest[1:], longest[:-1])[0, 1]) < 0.25  # Still shuffled.


def test_bad_samplers():
    with pytest.raises(ValueError, match=r"buffer_size.*0"):
        BufferShuffleOrderSampler(0)
    with pytest.raises(TypeError, match="lengths"):
        BucketOrderSampler(["a"], 1)
    with pytest.raises(ValueError, match=r"batch_size.*-1"):
        BucketOrderSampler([1], -1)
    with pytest.raises(ValueError, match="2 entries for 3"):
        Serial(range(3), 1, order_sampler=BucketOrderSampler([1, 2], 1))
    with pytest.raises(ValueError, match="2 entries for 3"):
        Serial(range(3), 1, shuffle=False, order_sampler=BucketOrderSampler([1, 2], 1))


@pytest.mark.parametrize(("n_processes", "kind"), [(None, Serial), (0, Serial), (2, Multiprocess)])
def test_make_iterators(n_processes, kind):
    x = numpy.arange(10)
    train, test = make_iterators((x, list(-x)), x[:5], 4, n_processes=n_processes, seed=0)
    with train, test:
        assert (type(train), type(test)) == (kind, kind)
        rows = flat(train, 5)
        assert all(a == -b for a, b in rows)
        assert rows[:10] != sorted(rows[:10])
        assert list(test) == [[0, 1, 2, 3], [4]]
    assert make_iterators(x, None, 4)[1] is None
    assert make_iterators(x, x, 4, test_batch_size=7)[1].batch_size == 7


def test_make_iterators_checks_lengths():
    with pytest.raises(ValueError, match=r"test.*\[2, 1\]"):
        make_iterators([1], ([1, 2], [1]), 1)


@pytest.mark.parametrize("toggles", [[0], [0, 1], [3], [2, 9, 10], [27]])
@pytest.mark.parametrize("sizes", [10, [7, 0, 30, 1, 22, 9, 9, 35]])
def test_a_cache_of_window_blocks_loads_each_block_once(sizes, toggles):
    @functools.lru_cache(maxsize=3)
    def load(block):
        loads.append(block)

    ends, loads, served = numpy.cumsum([10] * 12 if sizes == 10 else sizes), [], []
    sampler = BlockShuffleOrderSampler(sizes, window=3)
    iterator = Serial(
        range(113), 4, shuffle=False, order_sampler=sampler, last_batch="short", seed=0
    )
    for number in range(29):
        if number in toggles:
            iterator.start_shuffle()
        served += iterator.next()
    for index in served:
        load(ends.searchsorted(index, "right"))
    assert sorted(served) == list(range(113)) != served
    assert len(loads) == len(set(loads))
    epochs = [flat(iterator, 29) for _ in range(4)]
    assert len({frozenset(ends.searchsorted(epoch[:9], "right")) for epoch in epochs}) > 1
    assert all(sorted(epoch) == list(range(113)) for epoch in epochs)


@pytest.mark.parametrize("arguments", [(0,), ([4, 4],), ([4.5, 4.5],), ([10, -1],), (3, 0)])
def test_bad_blocks(arguments):
    with pytest.raises(ValueError, match=r"block_size|window"):
        Serial(
            range(9),
            1,
            shuffle=False,
            order_sampler=BlockShuffleOrderSampler(*arguments),
        )


def test_the_block_shuffle_mixes_to_the_end_of_the_epoch():
    sampler = chainer_ext.BlockShuffleOrderSampler(256, window=8)
    batches = chainer_ext.SerialIterator(range(65 * 256), 64, False, order_sampler=sampler, seed=0)
    assert min(len({i // 256 for i in batch}) for batch in batches) >= 3
