import copy
import functools
import pickle
import random
import re
import warnings
from importlib import util

import chainer
import numpy
import pytest
from chainer import datasets
from chainer.dataset import tabular
from support import Computed, Serial, assert_same

from chainer_ext import concat_examples, unwrap_batch
from chainer_ext.data.batches._devices import _has_gpu

X = numpy.arange(10 * 600, dtype="f").reshape(10, 20, 30)
T = numpy.arange(10, dtype="i")
ORDER = [3, 1, 4, 0, 5, 9, 2, 6, 8, 7]


class Doubled(datasets.TupleDataset):
    def __getitem__(self, i):
        return super().__getitem__(i) * 2


TABLE = tabular.from_data({"x": X, "t": T})
DATASETS = {
    "array": X,
    "vector": T,
    "strided": datasets.TupleDataset(X[:, ::2], T[::-1]),
    "tuple": datasets.TupleDataset(X, T),
    "dict": datasets.DictDataset(x=X, t=T),
    "sub": datasets.SubDataset(datasets.TupleDataset(X, T), 2, 9, ORDER),
    "sub of sub": datasets.SubDataset(datasets.SubDataset(X, 1, 9, numpy.array(ORDER)), 1, 7),
    "sub column": datasets.TupleDataset(datasets.SubDataset(X, 0, 10, ORDER), T),
    "joined": datasets.ConcatenatedDataset(
        *(datasets.TupleDataset(X[s], T[s]) for s in numpy.s_[4:, :0, :4])
    ),
    "sub of joined": datasets.SubDataset(datasets.ConcatenatedDataset(X[5:], X[:5]), 0, 10, ORDER),
    "joined unlike": datasets.ConcatenatedDataset(T[:4], X[4:, 0, 0]),
    "nested": datasets.TupleDataset(datasets.TupleDataset(T, T), T),
    "list column": datasets.TupleDataset(X, T.tolist()),
    "big-endian": datasets.TupleDataset(X.astype(">f4"), T.astype(">i4")),
    "subclass": Doubled(X, T),
    "tabular": TABLE,
    "tabular tuple": TABLE.astuple().with_converter(None),
    "tabular slice": TABLE.slice[::-2, ("t", "x")].slice[[0, 3, 2, -1]],
    "tabular column": TABLE.slice[1:, "x"],
    "tabular transform": TABLE.transform(("y",), lambda x, t: (x + t,)),
    "computed": Computed(10, lambda i: (X[i] + 1, T[i], int(i), float(i / 2))),
}


@pytest.mark.parametrize("on_iterator", [False, True])
@pytest.mark.parametrize("name", DATASETS)
def test_rows_and_arrays_are_stocks(make, name, on_iterator):
    options = {"converter": concat_examples} if on_iterator else {}
    ours = make(DATASETS[name], 3, shuffle=False, **options)
    stock = chainer.iterators.SerialIterator(DATASETS[name], 3, shuffle=False)
    for _ in range(5):
        batch, rows = ours.next(), stock.next()
        assert_same(concat_examples(batch), chainer.dataset.concat_examples(rows))
        if not on_iterator:
            assert isinstance(batch, list)
            assert_same(list(batch), rows)


def test_memmaps(make, tmp_path):
    numpy.save(tmp_path / "x.npy", X)
    dataset = datasets.TupleDataset(numpy.load(tmp_path / "x.npy", mmap_mode="r"), T)
    assert_same(concat_examples(make(dataset, 3, shuffle=False).next()), (X[:3], T[:3]))


@pytest.mark.parametrize("name", ["tuple", "dict", "sub", "joined", "tabular slice"])
def test_array_backed_datasets_are_not_read_row_by_row(name, monkeypatch):
    iterator = Serial(DATASETS[name], 3)
    monkeypatch.setattr(chainer.dataset, "concat_examples", lambda *_: 1 / 0)
    monkeypatch.setattr(type(DATASETS[name]), "__getitem__", None)
    assert len(concat_examples(iterator.next())) == 2


def reshape(batch, key):
    for row in batch:
        row[key].resize(600)


def retype(batch, key):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        for row in reversed(batch):
            row[key].dtype = "i4"


def assign_field(batch, key):
    if key == "x":
        batch[1]["t"] = numpy.int32(-1)
    else:
        batch[1] = (batch[1][0], numpy.int32(-1))


def rename_field(batch, key):
    for row in batch if key == "x" else ():
        row["label"] = row.pop("t")


