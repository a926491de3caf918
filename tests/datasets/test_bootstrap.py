import math
import pickle
import tracemalloc

import numpy
import pytest
from support import Serial, assert_same, flat, load, save

from chainer_ext import BootstrapDataset

N = 1003
ROWS = numpy.arange(N)
SCHEMES = ["blocks", "partition", "replacement"]


def view(scheme="blocks", count=8, **options):
    options = {"validation_size": 130, **options}
    return BootstrapDataset(ROWS * 2.0, ROWS, count, 100, 10, scheme=scheme, **options)


def held_out(dataset):
    return numpy.concatenate([labels for _, labels in dataset.validation])


def epochs(dataset, count):
    for _ in range(count):
        yield numpy.array([dataset.indices(i) for i in range(len(dataset))])
        dataset.on_epoch_end()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_validation_rows_are_never_trained_on(make, scheme):
    dataset = view(scheme)
    validation = held_out(dataset)
    assert [len(labels) for _, labels in dataset.validation] == [100, 30]
    items = flat(make(dataset, 1), 8 * 12)
    assert all(len(labels) == 100 and (x == labels * 2).all() for x, labels in items)
    trained = {row for _, labels in items for row in labels}
    assert trained == set(ROWS) - set(validation)
    assert (held_out(dataset) == validation).all()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_rows_are_used_evenly(scheme):
    dataset = view(scheme)
    counts = numpy.bincount(numpy.ravel(list(epochs(dataset, 300))), minlength=N)
    counts = numpy.delete(counts, held_out(dataset))
    share = 100 / 873
    variance = {  # Of one row's count in one epoch.
        "blocks": 8 * share * (1 - share),
        "partition": 8 * share * (1 - 8 * share),
        "replacement": 8 * share,
    }[scheme]
    assert counts.var() / (300 * variance) == pytest.approx(1, abs=0.15)


def test_blocks():
    first, second = epochs(view(count=500), 2)
    assert first.shape == (500, 100)
    assert all(len(set(item)) == 100 for item in first)
    blocks = [set(map(tuple, epoch.reshape(-1, 10))) for epoch in (first, second)]
    assert len(blocks[0]) == 87
    assert not blocks[0] & blocks[1]
    assert all(max(block) - min(block) > 100 for block in blocks[0])
    assert len({frozenset(item) for item in first}) == 500


def test_a_partition_is_disjoint():
    assert [len(set(epoch.ravel())) for epoch in epochs(view("partition"), 3)] == [800] * 3


def test_replacement_leaves_1_over_e_out_of_bag():
    rows = numpy.arange(50000)
    dataset = BootstrapDataset(rows, rows, 50, 1000, 1, scheme="replacement")
    assert len(dataset.out_of_bag()) / 50000 == pytest.approx(1 / math.e, abs=0.006)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_out_of_bag(scheme):
    dataset = view(scheme)
    for epoch in epochs(dataset, 2):
        expected = set(ROWS) - set(epoch.ravel()) - set(held_out(dataset))
        assert dataset.out_of_bag().tolist() == sorted(expected)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_an_item_depends_on_seed_epoch_and_index_alone(scheme):
    before = pickle.dumps(numpy.random.get_state())
    items = view(scheme)[:]
    assert pickle.dumps(numpy.random.get_state()) == before
    assert_same(pickle.loads(pickle.dumps(view(scheme)))[::-1], items[::-1])
    assert (view(scheme).indices(-1) == items[7][1]).all()
    assert (view(scheme, seed=1)[0][1] != items[0][1]).any()


def test_a_snapshot_brings_its_validation_rows():
    iterator = Serial(view(seed=None), 1)
    resumed = load(save(iterator), Serial(view(seed=None), 1))
    assert_same(held_out(resumed.dataset), held_out(iterator.dataset))
    assert_same(flat(resumed, 20), flat(iterator, 20))


def test_features_keep_their_shape(tmp_path):
    x = numpy.arange(40.0).reshape(20, 2)
    numpy.save(tmp_path / "x.npy", x)
    features = {"a": [numpy.load(tmp_path / "x.npy", mmap_mode="r"), x[:, 0]], "b": (x, x.T[1])}
    dataset = BootstrapDataset(features, list(range(20)), 2, 6, 3, None)
    rows = dataset.indices(1)
    assert_same(dataset[1], ({"a": [x[rows], x[rows, 0]], "b": (x[rows], x[rows, 1])}, rows))
    assert dataset.validation is None
    assert_same(BootstrapDataset(x.tolist(), x, 2, 6, 3)[1], (x[rows], x[rows]))


def test_indices_are_not_built_up_front():
    rows = numpy.arange(10**6)
    tracemalloc.start()
    dataset = BootstrapDataset(rows, rows, 500, 10000, 1000, 1000)
    for _ in range(3):
        dataset[499]
        dataset.on_epoch_end()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 12 * len(rows)


@pytest.mark.parametrize("index", [8, -9])
def test_an_index_out_of_range(index):
    for dataset in (view(), view().validation):
        with pytest.raises(IndexError, match=str(index)):
            dataset[index]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"n_virtual_batches": 0}, ValueError, "n_virtual_batches.*0"),
        ({"virtual_batch_size": 10.5}, TypeError, "virtual_batch_size.*10.5"),
        ({"real_batch_size": -5}, ValueError, "real_batch_size.*-5"),
        ({"real_batch_size": 3}, ValueError, "virtual_batch_size=10.*real_batch_size=3"),
        ({"validation_size": -1}, ValueError, "validation_size.*-1"),
        ({"validation_size": 0.2}, TypeError, "validation_size.*0.2"),
        ({"validation_size": 1000}, ValueError, "validation_size=1000.*needs 10"),
        ({"validation_size": N, "scheme": "replacement"}, ValueError, "validation_size=1003"),
        ({"scheme": "partition", "n_virtual_batches": 101}, ValueError, "needs 1010"),
        ({"scheme": "bag"}, ValueError, "scheme.*'bag'"),
        ({"features": [ROWS, ROWS[1:]]}, ValueError, r"\[1003, 1002\].*1003"),
        ({"features": {}}, ValueError, "features"),
        ({"labels": None}, TypeError, "labels.*None"),
    ],
)
def test_bad_arguments(options, error, message):
    good = {"n_virtual_batches": 2, "virtual_batch_size": 10, "real_batch_size": 5}
    with pytest.raises(error, match=message):
        BootstrapDataset(**{"features": ROWS, "labels": ROWS, **good, **options})
