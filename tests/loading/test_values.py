"""A batch holds what ``dataset[i]`` gave when it was loaded, and keeps it."""

import collections
import dataclasses
import multiprocessing
import random
import threading
import time
import warnings

import chainer
import numpy
import pytest
from chainer import datasets
from support import Computed, Multiprocess, Serial, flat, load, save, take

import chainer_ext
from chainer_ext import concat_examples


class Scrambled(chainer_ext.EpochDataset):
    def __init__(self, wrap):
        super().__init__(seed=0)
        self.rows, self.wrap = numpy.arange(6.0)[:, None], wrap

    def __len__(self):
        return 6

    def get_example(self, i):
        return self.wrap(self.rows[i]), float(self.rows[i, 0])

    def on_epoch_end(self):
        numpy.random.shuffle(self.rows)


@dataclasses.dataclass
class Boxed:
    value: numpy.ndarray


@pytest.mark.parametrize("converter", [None, list])
def test_held_batches_survive_a_hook_that_permutes_in_place(make, converter):
    iterator = make(Scrambled(lambda x: x), 4, converter=converter)
    batches = [iterator.next() for _ in range(6)]
    rows = [row for batch in batches for row in (batch.arrays if converter else batch)]
    assert [x[0] for x, _ in rows] == [label for _, label in rows]


def one_thread(make, *args, **options):
    iterator = make(*args, **options)
    iterator.n_threads = 1
    return iterator


def test_getitems_must_give_examples_and_not_columns(make):
    class ByColumn(Computed):
        def __getitems__(self, indices):
            return {"x": indices, "t": indices}

    with pytest.raises(TypeError, match="list of examples"):
        make(ByColumn(4, None), 2).next()


@pytest.mark.parametrize("wrap", [lambda x: x, list, lambda x: [Boxed(row) for row in x]])
def test_a_converter_in_a_worker_cannot_write_into_the_dataset(wrap):
    def spoil(batch):
        rows = [getattr(row, "value", row) for row in batch]
        return [row.__iadd__(1)[0] for row in rows]

    with Multiprocess(wrap(numpy.zeros((2, 3))), 2, n_processes=1, converter=spoil) as iterator:
        assert [iterator.next().arrays for _ in range(3)] == [[1, 1]] * 3


def test_a_forked_child_and_the_trainer_each_keep_their_batch():
    ours, theirs = multiprocessing.Pipe()

    def child(rows):
        theirs.recv()
        theirs.send([int(row[0]) for row in rows])
        rows[0][0] = -5

    with Multiprocess(Computed(99, lambda i: numpy.full(999, i)), 3, shuffle=False) as iterator:
        dropped, kept = iterator.next(), iterator.next()
        process = multiprocessing.Process(target=child, args=(kept + dropped,))
        process.start()
        del dropped
        kept[1][0] = -1
        assert [row[0] for row in flat(iterator, 20)] == list(range(6, 66))
        ours.send(None)
        assert ours.recv() == [3, 4, 5, 0, 1, 2]
        process.join()
    assert [row[0] for row in kept] == [3, -1, 5]


class Bulk(Computed):
    def __getitems__(self, indices):
        return [-1] * len(indices)


@pytest.mark.parametrize(
    "members", [{"get_example": int}, {"__getitem__": int}, {"__getitems__": None}]
)
def test_an_inherited_getitems_does_not_hide_a_subclasss_reading(make, members):
    dataset = type("Child", (Bulk,), members)(3, int)
    assert make(dataset, 3, shuffle=False).next() == [0, 1, 2]


def test_a_method_set_on_the_object_is_used(make):
    for dataset in Bulk(3, None), datasets.SubDataset(numpy.zeros(3), 0, 3):
        dataset.get_example = int
        assert make(dataset, 3, shuffle=False).next() == [0, 1, 2]


@pytest.mark.parametrize("converter", [None, concat_examples])
def test_edits_to_a_split_count_at_once(converter):
    order, pairs = [0, 1, 2, 3], datasets.DictDataset(x=numpy.arange(4))
    split = datasets.SubDataset(pairs, 0, 2, order)
    iterator = Serial(split, 2, shuffle=False, converter=converter)
    edits = [
        order.reverse,
        lambda: vars(split).update(_start=1, _finish=3),
        lambda: pairs._datasets.update(x=numpy.arange(4) * 9),
        lambda: vars(split).update(_order=None),
    ]
    for edit in edits:
        edit()
        assert concat_examples(iterator.next())["x"].tolist() == [row["x"] for row in split[:]]


