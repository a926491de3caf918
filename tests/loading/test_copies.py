"""An example that user code computes is copied as it is read, whatever the code does next."""

import dataclasses
import types

import chainer
import numpy
import pytest
from support import Computed, Serial, assert_same, flat

import chainer_ext


@dataclasses.dataclass
class Box:
    values: numpy.ndarray


WRAPPERS = {
    "bare": (lambda x: x, lambda x: x),
    "tuple": (lambda x: (x, 0), lambda e: e[0]),
    "nested": (lambda x: {"a": [(x,)]}, lambda e: e["a"][0][0]),
    "dataclass": (Box, lambda e: e.values),
    "namespace": (lambda x: types.SimpleNamespace(values=x), lambda e: e.values),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize(
    "kind", [Serial, chainer_ext.MultithreadIterator, chainer_ext.MultiprocessIterator]
)
def test_rows_of_a_block_cache_keep_their_values(kind, wrapper):
    wrap, unwrap = WRAPPERS[wrapper]
    block = numpy.zeros((10, 2))

    def read(i):
        block[:] = numpy.arange(10)[:, None] + i // 10 * 10
        return wrap(block[i % 10])

    with kind(Computed(100, read), 25, shuffle=False) as iterator:
        assert [unwrap(example)[0] for example in flat(iterator, 4)] == list(range(100))


def test_a_read_only_table_and_an_object_of_the_users_are_passed_on():
    table, tokenizer = numpy.zeros((99, 99)), object()
    table.flags.writeable = False
    for example in Serial(Computed(9, lambda i: (i, table, tokenizer)), 9).next():
        assert example[1] is table and example[2] is tokenizer


@pytest.mark.parametrize("converter", [None, chainer_ext.concat_examples])
@pytest.mark.parametrize("is_computed", [False, True])
def test_chainers_converter_takes_our_batches_and_returns_new_memory(make, converter, is_computed):
    rows = chainer.datasets.TupleDataset(numpy.arange(12, dtype="f").reshape(6, 2), numpy.arange(6))
    dataset = Computed(6, rows.__getitem__) if is_computed else rows
    batch = make(dataset, 4, shuffle=False, converter=converter).next()
    expected = chainer.dataset.concat_examples(rows[:4])
    first = chainer.dataset.concat_examples(batch)
    assert_same(first, expected)
    first[0][:] = -1
    assert_same(chainer.dataset.concat_examples(batch, -1), expected)
