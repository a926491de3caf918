"""What comes out of the workers is what the dataset returned, for as long as anyone holds it."""

import collections
import gc
import multiprocessing
import pickle
import threading

import chainer
import numpy
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from support import Computed, Multiprocess, Serial, assert_same, flat

import chainer_ext
from chainer_ext.loading import EpochKey, Loader, LoadOptions, Span, Task
from chainer_ext.loading.executors.processes import _child
from chainer_ext.loading.executors.processes._buffers import BufferWriter
from chainer_ext.loading.executors.processes._codec import decode
from chainer_ext.user_code.calling import Config
from chainer_ext.user_code.inspection import Layout, nests

Pair = collections.namedtuple("Pair", "a b")


class Tagged(numpy.ndarray):
    pass


def frozen(array):
    array = array.copy()
    array.flags.writeable = False
    return array


VARIANTS = [
    *[numpy.array] * 6,
    frozen,
    lambda a: a.T,
    lambda a: numpy.stack([a, a], -1)[..., 0],
    lambda a: numpy.broadcast_to(a, (700, *a.shape)),  # Large enough for shared memory.
    lambda a: numpy.broadcast_to(a, (700, *a.shape)).copy().T,
    lambda a: a.astype(object),
    lambda a: a.view(Tagged),
    lambda a: numpy.ma.array(a, mask=True),
]
dtypes = st.one_of(
    st.sampled_from(["f4", "i4", "u1", "f8", "?"]).map(numpy.dtype),
    arrays.scalar_dtypes(),
    arrays.unicode_string_dtypes(min_len=1, max_len=3, endianness="="),
    arrays.array_dtypes(max_size=2),
)
shapes = arrays.array_shapes(min_dims=0, max_dims=2, min_side=0, max_side=3)

# A "form" is a strategy for values that are alike, so that both stacking and its limits are hit.
leaf_forms = st.one_of(
    st.builds(
        lambda dtype, shape, variant: arrays.arrays(dtype, shape).map(variant),
        dtypes,
        shapes | st.just(arrays.array_shapes(min_dims=1, max_dims=1, max_side=3)),
        st.sampled_from(VARIANTS),
    ),
    st.sampled_from(["f2", "f4", "i1", "i4", "u8", "?", "c8"])
    .map(numpy.dtype)
    .map(arrays.from_dtype),
    st.sampled_from(
        [st.integers(), st.floats(), st.booleans(), st.text(max_size=2), st.none(), st.binary()]
    ),
)


def containers(inner):
    parts = st.lists(inner, min_size=0, max_size=3)
    return st.one_of(
        parts.map(lambda forms: st.tuples(*forms)),
        parts.map(lambda forms: st.fixed_dictionaries(dict(zip("xyz", forms)))),
        parts.map(lambda forms: st.tuples(*forms).map(list)),
        st.builds(lambda a, b: st.builds(Pair, a, b), inner, inner),
        st.builds(st.one_of, inner, inner),
    )


forms = containers(leaf_forms) | st.recursive(leaf_forms, containers, max_leaves=4)


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except Exception as error:
        return type(error)


def with_padded_lists(examples):
    layout = Layout.of(examples[0])
    columns = layout.columns(examples)
    for number, column in enumerate(columns or ()):
        if all(map(nests.is_number_list, column)):
            width, zero = max(map(len, column)), [type(x)(0) for row in column for x in row][:1]
            columns[number] = [row + zero * (width - len(row)) for row in column]
    return list(layout.rows(columns)) if columns else examples


def through_a_worker(dataset):
    with Multiprocess(dataset, len(dataset), False, False, n_processes=1) as iterator:
        return iterator.next()


def through_the_codec(dataset):
    """What a worker and the trainer do with a batch, without the cost of a process."""
    task, buffer = Task([Span(EpochKey(0), 0, numpy.arange(len(dataset)))], False), BufferWriter()
    loader = Loader(dataset, LoadOptions(None, 0, False), False)
    encoded = _child._run(loader, task, pickle.dumps(Config.current()), buffer)
    return decode(encoded, numpy.frombuffer(buffer._memory, "u1")).batch


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("send", "count"), [(through_a_worker, 40), (through_the_codec, 400)])
def test_any_examples_arrive_unchanged_and_convert_as_in_stock(send, count):
    @settings(max_examples=count)
    @given(forms.flatmap(lambda x: st.lists(x, min_size=1, max_size=4)), st.sampled_from([None, 0]))
    def check(examples, padding):
        batch = send(Computed(len(examples), examples.__getitem__))
        converted = outcome(chainer_ext.concat_examples, batch, None, padding)
        assert_same(list(batch), examples)
        expected = outcome(chainer.dataset.concat_examples, examples, None, padding)
        if expected is ValueError and padding == 0:  # Chainer cannot pad lists of numbers.
            expected = outcome(
                chainer.dataset.concat_examples, with_padded_lists(examples), None, 0
            )
        assert_same(converted, expected)

    check()


def tagged(i):
    array = numpy.full(2000, i).view(Tagged)
    array.unit = "metres"
    return array


