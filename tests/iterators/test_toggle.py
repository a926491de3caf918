import chainer
import numpy
import pytest
from support import Multiprocess, Serial, flat, load, noisy, recording_trainer, save, take

import chainer_ext
from chainer_ext import ShufflingEnabler

N = 24
INDICES = list(range(N))


def epochs(examples):
    return [examples[start : start + N] for start in range(0, len(examples) - N + 1, N)]


def sortagrad(iterator, stop, out):
    trainer = recording_trainer(iterator, stop, out)
    trainer.extend(ShufflingEnabler([iterator]), trigger=(2, "epoch"))
    return trainer


def check_sortagrad(iterator, out):
    trainer = sortagrad(iterator, (5, "epoch"), out)
    trainer.run()
    served = epochs(trainer.updater.examples)
    assert served[:2] == [INDICES, INDICES]
    assert [sorted(epoch) for epoch in served] == [INDICES] * 5
    assert len(set(map(tuple, served[1:]))) == 4


@pytest.mark.parametrize("batch_size", [1, 4, 5, 7])
def test_two_sorted_epochs_then_shuffled_ones(make, batch_size, tmp_path):
    check_sortagrad(make(INDICES, batch_size, shuffle=False, seed=0), tmp_path)


def test_the_settings_of_speech_recipes(start_method, tmp_path):
    options = {"n_prefetch": 8, "maxtasksperchild": 20, "start_method": start_method}
    check_sortagrad(Multiprocess(INDICES, 1, shuffle=False, n_processes=2, **options), tmp_path)


@pytest.mark.parametrize("extend_after_loading", [False, True])
@pytest.mark.parametrize("stop", [3, 9, 10, 11, 17])
@pytest.mark.no_threads
def test_resume_around_the_switch(make, stop, extend_after_loading, tmp_path):
    whole = sortagrad(make(noisy(N), 5, shuffle=False, seed=1), (25, "iteration"), tmp_path)
    first = sortagrad(make(noisy(N), 5, shuffle=False, seed=1), (stop, "iteration"), tmp_path)
    whole.run()
    first.run()

    iterator = make(noisy(N), 5, shuffle=False, seed=2)
    second = recording_trainer(iterator, (25, "iteration"), tmp_path)
    if extend_after_loading:
        load(save(first), second)
    second.extend(ShufflingEnabler(iterator), trigger=(2, "epoch"))
    if not extend_after_loading:
        load(save(first), second)
    second.run()
    assert first.updater.batches + second.updater.batches == whole.updater.batches


@pytest.mark.parametrize("served", range(1, 6))
def test_toggles_act_at_once_on_the_rest_of_the_epoch(make, served):
    iterator = make(INDICES, 4, shuffle=False, seed=0)
    head = flat(iterator, served)
    iterator.start_shuffle()
    assert iterator.shuffling
    rest = flat(iterator, 6 - served)
    assert rest != sorted(rest)
    assert head + sorted(rest) == INDICES

    head = flat(iterator, served)
    iterator.stop_shuffle()
    assert not iterator.shuffling
    assert flat(iterator, 6 - served) == sorted(set(INDICES) - set(head))
    assert flat(iterator, 6) == INDICES


def test_starting_again_reshuffles_the_rest(make):
    once, twice = make(INDICES, 4, seed=0), make(INDICES, 4, seed=0)
    for iterator, times in ((once, 1), (twice, 2)):
        iterator.next()
        for _ in range(times):
            iterator.start_shuffle()
    first, second = flat(once, 5), flat(twice, 5)
    assert first != second
    assert sorted(first) == sorted(second)


def backwards(order, position):
    return numpy.arange(len(order))[::-1]


def test_a_sampler_waits_for_the_switch(make):
    iterator = make(INDICES, 4, shuffle=False, order_sampler=backwards)
    assert flat(iterator, 8) == INDICES + INDICES[:8]
    iterator.start_shuffle()
    assert flat(iterator, 10) == INDICES[:7:-1] + INDICES[::-1]


def test_an_oversampler_takes_over_with_the_next_epoch(make):
    iterator = make([0, 1, 2, 3], 2, shuffle=False, order_sampler=lambda *_: [3, 3, 0, 0, 1, 2])
    iterator.next()
    iterator.start_shuffle()
    assert sorted(iterator.next()) == [2, 3]
    assert flat(iterator, 6) == [3, 3, 0, 0, 1, 2] * 2
    assert iterator.epoch == 3


def test_reset_keeps_the_toggle(make):
    iterator = make(INDICES, N, shuffle=False, seed=0)
    iterator.reset()
    assert iterator.next() == INDICES
    iterator.start_shuffle()
    orders = []
    for _ in range(3):
        iterator.reset()
        orders.append(tuple(iterator._state.order))
    assert len({*orders, tuple(INDICES)}) == 4


def test_the_enabler_acts_once_and_spares_those_that_shuffle():
    waiting = Serial(INDICES, 4, shuffle=False)
    shuffling, twin = Serial(INDICES, 4, seed=3), Serial(INDICES, 4, seed=3)
    enabler = ShufflingEnabler({"a": waiting, "b": shuffling})
    assert enabler.trigger == (1, "epoch")
    enabler(None)
    assert waiting.shuffling
    assert take(shuffling, 6) == take(twin, 6)
    waiting.stop_shuffle()
    load(save(enabler), ShufflingEnabler(waiting))(None)
    assert not waiting.shuffling


def test_the_enabler_refuses_a_stock_iterator():
    with pytest.raises(TypeError, match=r"start_shuffle.*SerialIterator"):
        ShufflingEnabler(chainer.iterators.SerialIterator(INDICES, 4))


def test_an_enabler_that_has_nothing_to_switch_on_warns(tmp_path):
    iterator = chainer_ext.SerialIterator(range(4), 2)
    trainer = recording_trainer(iterator, (1, "epoch"), tmp_path)
    trainer.extend(chainer_ext.ShufflingEnabler(iterator))
    with pytest.warns(RuntimeWarning, match="shuffle=False"):
        trainer.run()
