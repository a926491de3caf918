"""An order sampler's settings that are assigned during a run."""

import numpy
import pytest
from support import Serial, flat, load, save

import chainer_ext


def weighted(make=Serial, **options):
    sampler = chainer_ext.WeightedOrderSampler(numpy.ones(1001), **options)
    return sampler, make(range(1001), 100, order_sampler=sampler, seed=0)


@pytest.mark.parametrize("batches", [3, 11], ids=["within an epoch", "at its end"])
def test_assigned_weights_act_from_the_next_batch(make, batches):
    sampler, iterator = weighted(make)
    with iterator:
        flat(iterator, batches)
        position = iterator.epoch_detail
        sampler.weights = numpy.arange(1001) < 100
        assert max(flat(iterator, 12)) < 100
        assert iterator.epoch_detail == pytest.approx(position + 1200 / 1001)


def test_weights_that_are_edited_in_place_at_an_epochs_end_act_at_once():
    sampler, iterator = weighted()
    flat(iterator, 11)
    sampler.weights[100:] = 0
    assert max(flat(iterator, 5)) < 100


def test_equal_weights_change_nothing_and_new_ones_resume():
    (sampler, iterator), (_, untouched) = weighted(), weighted()
    flat(iterator, 2)
    sampler.weights = numpy.ones(1001)
    assert flat(iterator, 2) == flat(untouched, 4)[200:]
    sampler.weights = numpy.arange(1001)
    resumed = load(save(iterator), weighted()[1])
    assert flat(resumed, 12) == flat(iterator, 12)


def test_without_replacement_an_epoch_still_repeats_nothing():
    sampler, iterator = weighted(epoch_size=500, replacement=False)
    first = flat(iterator, 2)
    sampler.weights = numpy.arange(1001) % 2 == 0
    rest = flat(iterator, 3)
    assert len({*first, *rest}) == 500 and not any(index % 2 for index in rest)


def test_another_samplers_setting_acts_on_the_epoch_that_has_just_begun():
    sampler = chainer_ext.BufferShuffleOrderSampler(1001)
    iterator = Serial(range(1001), 100, order_sampler=sampler, seed=0)
    begun = flat(iterator, 11)[1001:]
    sampler.buffer_size = 1
    assert flat(iterator, 9) == [i for i in range(1001) if i not in begun][:900]
