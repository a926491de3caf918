"""What a new user may type, and what each gets for it."""

import time
import warnings

import chainer
import numpy
import pytest
from support import Computed, Multithread, Serial

import chainer_ext

X, T = numpy.arange(60, dtype="f").reshape(30, 2), numpy.arange(30, dtype="i")


@pytest.mark.parametrize("columns", [(X, T), (X, T.tolist()), (X,)])
def test_a_tuple_of_a_few_equally_long_arrays_is_unclear(make, columns):
    with pytest.raises(ValueError, match=r"TupleDataset\(\*dataset\).*list\(dataset\)"):
        make(columns, 20)


@pytest.mark.parametrize("kind", [Serial, chainer.iterators.SerialIterator])
def test_an_evaluator_over_an_iterator_that_repeats(kind):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Chainer only warns.
        evaluator = chainer_ext.Evaluator(kind(X, 20), chainer.Link(), eval_func=len)
    for call in evaluator, lambda: evaluator.initialize(None):
        with pytest.raises(ValueError, match="give it repeat=False"):
            call()


def test_the_bootstrap_takes_chainers_datasets_for_their_columns():
    def item(features, labels=None):
        return chainer_ext.BootstrapDataset(features, labels, 3, 8, 4)[0]

    pairs = chainer.datasets.TupleDataset(list(X), T)
    numpy.testing.assert_equal(item(pairs), item(X, T))
    numpy.testing.assert_equal(item(chainer.datasets.DictDataset(x=X)), item({"x": X}))
    part = chainer.datasets.split_dataset(pairs, 10, T[::-1])[1]
    numpy.testing.assert_equal(item(part), item(X[19::-1], T[19::-1]))


def test_the_hint_for_num_workers_says_what_0_is():
    with pytest.raises(TypeError, match="num_workers=0, use SerialIterator"):
        Serial(X, 4, num_workers=0)


def test_a_stall_is_reported_at_the_users_line():
    slow = Computed(1, lambda _: time.sleep(0.3))
    with Multithread(slow, 1, repeat=False, dataset_timeout=0.1) as batches:
        with pytest.warns(match="still waiting") as caught:
            batches.next()
    assert caught[0].filename == __file__