class Resizing(chainer_ext.EpochDataset):
    def __len__(self):
        return self.sizes[0]

    def get_example(self, i):
        return len(self), i

    def on_epoch_end(self):
        self.sizes = self.sizes[1:] + self.sizes[:1]

    sizes = (5, 9, 2, 7)


@pytest.mark.parametrize("sampler", [None, chainer_ext.BufferShuffleOrderSampler(3)])
@pytest.mark.parametrize("batch_size", [1, 4, 12])
def test_a_dataset_may_change_its_length_in_on_epoch_end(make, batch_size, sampler):
    iterator = make(Resizing(), batch_size, order_sampler=sampler)
    served = flat(iterator, 12 // batch_size)
    resumed = load(save(iterator), make(Resizing(), batch_size, order_sampler=sampler))
    served += flat(resumed, 12 // batch_size)
    assert [size for size, _ in served[:23]] == [n for n in Resizing.sizes for _ in range(n)]
    assert len(set(served[:23])) == 23
    assert served[12:] == flat(iterator, 12 // batch_size)


def test_a_snapshot_refused_after_the_hooks_were_replayed_changes_nothing():
    iterator, other = Serial(Resizing(), 5), Resizing()
    iterator.next()
    other.sizes = (5, 6)
    with pytest.raises(ValueError, match=r"of 9 .* has 6"):
        load(save(iterator), Serial(other, 5))
    assert (other.sizes, other.elapsed_epochs) == ((5, 6), 0)


def test_a_batch_of_two_epochs_shapes_names_last_batch(make):
    class Growing(Resizing):
        def get_example(self, i):
            return numpy.zeros(len(self))

    with pytest.raises(ValueError, match=r"\(5,\).*\(9,\).*padding.*last_batch"):
        make(Growing(), 6, converter=concat_examples).next()


# What user code sees


def test_user_code_sees_the_trainers_config_and_cannot_change_it(make, monkeypatch):
    def example(i):
        seen = chainer.config.train, chainer.get_dtype().name
        chainer.config.debug = True
        return seen

    iterator = make(Computed(9, example), 1)
    assert iterator.next() == [(True, "float32")]
    monkeypatch.setattr(chainer.global_config, "dtype", numpy.dtype("f2"))
    with chainer.using_config("train", False):
        assert iterator.next() == [(False, "float16")]
    assert iterator.next() == [(True, "float16")]
    assert not chainer.config.debug


@pytest.mark.skipif(not hasattr(numpy.random, "set_bit_generator"), reason="needs NumPy 1.24")
def test_workers_follow_the_trainers_bit_generator_and_config(start_method):
    dataset = Computed(4, lambda i: (numpy.random.randn(), chainer.config.train))
    options = {"seed": 0, "n_processes": 1, "start_method": start_method}
    twister, serial = numpy.random.get_bit_generator(), Serial(dataset, 3, seed=0)
    with Multiprocess(dataset, 3, **options) as iterator, chainer.using_config("train", False):
        assert iterator.next() == serial.next()
        numpy.random.set_bit_generator(numpy.random.Philox())
        try:
            assert take(iterator, 2) == take(serial, 2)
        finally:
            numpy.random.set_bit_generator(twister)


@pytest.mark.parametrize("name", ["torch", "cv2"])
def test_other_libraries_global_generators_are_seeded(name):
    library = pytest.importorskip(name)
    draw = {
        "torch": lambda i: float(library.rand((), dtype=library.double)),
        "cv2": lambda i: float(library.randu(numpy.zeros(1), 0, 1).item()),
    }[name]
    with Multiprocess(Computed(9, draw), 2, seed=0, n_processes=2, maxtasksperchild=4) as iterator:
        draws = flat(iterator, 12)
    assert draws == flat(Serial(Computed(9, draw), 2, seed=0), 12)
    assert len(set(draws)) == 24


def test_the_trainers_torch_generator_is_restored():
    torch = pytest.importorskip("torch")
    torch.manual_seed(1)
    Serial(Computed(2, lambda i: torch.randn(3)), 2).next()
    assert torch.equal(torch.randn(3), torch.randn(3, generator=torch.Generator().manual_seed(1)))


def test_a_library_that_a_spawned_worker_imports_late_is_seeded_too():
    pytest.importorskip("cv2")
    dataset = Computed(2, lambda i: __import__("cv2").randu(numpy.zeros(1), 0, 1).item())
    with Multiprocess(dataset, 1, seed=0, n_processes=1, start_method="spawn") as iterator:
        assert take(iterator, 2) == take(Serial(dataset, 1, seed=0), 2)


@pytest.mark.gpu
def test_cupys_generator_is_seeded_and_the_trainers_is_kept():
    import cupy

    before = cupy.random.get_random_state()
    dataset = Computed(4, lambda i: float(cupy.random.rand()))
    draws = flat(Serial(dataset, 2, seed=0), 4)
    assert draws == flat(Serial(dataset, 2, seed=0), 4)
    assert len(set(draws)) == 8
    assert cupy.random.get_random_state() is before


def test_the_global_generators_get_no_warning():
    draws = numpy.random.rand, random.random, numpy.random, random.SystemRandom()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert Serial(Computed(3, lambda i: len(draws)), 1).next() == [4]


def test_prepare_epoch_runs_once_and_blocks_no_other_dataset():
    calls = []

    class Slow(Resizing):
        def prepare_epoch(self, epoch):
            calls.append(self)
            if self is outer:
                helper = threading.Thread(target=lambda: inner.epoch_state, daemon=True)
                helper.start()
                helper.join(9)
            return time.sleep(0.05)

    inner, outer = Slow(), Slow()
    threads = [threading.Thread(target=lambda: outer.epoch_state) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(5)
    assert calls == [outer, inner]
    assert not any(thread.is_alive() for thread in threads)


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


def test_objects_that_only_share_a_table_are_served_as_they_are():
    table = numpy.zeros(2)
    objects = [Slotted(table) for _ in range(4)]
    assert Serial(Computed(4, objects.__getitem__), 4, shuffle=False).next() == objects


class Frozen(dict):
    def __setitem__(self, key, value):
        raise TypeError("frozen")

    update = __setitem__

    def __reduce__(self):
        return Frozen, (dict(self),)


def tree(i):
    root = {"a": i + 1, "children": []}
    root["children"].append({"parent": root})
    return root


@pytest.mark.parametrize("converter", [None, list])
@pytest.mark.parametrize(
    "example",
    [tree, lambda i: collections.Counter(a=i + 1), lambda i: Frozen(a=i + 1, x=numpy.zeros(2))],
)
def test_an_example_may_be_any_dict_and_may_hold_itself(make, example, converter):
    batches = list(make(Computed(6, example), 3, False, False, converter=converter))
    rows = [row for batch in batches for row in (batch.arrays if converter else batch)]
    assert [(type(row), row["a"]) for row in rows] == [(type(example(0)), i + 1) for i in range(6)]


def test_a_counter_in_a_whole_batch_keeps_its_counts():
    assert chainer_ext.unwrap_batch([collections.Counter(a=2)], -1) == {"a": 2}


def test_sparse_tensors_are_examples_like_any_other(make):
    rows = pytest.importorskip("torch").eye(4)
    with make(Computed(4, lambda i: rows[i].to_sparse()), 4, shuffle=False) as iterator:
        assert [int(row.to_dense().argmax()) for row in iterator.next()] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "odd",
    [
        (numpy.ones(3, "f"), 1),
        (numpy.ones(2, "d"), 1),
        (numpy.ones(2, "f"), 1.5),
        (numpy.ones(2, "f"), 1, 2),
        [numpy.ones(2, "f"), 1],
        (None, 1),
    ],
)
def test_an_odd_example_among_labelled_arrays_comes_from_a_worker_as_it_was(odd):
    rows = [(numpy.full(2, i, "f"), i) for i in range(5)]
    rows.insert(3, odd)
    with Multiprocess(Computed(6, rows.__getitem__), 6, shuffle=False, n_processes=1) as iterator:
        assert repr(list(iterator.next())) == repr(rows)


@pytest.mark.parametrize("dtype", ["?", ">i4", "f2", "c8", "M8[s]", "U3"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_threads_copy_a_refilled_array_of_any_dtype_and_order(dtype, order):
    values = (numpy.arange(2 * 28 * 28).reshape(2, 28, 28) % 3).astype(dtype)
    buffer = numpy.empty((28, 28), dtype, order)

    def refill(index):
        buffer[...] = values[index]
        return buffer

    dataset = chainer.datasets.TransformDataset(range(2), refill)
    with chainer_ext.MultithreadIterator(dataset, 2, False, False, n_threads=1) as iterator:
        rows = iterator.next()
    for row, expected in zip(rows, values):
        assert row.dtype == expected.dtype and numpy.array_equal(row, expected)
        assert row.flags.writeable and row.strides == buffer.strides
