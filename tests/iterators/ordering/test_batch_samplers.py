import copy

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import Serial, flat, load, save, take

import chainer_ext
from chainer_ext import LengthBatchSampler, WeightedOrderSampler

FIXED = [[4, 0], [9], [1, 2, 3], [8, 8], [5], [7, 6], [9]]


def epoch_of(iterator):
    batches = take(iterator, 1)
    while not iterator.is_new_epoch:
        batches += take(iterator, 1)
    return batches


@pytest.mark.parametrize("as_callable", [False, True])
def test_fixed_batches_stay_whole_under_the_toggle(make, as_callable):
    def sampler(epoch, shuffle):
        yield from (FIXED[i] for i in (numpy.random.permutation(7) if shuffle else range(7)))

    iterator = make(
        range(10), shuffle=False, batch_sampler=sampler if as_callable else FIXED, seed=0
    )
    assert (epoch_of(iterator), iterator.batch_size) == (FIXED, None)
    assert (take(iterator, 2), iterator.epoch_detail) == (FIXED[:2], 1.25)
    iterator.start_shuffle()
    rest = epoch_of(iterator)
    assert rest != FIXED[2:]
    assert sorted(rest) == sorted(FIXED[2:])
    unserved = list(FIXED)
    for batch in take(iterator, 2):
        unserved.remove(batch)
    iterator.stop_shuffle()
    assert epoch_of(iterator) == unserved


def test_a_callable_is_asked_once_an_epoch_and_the_cuts_are_saved(make):
    calls = []

    def sampler(epoch, shuffle):
        calls.append((epoch, shuffle))
        return numpy.array_split(numpy.random.permutation(9), epoch + 1)

    iterator = make(range(9), batch_sampler=sampler)
    assert [len(epoch_of(iterator)) for _ in range(3)] == [1, 2, 3]
    assert calls == [(epoch, True) for epoch in range(4)]
    iterator.next()
    resumed = load(save(iterator), make(range(9), batch_sampler=sampler))
    assert take(resumed, 9) == take(copy.copy(iterator), 9) == take(iterator, 9)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 2}, "batch_size"),
        ({"order_sampler": sorted}, "order_sampler"),
        ({"last_batch": "drop"}, "last_batch"),
        ({"batch_sampler": [[0], []]}, "batch_sampler.*batch 1"),
        ({"batch_sampler": [0, 1]}, "batch_sampler.*batch 0"),
        ({"batch_sampler": [[0.5]]}, "batch_sampler.*integers"),
        ({"batch_sampler": [[10]]}, "batch_sampler has index 10"),
        ({"batch_sampler": []}, "size is 0"),
        ({"batch_sampler": LengthBatchSampler([1], 1), "shuffle": False}, "lengths has 1"),
    ],
)
def test_bad_arguments(make, options, message):
    with pytest.raises(ValueError, match=message):
        make(range(10), **{"batch_sampler": FIXED, **options})


def test_what_else_cannot_stand_beside_a_batch_sampler():
    with pytest.raises(ValueError, match="batch_size"):
        Serial(range(10), batch_sampler=FIXED).batch_size = 2
    with pytest.raises(TypeError, match="batch_sampler"):
        Serial(range(10), batch_sampler=iter(FIXED))


def test_make_iterators_gives_it_to_the_training_iterator():
    options = {"batch_sampler": FIXED, "shuffle": False, "test_batch_size": 3}
    train, test = chainer_ext.make_iterators(range(10), range(4), **options)
    assert (epoch_of(train), list(test)) == (FIXED, [[0, 1, 2], [3]])


# LengthBatchSampler


@pytest.mark.filterwarnings("ignore:.*longer than")
@given(
    st.integers(1, 3).flatmap(
        lambda k: st.lists(
            st.lists(st.integers(0, 99), min_size=k, max_size=k), min_size=1, max_size=60
        )
    ),
    st.none() | st.integers(1, 400),
    st.integers(1, 70),
    st.booleans(),
)
def test_every_example_comes_once_within_the_limits(lengths, max_tokens, max_examples, backwards):
    sampler = LengthBatchSampler(lengths, max_tokens, max_examples, longest_first=backwards)
    longest = numpy.max(lengths, axis=1)
    iterator = Serial(range(len(lengths)), batch_sampler=sampler, shuffle=False, seed=0)

    def fits(batch):
        tokens = len(batch) * longest[batch].max()
        return len(batch) == 1 or (len(batch) <= max_examples and tokens <= (max_tokens or tokens))

    ordered = epoch_of(iterator)
    assert longest[numpy.concatenate(ordered)].tolist() == sorted(longest, reverse=backwards)
    assert not any(fits([*batch, after[0]]) for batch, after in zip(ordered, ordered[1:]))
    iterator.start_shuffle()
    shuffled = take(iterator, 1)
    if not iterator.is_new_epoch:
        iterator.stop_shuffle()
        shuffled += epoch_of(iterator)
        tops = [longest[batch].max() for batch in shuffled[1:]]
        assert tops == sorted(tops, reverse=backwards)
    for batches in (ordered, shuffled):
        assert sorted(numpy.concatenate(batches)) == list(range(len(lengths)))
        assert all(map(fits, batches))


