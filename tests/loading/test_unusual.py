"""Datasets and converters that do unusual things."""

import threading

import chainer
import numpy
import pytest
from support import KINDS, Computed, Multiprocess, Multithread, Serial, assert_same

import chainer_ext


def test_a_function_in_the_config_reaches_the_dataset(make):
    iterator = make(Computed(9, lambda i: chainer.config.augment(int(i))), 2, shuffle=False)
    for factor, expected in (10, [0, 10]), (100, [200, 300]):
        with chainer.using_config("augment", lambda x, factor=factor: x * factor):
            assert iterator.next() == expected


def test_a_setting_that_cannot_be_sent_is_named():
    with chainer.using_config("guard", threading.Lock()), chainer.using_config("train", False):
        with Multiprocess(
            Computed(2, lambda i: chainer.config.train), 1, n_processes=1
        ) as iterator:
            with pytest.warns(RuntimeWarning, match="config.guard cannot be sent"):
                assert iterator.next() == [False]


@pytest.mark.parametrize("kind", [Serial, Multithread])
@pytest.mark.parametrize("stream", [(i for i in range(9)), iter([1])])
def test_a_generator_behind_a_length_gets_a_warning(kind, stream):
    with pytest.warns(RuntimeWarning, match="stream is a generator.*pack"):
        kind(Computed(1, lambda i: next(stream)), 1)


def test_what_has_no_length_is_pointed_to_pack(make):
    with pytest.raises(TypeError, match=r"chainer_ext\.pack"):
        make((i for i in range(3)), 1)


def test_an_epoch_dataset_is_found_beside_long_lists_of_examples():
    class Counting(chainer_ext.EpochDataset):
        def __len__(self):
            return 1

    parts, rows = [Counting() for _ in range(3000)], [{"x": [1, 2]}] * 10**5
    dataset = chainer.datasets.ConcatenatedDataset(*[rows.copy() for _ in range(30)], *parts)
    Serial(dataset, 1, shuffle=False).set_epoch(2)
    assert {part.elapsed_epochs for part in parts} == {2}


@pytest.mark.parametrize("labels", ["f", "i"])
def test_a_slice_of_a_converted_list_keeps_its_fields(make, labels):
    dataset = chainer.datasets.TupleDataset(
        numpy.arange(4, dtype="f"), numpy.arange(4, dtype=labels)
    )
    converter = lambda rows: list(chainer_ext.concat_examples(rows))  # noqa: E731
    batch = make(dataset, 2, shuffle=False, converter=converter).next()
    assert [field.tolist() for field in batch[1:].arrays] == [[1], [1]]


def test_a_slice_of_a_square_column_of_sequences_keeps_its_rows(make):
    batch = make(list(numpy.eye(3)), 3, shuffle=False, converter=list).next()
    assert_same(batch[::2].arrays, list(numpy.eye(3)[::2]))


def test_an_evaluation_ends_no_epoch_of_what_is_trained_on(make):
    class Levels(chainer_ext.EpochDataset):
        ends = 0

        def __len__(self):
            return 2

        def get_example(self, i):
            return self.ends

        def on_epoch_end(self):
            self.ends += 1

    def evaluate():
        evaluation.reset()
        return list(evaluation)

    validation = Computed(2, int)
    validation.vocabulary_of = dataset = Levels()
    evaluation, training = make(validation, 2, repeat=False), KINDS["serial"](dataset, 2)
    assert [(evaluate(), evaluate(), training.next())[-1] for _ in range(2)] == [[0, 0], [1, 1]]
    del training
    evaluate()
    evaluate()
    assert dataset.ends == 3  # It was in the training's epoch 1, and has ended two since.


@pytest.mark.filterwarnings("ignore:example")
@pytest.mark.parametrize("options", [{}, {"n_threads": 2}, {"n_processes": 1}, {"shard": (0, 1)}])
def test_the_test_iterator_skips_where_the_training_one_replaces(options):
    dataset = chainer.datasets.TransformDataset(["0", "?", "2"], int)
    train, test = chainer_ext.make_iterators(
        dataset, dataset, 3, on_error="replace", seed=0, **options
    )
    with train, test:
        assert (len(train.next()), list(test)) == (3, [[0, 2]])
