"""A batch holds the dataset's own objects, unless the dataset refills its memory."""

import collections
import functools
import time
import tracemalloc

import chainer
import numpy
import pytest
from support import Computed, Multiprocess, Multithread, Serial, assert_same, flat, load, save

import chainer_ext

Row = collections.namedtuple("Row", "values label")
WRAPPERS = {
    "bare": (lambda x: x, lambda x: x),
    "tuple": (lambda x: (x, 0), lambda e: e[0]),
    "list": (lambda x: [0, x], lambda e: e[1]),
    "dict": (lambda x: collections.OrderedDict(a=x), lambda e: e["a"]),
    "named": (lambda x: Row(x, 0), lambda e: e.values),
}
#: With several threads, a dataset that refills its memory races with itself.
each_class = pytest.mark.parametrize(
    "kind",
    [Serial, Multithread, functools.partial(Multiprocess, n_processes=2)],
    ids=["serial", "thread", "processes"],
)


def blocks(size, wrap=lambda x: x):
    block = numpy.zeros((size, 2))

    def read(i):
        block[:] = numpy.arange(size)[:, None] + i // size * size
        return wrap(block[i % size])

    return Computed(100, read)


def as_served(iterator, count, unwrap=lambda x: x):
    """The first value of each example, read a moment after its batch is served."""
    values = []
    for _ in range(count):
        batch = iterator.next()
        time.sleep(0.002)
        values += [unwrap(example)[0] for example in getattr(batch, "arrays", batch)]
    return values


@each_class
@pytest.mark.parametrize("size", [1, 10])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_refilled_buffer_or_block_gives_the_right_rows(kind, size, wrapper):
    wrap, unwrap = WRAPPERS[wrapper]
    with kind(blocks(size, wrap), 25, shuffle=False) as iterator:
        assert [unwrap(example)[0] for example in flat(iterator, 4)] == list(range(100))


@each_class
@pytest.mark.parametrize(("size", "batch_size"), [(1, 1), (10, 10), (1, 4), (6, 4)])
def test_loading_ahead_refills_no_batch_that_is_being_used(kind, size, batch_size):
    with kind(blocks(size), batch_size, shuffle=False) as iterator:
        assert as_served(iterator, 20 // batch_size) == list(range(20))


@each_class
def test_a_converter_gets_the_right_rows(kind):
    with kind(blocks(1), 5, shuffle=False, converter=numpy.stack) as iterator:
        assert as_served(iterator, 4) == list(range(20))


@each_class
def test_getitems_may_reuse_its_buffer(kind):
    class Reusing(Computed):
        buffer = numpy.zeros((4, 1))

        def __getitems__(self, indices):
            self.buffer[: len(indices), 0] = indices
            return list(self.buffer[: len(indices)])

    with kind(Reusing(9, None), 4, shuffle=False) as iterator:
        assert as_served(iterator, 9) == list(range(9)) * 4


def test_a_refilled_dict_and_a_refilled_tensor():
    torch = pytest.importorskip("torch")
    record, tensor = {}, torch.zeros(2)
    records = Computed(8, lambda i: record.update(id=int(i)) or record)
    assert Serial(records, 4, shuffle=False).next() == [{"id": i} for i in range(4)]
    tensors = Serial(Computed(8, lambda i: tensor.fill_(i)), 4, shuffle=False).next()
    assert [float(each[0]) for each in tensors] == [0, 1, 2, 3]


def test_a_snapshot_remembers_the_refill_so_no_draw_is_made_twice():
    def dataset():
        generator, buffer = numpy.random.RandomState(0), numpy.zeros(1)
        return Computed(40, lambda _: buffer.fill(generator.rand()) or buffer)

    first = Serial(dataset(), 4)
    first.next()
    resumed = load(save(first), Serial(dataset(), 4))
    assert as_served(resumed, 3) == as_served(first, 3)


@pytest.mark.parametrize("kind", [Serial, Multithread])
def test_objects_are_passed_on_and_a_shared_table_is_not_copied(kind):
    table, tokens = numpy.zeros((2000, 2000)), [{"word": "a"}]
    tracemalloc.start()
    try:
        with kind(Computed(99, lambda i: (i, table, tokens)), 9) as iterator:
            assert all(x[1] is table and x[2] is tokens for x in flat(iterator, 3))
        assert tracemalloc.get_traced_memory()[1] < table.nbytes / 4
    finally:
        tracemalloc.stop()


def test_a_variable_in_an_example_gets_its_gradient():
    codes = [chainer.Variable(numpy.ones(2, "f")) for _ in range(4)]
    chainer.functions.sum(
        chainer.functions.stack(Serial(Computed(4, codes.__getitem__), 4).next())
    ).backward()
    assert all(code.grad is not None for code in codes)


def test_a_converter_in_a_worker_writes_into_copies():
    sentences = [[1], [2]]

    def end_each(batch):
        for example in batch:
            example["tokens"].append(0)
        return [example["tokens"] for example in batch]

    dataset = Computed(2, lambda i: {"tokens": sentences[i]})
    with Multiprocess(dataset, 2, shuffle=False, n_processes=1, converter=end_each) as iterator:
        assert [iterator.next().arrays for _ in range(3)] == [[[1, 0], [2, 0]]] * 3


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