EDITS = {
    "sort": lambda batch, key: batch.sort(key=lambda row: -row[key].sum()),
    "reverse": lambda batch, key: list.reverse(batch),
    "shuffle": lambda batch, key: random.Random(0).shuffle(batch),
    "pop": lambda batch, key: batch.pop(),
    "append": lambda batch, key: batch.append(batch[0]),
    "repeat": lambda batch, key: batch.__imul__(2),
    "write": lambda batch, key: batch[2][key].fill(-1),
    "reshape": reshape,
    "retype": retype,
    "assign a field": assign_field,
    "rename a field": rename_field,
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("backed", [False, True])
@pytest.mark.parametrize("key", [0, "x"])
def test_an_edited_batch_converts_as_edited(make, key, backed, edit):
    def dataset():
        x = X.copy()
        arrays = datasets.TupleDataset(x, T) if key == 0 else datasets.DictDataset(x=x, t=T)
        return arrays if backed else Computed(10, arrays.__getitem__)

    batch, plain = make(dataset(), 4, shuffle=False).next(), dataset()[:4]
    EDITS[edit](batch, key)
    EDITS[edit](plain, key)
    assert_same(concat_examples(batch), chainer.dataset.concat_examples(plain))


@pytest.mark.parametrize("name", ["tuple", "computed"])
def test_results_alias_neither_each_other_nor_the_dataset(make, name):
    batch = make(DATASETS[name], 4, shuffle=False).next()
    first, second = concat_examples(batch), concat_examples(batch)
    for a, b, column in zip(first, second, (X, T)):
        assert not numpy.shares_memory(a, b)
        assert not numpy.shares_memory(a, column)


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_batch_can_be_copied(make, duplicate):
    batch = make(DATASETS["tuple"], 4, shuffle=False).next()
    assert_same(concat_examples(duplicate(batch)), (X[:4], T[:4]))


@pytest.mark.parametrize("size", [10, 10_000])
def test_a_gather_counts_from_the_end_but_does_not_wrap(make, size):
    def gathered(order):
        dataset = datasets.SubDataset(numpy.arange(size), 0, size, order)
        return make(dataset, size, shuffle=False, converter=concat_examples).next().arrays

    assert_same(gathered(numpy.arange(size) - size), numpy.arange(size))
    for offset in (1, -size - 1):
        with pytest.raises(IndexError, match="out of bounds"):
            gathered(numpy.arange(size) + offset)


def test_an_empty_batch():
    with pytest.raises(ValueError, match="empty"):
        concat_examples([])


def test_a_converted_batch_is_sliced_by_rows():
    def converter(rows):
        x, t = concat_examples(rows)
        return {"x": x, "ragged": list(x), "pair": [t, t], "scale": 2}

    part = Serial(DATASETS["tuple"], 5, shuffle=False, converter=converter).next()[1::2]
    assert len(part) == 2
    expected = {"x": X[1:5:2], "ragged": [X[1], X[3]], "pair": [T[1:5:2]] * 2, "scale": 2}
    assert_same(part.arrays, expected)


def test_a_converted_batch_refuses_what_would_be_wrong():
    batch = Serial(X, 5, converter=lambda rows: numpy.stack(rows, 1)).next()
    with pytest.raises(TypeError, match=r"chainer_ext\.concat_examples"):
        list(batch)
    with pytest.raises(ValueError, match=r"5 examples.*\(20, 5, 30\)"):
        batch[::2]


def test_unwrap_batch():
    item = ([X, {"t": T}], "name")
    assert_same(unwrap_batch([item], -1), item)
    with pytest.raises(ValueError, match=r"not 2.*batch_size=1"):
        unwrap_batch([item, item])


@pytest.mark.skipif(bool(util.find_spec("cupy")), reason="CuPy is installed")
@pytest.mark.parametrize("device", [0, numpy.int64(1), "0", "@cupy:0"])
@pytest.mark.parametrize("converter", [concat_examples, unwrap_batch])
def test_a_gpu_without_cupy(converter, device):
    with pytest.raises(RuntimeError, match=r"needs CuPy.*cuda12"):
        converter([X], device)


def test_cupy_without_a_gpu():
    if _has_gpu(pytest.importorskip("cupy")):
        pytest.skip("there is a GPU")
    with pytest.raises(RuntimeError, match="no CUDA device"):
        concat_examples([X], 0)


@pytest.mark.parametrize("padding", [0, -1, (2.5, 7, 0)])
@pytest.mark.parametrize("width", [1, 900])
def test_a_plain_list_of_sequences_is_padded_as_chainer_pads_it(padding, width):
    rows = [(numpy.ones((n, width), "f"), numpy.ones(4 - n, "u1"), T[n]) for n in (2, 0, 4, 1)]
    expected = chainer.dataset.concat_examples(rows, None, padding)
    assert_same(concat_examples(rows, None, padding), expected)


@pytest.mark.parametrize("dtype", ["?", "i2", "f2", "f4", "c8", ">i4"])
@pytest.mark.parametrize(
    "rows",
    [X, X[:, ::2], X[:, ::-1], X.transpose(0, 2, 1), X[:, :0], X[:, 0, 0], X.repeat(200, 1)],
    ids=["plain", "strided", "reversed", "fortran", "empty", "no axes", "large"],
)
def test_rows_are_stacked_into_new_memory_however_they_lie(rows, dtype):
    whole = rows.astype(dtype, copy=False)
    rows = [numpy.ascontiguousarray(whole[0]).reshape(whole.shape[1:]), whole[1, ...]]
    stacked = concat_examples(rows)
    assert_same(stacked, chainer.dataset.concat_examples(rows))
    assert stacked.flags.writeable
    assert stacked.flags.aligned
    assert not numpy.shares_memory(stacked, whole)


def test_lists_of_numbers_are_padded(make):
    rows = [
        {"ids": [1, 2], "score": []},
        {"ids": [], "score": [2**40]},
        {"ids": [3], "score": [0.5, 1]},
    ]
    pad = functools.partial(concat_examples, padding={"ids": -1, "score": 0})
    expected = {
        "ids": numpy.array([[1, 2], [-1, -1], [3, -1]]),
        "score": numpy.array([[0, 0], [2**40, 0], [0.5, 1]]),
    }
    for converter in None, pad:
        assert_same(pad(make(rows, 3, shuffle=False, converter=converter).next()), expected)


@pytest.mark.parametrize("odd", [numpy.ones(2), numpy.ones((3, 1))])
def test_the_example_that_cannot_be_stacked_is_named(make, odd):
    rows = [(odd if i == 57 else numpy.ones(3), i) for i in range(100)]
    with pytest.raises(
        ValueError, match=rf"most.*\(3,\).*index 57 has \({re.escape(str(odd.shape))}"
    ) as caught:
        make(rows, 100, converter=concat_examples).next()
    assert not hasattr(caught.value, "__notes__")
    with pytest.raises(ValueError, match="example 7 of the batch"):
        concat_examples(rows[50:])