BIG = numpy.arange(3000.0)
CASES = {
    "bare": lambda i: BIG + i,
    "dict": lambda i: {"x": BIG + i, "t": i},
    "nested": lambda i: ([BIG + i, {"y": BIG[::2]}], "name"),
    "growing": lambda i: numpy.full(100 * 100 ** (i // 4), i),
    "object": lambda i: numpy.array([BIG, None, i], object),
    "masked": lambda i: numpy.ma.array(BIG, mask=i == BIG % 7, fill_value=i),
    "read-only": lambda i: frozen(BIG),
    "big-endian": lambda i: (BIG + i).astype(">f4"),
    "dates": lambda i: BIG.astype("M8[s]"),
    "subclass": tagged,
    "one of another dtype": lambda i: (BIG.astype("f" if i == 3 else "d"), i),
    "one that would broadcast": lambda i: (BIG[:1] if i == 3 else BIG, i),
    "one of another scalar type": lambda i: (BIG, numpy.int8(i) if i == 3 else numpy.int64(i)),
    "one with more fields": lambda i: (BIG, i, i)[: 2 + (i == 3)],
    "one with other keys": lambda i: dict.fromkeys("ab"[:: -1 if i == 3 else 1], BIG),
    "long text": lambda i: [str(i) * 100000, int(i)],
}


@pytest.mark.parametrize("case", CASES)
def test_examples_arrive_as_they_were(case):
    with Multiprocess(Computed(12, CASES[case]), 2, shuffle=False, n_processes=2) as iterator:
        examples = flat(iterator, 12)
    assert_same(examples, [CASES[case](i) for i in numpy.arange(24) % 12])
    for example in examples:
        if isinstance(example, numpy.ndarray):
            assert example.flags.writeable
            assert getattr(example, "unit", None) == ("metres" if case == "subclass" else None)


@pytest.mark.parametrize("converter", [None, list])
@pytest.mark.parametrize("batch_size", [1, 4])
@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: (x, 0), lambda x: [{"x": x[: x[0] + 1]}]])
def test_a_dataset_that_refills_one_buffer_in_workers(wrap, batch_size, converter):
    buffer = numpy.zeros(2000, int)

    def example(i):
        buffer[:] = i
        return wrap(buffer)

    with Multiprocess(Computed(8, example), batch_size, False, False, 2, converter=converter) as it:
        examples = [x for batch in list(it) for x in (batch.arrays if converter else batch)]
    assert_same(examples, [wrap(numpy.full(2000, i)) for i in range(8)])


def test_the_serial_iterator_serves_a_lists_own_objects():
    examples = [{"x": numpy.zeros(2)} for _ in range(4)]
    served = flat(Serial(examples, 2, shuffle=False), 2)
    assert list(map(id, served)) == list(map(id, examples))


def shared_bytes():
    return sum(m.size for m in psutil.Process().memory_maps() if m.path.startswith("/dev/shm"))


def footprint():
    gc.collect()
    return psutil.Process().num_fds(), threading.active_count(), shared_bytes()


@pytest.mark.parametrize("case", ["bare", "dict", "nested"])
def test_large_arrays_travel_in_shared_memory(case):
    before = footprint()[2]
    with Multiprocess(Computed(12, CASES[case]), 4, n_processes=1) as iterator:
        batch = iterator.next()
    assert shared_bytes() - before >= 4 * BIG.nbytes
    del batch
    assert shared_bytes() == before


def test_3000_batches_can_be_kept():
    before = footprint()
    dataset = Computed(6000, lambda i: (numpy.full(600, i), i))
    with Multiprocess(dataset, 2, shuffle=False, n_processes=2) as iterator:
        kept = [iterator.next() if i % 2 else iterator.next()[1][0][5:] for i in range(3000)]
        descriptors, threads, _ = footprint()
    assert descriptors - before[0] <= 8 + 16  # Four a worker, and one a slab.
    assert threads == before[1]
    for i, item in enumerate(kept):
        assert set(item[1][0] if i % 2 else item) == {2 * i + 1}


def test_500_resets_keep_the_same_workers():
    with Multiprocess(Computed(40, CASES["bare"]), 2, shuffle=False, n_processes=2) as iterator:
        iterator.next()
        before, workers = footprint(), set(multiprocessing.active_children())
        for i in range(500):
            iterator.reset()
            assert [x[0] for x in flat(iterator, 1 + i % 3)] == list(range(2 + 2 * (i % 3)))
        descriptors, threads, _ = footprint()
        assert set(multiprocessing.active_children()) == workers
    assert descriptors - before[0] <= 16
    assert threads == before[1]


def test_memory_in_flight_is_bounded_with_many_workers(monkeypatch):
    size = 2**20
    monkeypatch.setattr("chainer_ext.loading.executors.processes._executor._BUDGET", 5 * size)
    with Multiprocess(Computed(99, lambda i: numpy.zeros(size, "u1")), 1, n_processes=64) as it:
        for _ in range(12):
            it.next()
        assert len(multiprocessing.active_children()) <= 9
        assert shared_bytes() <= (2 * 5 + 8) * size
