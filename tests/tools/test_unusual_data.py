"""Data that `describe` and `predict` could take for something else."""

import chainer
import numpy
import pytest
from PIL import Image
from support import Serial

import chainer_ext


def problems(dataset):
    return chainer_ext.describe(dataset, n_processes=0).problems


def tree(size):
    return "word" if size < 2 else (size % 5, tree(size // 3), tree(size - size // 3 - 1))


def test_a_picture_of_16_bits():
    pictures = [Image.fromarray(numpy.ones((8, 8), "u2" if n == 7 else "u1")) for n in range(12)]
    assert problems(pictures) == {7: "example is Image of uint16, where most are Image of uint8"}


@pytest.mark.parametrize(
    "example",
    [
        lambda n: tuple(range(n)),
        lambda n: tuple("abcdefghijklmnopqrstuvwxyz"[:n]),
        lambda n: (tuple(range(min(n, 12))), n % 2),
        lambda n: (tree(n), 1),
        lambda n: tree(n + 2),
        lambda n: {"tree": tree(n), "label": 1},
    ],
)
def test_tokens_and_trees_may_have_any_size(example):
    assert problems([example(n) for n in range(1, 60)]) == {}


def test_a_missing_field_and_a_nan_among_tokens_are_still_problems():
    assert problems([("a", 1)] * 11 + [("b",)]) == {11: "lacks [1]"}
    assert list(problems([(1.0,) * n for n in range(1, 9)] + [(1.0, numpy.nan)])) == [8]


@pytest.mark.parametrize(
    ("library", "constructor"),
    [("pandas", "DataFrame"), ("polars", "DataFrame"), ("pyarrow", "table")],
)
def test_nulls_in_text_are_reported(library, constructor):
    columns = {"text": ["a", "b", None, "c", "d"], "score": [0.5] * 5}
    table = getattr(pytest.importorskip(library), constructor)(columns)
    assert problems(table) == {2: "['text'] holds a null"}


def test_nulls_among_integers_are_reported():
    assert problems({"label": [1, None, 2, 3]}) == {1: "['label'] holds a null"}


def test_predict_over_a_dict_of_columns_and_a_sparse_matrix():
    from scipy import sparse

    x = numpy.arange(20, dtype="f").reshape(10, 2)
    for dataset in {"x": x}, sparse.csr_matrix(x), chainer.datasets.TupleDataset(x):
        batches = Serial(dataset, 4, repeat=False)
        assert chainer_ext.predict(lambda x: x * 2, batches).tolist() == (x * 2).tolist()
