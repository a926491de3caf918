"""A part of an EpochDataset that is evaluated while another is trained on."""

import inspect

import chainer
import numpy
from support import Serial, flat

import chainer_ext


class Staged(chainer_ext.EpochDataset):
    def __len__(self):
        return 12

    def get_example(self, i):
        return self.elapsed_epochs, numpy.random.rand()


def test_it_is_in_the_epoch_of_the_training_with_new_draws_in_each_pass(make):
    train_part, test_part = chainer.datasets.split_dataset(Staged(), 8)
    draws = []
    with Serial(train_part, 2) as train, make(test_part, 4, repeat=False, shuffle=False) as test:
        for _ in range(6):
            flat(train, 1)
            test.reset()
            epochs, drawn = zip(*flat(test, 1))
            assert set(epochs) == {train.epoch}
            draws += drawn
        assert chainer_ext.predict(lambda epoch, _: epoch, test).tolist() == [1] * 4
    assert len(set(draws)) == 24


def test_an_epoch_that_the_script_has_set_stays():
    train_part, test_part = chainer.datasets.split_dataset(Staged(), 8)
    train, test = Serial(train_part, 8), Serial(test_part, 4, repeat=False)
    test.set_epoch(5)
    flat(train, 2)
    assert flat(test, 1)[0][0] == 5


def test_help_shows_the_arguments():
    assert list(inspect.signature(chainer_ext.EpochDataset).parameters) == [
        "elapsed_epochs",
        "seed",
    ]