@pytest.mark.parametrize("median", [20, 500])
def test_shuffled_batches_pad_little_and_change_their_members(median):
    lengths = numpy.random.RandomState(0).lognormal(numpy.log(median), 0.6, 20000).astype(int) + 1
    sampler = LengthBatchSampler(lengths, 50 * median)
    iterator = Serial(range(20000), batch_sampler=sampler, seed=0)
    first, second = epoch_of(iterator), epoch_of(iterator)
    tops = [lengths[batch].max() for batch in first]
    assert lengths.sum() / numpy.dot(tops, list(map(len, first))) > 0.95
    assert abs(numpy.corrcoef(tops, range(len(tops)))[0, 1]) < 0.2
    assert len(set(map(frozenset, first)) & set(map(frozenset, second))) < len(first) / 20


def test_examples_above_the_budget_are_counted_in_one_warning():
    with pytest.warns(RuntimeWarning, match="2 examples") as caught:
        sampler = LengthBatchSampler([9, 1, 2, 8], 4)
    assert len(caught) == 1
    assert [batch.tolist() for batch in sampler(0, False)] == [[1, 2], [3], [0]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: LengthBatchSampler([1]), "max_tokens"),
        (lambda: LengthBatchSampler([1], 0), "max_tokens"),
        (lambda: LengthBatchSampler([1], None, 0), "max_examples"),
        (lambda: LengthBatchSampler([-1], 1), "lengths"),
        (lambda: LengthBatchSampler([numpy.nan], 1), "lengths"),
        (lambda: LengthBatchSampler(["a"], 1), "lengths"),
        (lambda: WeightedOrderSampler([1, -1]), "weights.*entry 1"),
        (lambda: WeightedOrderSampler([numpy.nan]), "weights"),
        (lambda: WeightedOrderSampler([0, 0]), "weights"),
        (lambda: WeightedOrderSampler([1], 0), "epoch_size"),
        (lambda: WeightedOrderSampler([1, 0], replacement=False), "epoch_size"),
        (lambda: WeightedOrderSampler.balanced([1, 2], {1: 1}), "shares"),
        (lambda: WeightedOrderSampler.balanced([1.0, numpy.nan]), "labels"),
        (lambda: setattr(WeightedOrderSampler([1]), "weights", [1, 1]), "weights"),
        (
            lambda: Serial([1], 1, shuffle=False, order_sampler=WeightedOrderSampler([1, 1])),
            "weights",
        ),
    ],
)
def test_bad_samplers(call, message):
    with pytest.raises(ValueError, match=message):
        call()


# WeightedOrderSampler


def shares(sampler, values):
    drawn = Serial(values, sampler.epoch_size, order_sampler=sampler, seed=0).next()
    return {value: drawn.count(value) / len(drawn) for value in set(drawn)}


def test_draws_are_in_proportion():
    found = shares(WeightedOrderSampler([0, 1e308, 0, 5e307, 0], 30000), range(5))
    assert found == pytest.approx({1: 2 / 3, 3: 1 / 3}, abs=0.01)
    labels = list("aaaaaaabbc")
    found = shares(WeightedOrderSampler.balanced(labels, epoch_size=30000), labels)
    assert found == pytest.approx(dict.fromkeys("abc", 1 / 3), abs=0.01)
    sampler = WeightedOrderSampler.balanced(labels, {"a": 1, "b": 0, "c": 3}, 30000)
    assert shares(sampler, labels) == pytest.approx({"a": 0.25, "c": 0.75}, abs=0.01)


def test_without_replacement_each_draw_is_in_proportion_to_what_is_left():
    sampler = WeightedOrderSampler([1, 0, 3, 4], 2, replacement=False)
    pairs = take(Serial(range(4), 2, order_sampler=sampler, seed=0), 3000)
    assert all(a != b and 1 not in (a, b) for a, b in pairs)
    assert pairs.count([3, 2]) / 3000 == pytest.approx(4 / 8 * 3 / 4, abs=0.03)


def test_new_weights_act_at_once_and_are_saved(make):
    def build():
        sampler = WeightedOrderSampler([True, False, False, False])
        return sampler, make(range(4), 2, order_sampler=sampler)

    sampler, iterator = build()
    iterator.next()
    sampler.weights = [0, 1, 0, 0]
    assert flat(load(save(iterator), build()[1]), 3) == flat(iterator, 3) == [1] * 6
    sampler.weights = [0, 0, 1, 0]
    other, resumed = build()
    assert flat(load(save(iterator), resumed), 2) == flat(iterator, 2) == [2] * 4
    other.weights[2:] = 0, 5
    assert flat(resumed, 2) == [3] * 4
