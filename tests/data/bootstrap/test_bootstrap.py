import math
import pickle
import tracemalloc
import weakref

import numpy
import pytest
from support import Multithread, Serial, assert_same, flat, load, save

import chainer_ext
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
    assert_same(
        dataset[1],
        ({"a": [x[rows], x[rows, 0]], "b": (x[rows], x[rows, 1])}, numpy.arange(len(x))[rows]),
    )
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
        ({"labels": 3}, TypeError, "labels.*3"),
        ({"strata": ROWS[1:]}, ValueError, "strata must have 1003"),
        ({"groups": ROWS % 2}, ValueError, "groups have 501.5 rows"),
        ({"groups": ROWS // 2, "strata": ROWS % 2}, ValueError, "group 0 lies in several"),
        ({"groups": ROWS // 2, "validation_rows": [4]}, ValueError, "group 2 is only partly"),
        ({"weights": ROWS}, ValueError, "weights need.*replacement"),
        ({"weights": ROWS, "groups": ROWS, "scheme": "replacement"}, ValueError, "weights.*groups"),
        (
            {"weights": ROWS == 0, "validation_rows": [0], "scheme": "replacement"},
            ValueError,
            "are 0",
        ),
        ({"strata": ROWS % 2, "scheme": "moving"}, ValueError, "moving.*strata"),
        ({"validation_rows": ROWS[::3], "scheme": "moving"}, ValueError, "no run"),
        ({"validation_rows": [1], "validation_size": 1}, ValueError, "not both"),
        ({"validation_rows": [N]}, ValueError, "validation_rows has row 1003"),
        ({"validation_rows": [1, 1]}, ValueError, "more than once"),
    ],
)
def test_bad_arguments(options, error, message):
    good = {"n_virtual_batches": 2, "virtual_batch_size": 10, "real_batch_size": 5}
    with pytest.raises(error, match=message):
        BootstrapDataset(**{"features": ROWS, "labels": ROWS, **good, **options})


STRATA = numpy.array(["common", "rare", "usual"])[
    (ROWS % 50 > 0) * (ROWS % 3 > 0) * 2 + (ROWS % 50 == 0)
]
GROUPS = numpy.random.RandomState(0).randint(150, size=N)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_strata_keep_their_shares_to_within_one_row(make, scheme):
    dataset = view(scheme, strata=STRATA)
    validation = held_out(dataset)
    training = numpy.delete(ROWS, validation)
    items = [labels for _, labels in flat(make(dataset, 1), 24)]
    for rows, among in [(validation, ROWS), *((item, training) for item in items)]:
        assert len(rows) == (100 if among is training else 130)
        assert set(rows) <= set(among)
        assert scheme == "replacement" or len(set(rows)) == len(rows)
        for name in set(STRATA):
            assert (
                abs(sum(STRATA[rows] == name) - len(rows) * numpy.mean(STRATA[among] == name)) < 1
            )
    assert scheme != "partition" or len(set(numpy.ravel(items[:8]))) == 800


@pytest.mark.parametrize("strata", [None, GROUPS % 3])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_groups_are_drawn_and_held_out_whole(scheme, strata):
    dataset, sizes = view(scheme, groups=GROUPS, strata=strata), []
    validation = held_out(dataset)
    assert len(validation) == pytest.approx(130, abs=20)
    for _ in range(60):
        items = [dataset.indices(i) for i in range(8)]
        for rows in [*items, validation]:
            counts = numpy.bincount(rows, minlength=N)
            assert len(set(zip(GROUPS, counts))) == len(set(GROUPS))
        together = numpy.concatenate(items)
        assert not set(GROUPS[together]) & set(GROUPS[validation])
        assert scheme != "partition" or len(set(together)) == len(together)
        sizes += map(len, items)
        dataset.on_epoch_end()
    assert numpy.mean(sizes) == pytest.approx(100, rel=0.02)


def test_weights_draw_in_proportion_within_each_stratum():
    weights, strata = [0, 1, 3, 1e-30, 0, 1e-30], [0, 0, 0, 1, 1, 1]
    for options, expected in ({}, [0, 2, 6, 0, 0, 0]), ({"strata": strata}, [0, 1, 3, 2, 0, 2]):
        dataset = BootstrapDataset(
            range(6), None, 1, 80000, 1, scheme="replacement", weights=weights, **options
        )
        assert numpy.bincount(dataset[0], minlength=6) / 10000 == pytest.approx(expected, abs=0.06)


def test_moving_blocks_are_runs_that_avoid_the_held_out_rows():
    assert held_out(view("moving")).tolist() == list(range(873, N))
    dataset = view("moving", 300, validation_size=0, validation_rows=numpy.r_[12:990, 1000])
    blocks = next(epochs(dataset, 1)).reshape(-1, 10)
    assert (numpy.diff(blocks) == 1).all()
    assert set(blocks[:, 0]) == {0, 1, 2, 990}


def test_out_of_bag_of_an_item_and_an_epoch():
    dataset = view("replacement")
    first, _ = epochs(dataset, 2)
    training = set(ROWS) - set(held_out(dataset))
    assert set(dataset.out_of_bag(epoch=0)) == training - set(first.ravel())
    assert set(dataset.out_of_bag(-2, epoch=0)) == training - set(first[6])
    assert set(dataset.out_of_bag(1)) == training - set(dataset.indices(1))
    assert (dataset.n_virtual_batches, dataset.virtual_batch_size, dataset.real_batch_size) == (
        8,
        100,
        10,
    )


def standard_error(values, block=1, **options):
    options = {"scheme": "replacement", **options}
    dataset = BootstrapDataset(values, None, 3000, len(values), block, **options)
    return numpy.std([dataset[i].mean() for i in range(3000)])


def test_standard_errors_agree_with_their_closed_forms():
    chance = numpy.random.RandomState(0)
    labels = numpy.arange(1200) // 20
    values = chance.randn(60)[labels] * 2 + chance.randn(1200)
    means = values.reshape(60, 20).mean(1)
    moving = numpy.convolve(values, numpy.ones(40) / 40, "valid")
    for found, exact in [
        (standard_error(values), values.std() / 1200**0.5),
        (standard_error(values, strata=labels), (values - means[labels]).std() / 1200**0.5),
        (standard_error(values, groups=labels), means.std() / 60**0.5),
        (standard_error(values, 40, scheme="moving"), moving.std() / 30**0.5),
    ]:
        assert found == pytest.approx(exact, rel=0.04)


def test_the_standard_error_of_an_autocorrelated_series_is_archs_and_of_a_plain_one_scipys():
    arch, stats = pytest.importorskip("arch.bootstrap"), pytest.importorskip("scipy.stats")
    noise = numpy.random.RandomState(0).randn(1050)
    series = numpy.convolve(noise, 0.8 ** numpy.arange(51), "valid")
    theirs = arch.MovingBlockBootstrap(25, series, seed=0).apply(numpy.mean, 3000).std()
    assert standard_error(series, 25, scheme="moving") == pytest.approx(theirs, rel=0.05)
    theirs = stats.bootstrap([noise], numpy.mean, random_state=0, method="basic").standard_error
    assert standard_error(noise) == pytest.approx(theirs, rel=0.05)


@pytest.mark.parametrize("size", [50, 120, 400])
def test_small_strata_of_groups_hold_out_the_size_that_is_asked(size):
    groups, held = numpy.arange(1200) // 4, []
    for seed in range(12):
        view = BootstrapDataset(
            groups, None, 1, 40, 1, size, seed, groups=groups, strata=groups // 3
        )
        held.append(numpy.concatenate(view.validation[:]))
        assert abs(len(held[-1]) - size) <= 2
    assert len(set(numpy.concatenate(held) // 3)) > 60  # Not always the same strata.


def test_a_weighted_item_has_its_rows_in_random_order():
    rows = numpy.arange(100)
    view = BootstrapDataset(rows, None, 300, 100, 10, scheme="replacement", weights=numpy.ones(100))
    assert {row for item in view[:] for row in item[:10]} == set(rows)


def test_items_that_would_all_hold_every_row_are_refused():
    with pytest.raises(ValueError, match='scheme="replacement"'):
        chainer_ext.BootstrapDataset(numpy.arange(100.0), None, 50, 100, 1)


def test_out_of_bag_just_after_a_pass_asks_which_epoch_is_meant():
    view = chainer_ext.BootstrapDataset(numpy.arange(200), None, 4, 200, 1, scheme="replacement")
    batches = list(chainer_ext.SerialIterator(view, 1, repeat=False, shuffle=False))
    with pytest.raises(ValueError, match="epoch=0"):
        view.out_of_bag(3)
    assert not len(numpy.intersect1d(batches[3][0], view.out_of_bag(3, epoch=0)))


def test_an_iterator_keeps_no_earlier_epochs_permutation():
    dataset = view()
    iterator = Serial(dataset, 1)
    for _ in range(3):
        iterator.next()
        permutation = weakref.ref(dataset.epoch_state)
        for _ in range(len(dataset)):
            iterator.next()
        assert permutation() is None


@pytest.mark.parametrize("kind", [Serial, Multithread])
def test_an_item_is_served_without_a_second_copy(kind, monkeypatch):
    gathered = []
    get_example = BootstrapDataset.get_example

    def recording(self, index):
        item = get_example(self, index)
        gathered.append(item[0])
        return item

    monkeypatch.setattr(BootstrapDataset, "get_example", recording)
    with kind(view(), 1) as iterator:
        ((features, _),) = iterator.next()
    assert any(features is each for each in gathered)
