import io
import json
import pickle

import chainer
import numpy
import pytest
from support import (
    KINDS,
    ROOT,
    SEEDED,
    Computed,
    Multiprocess,
    Serial,
    assert_same,
    flat,
    load,
    noisy,
    save,
    take,
)

import chainer_ext

FIXTURES = ROOT / "tests" / "fixtures"


def entries(iterator):
    found = dict(numpy.load(io.BytesIO(save(iterator))))
    return {key: found[key] for key in found if key != "_order"}  # The thread class adds that.


def advanced(iterator, count):
    take(iterator, count)
    return iterator


@pytest.mark.parametrize("other", SEEDED)
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.no_threads
def test_the_snapshot_wins_over_the_constructor_for_ever(make, other, shuffle):
    iterator = advanced(make(noisy(10), 4, shuffle=shuffle, seed=1), 4)
    with load(save(iterator), KINDS[other](noisy(10), 4, shuffle=not shuffle, seed=2)) as resumed:
        assert resumed.shuffling == shuffle
        assert resumed.previous_epoch_detail == iterator.previous_epoch_detail
        assert take(resumed, 20) == take(iterator, 20)


@pytest.mark.no_threads
def test_saving_changes_nothing(make):
    iterator = make(noisy(10), 4, seed=1)
    served = [(save(iterator), iterator.next())[1] for _ in range(12)]
    assert served == take(make(noisy(10), 4, seed=1), 12)


def test_saving_drops_no_prefetched_work(tmp_path):
    class Logged(chainer.dataset.DatasetMixin):
        def __len__(self):
            return 12

        def get_example(self, i):
            with open(tmp_path / "log", "a") as log:
                print(i, file=log)

    with Multiprocess(Logged(), 2, repeat=False, n_processes=2, n_prefetch=4) as iterator:
        for _ in iterator:
            save(iterator)
    assert sorted(map(int, (tmp_path / "log").read_text().split())) == list(range(12))


def test_a_snapshot_is_plain_numbers_that_later_moves_leave_alone():
    iterator = advanced(Serial(range(10), 4), 1)
    held = chainer.serializers.npz.serialize(iterator)
    before = pickle.dumps(held)
    iterator.start_shuffle()
    iterator.stop_shuffle()
    take(iterator, 5)
    assert pickle.dumps(held) == before
    assert {value.dtype.kind for value in held.values()} <= set("biuf")


@pytest.mark.no_threads
def test_hdf5(make, tmp_path):
    pytest.importorskip("h5py")
    iterator = advanced(make(noisy(10), 4, seed=2**63 + 1), 4)
    chainer.serializers.save_hdf5(tmp_path / "s.h5", iterator)
    resumed = make(noisy(10), 4)
    chainer.serializers.load_hdf5(tmp_path / "s.h5", resumed)
    assert take(resumed, 9) == take(iterator, 9)


@pytest.mark.parametrize("name", ["stock_serial", "stock_multiprocess"])
def test_stock_fixtures_load(make, name):
    path = FIXTURES / f"{name}.npz"
    iterator = load(path.read_bytes(), make(range(10), 2, shuffle=False))
    assert (iterator.epoch, iterator.current_position, iterator.elapsed_epochs) == (1, 2, 1)
    assert (iterator.previous_epoch_detail, iterator.shuffling) == (0.8, True)
    assert flat(iterator, 4) == numpy.load(path)["order"][2:].tolist()


@pytest.mark.no_threads
def test_the_format_1_fixture_goes_on_as_its_run_did(make):
    iterator = load((FIXTURES / "format_1.npz").read_bytes(), make(noisy(10), 4, shuffle=False))
    expected = numpy.load(FIXTURES / "format_1_continuation.npy")
    numpy.testing.assert_allclose(take(iterator, len(expected)), expected, rtol=1e-12)


def test_older_stock_snapshots(make):
    saved = entries(advanced(chainer.iterators.SerialIterator(range(10), 4), 3))
    saved["_order"] = saved.pop("order")
    del saved["previous_epoch_detail"]
    iterator = load(save(saved), make(range(10), 4))
    assert iterator.previous_epoch_detail == pytest.approx(0.8)
    assert flat(iterator, 2) == saved.pop("_order")[2:].tolist()

    unshuffled = load(save(saved), make(range(10), 4))
    assert (unshuffled.shuffling, unshuffled.next()) == (False, [2, 3, 4, 5])


def assert_refused(make, snapshot, message, length=10):
    iterator, twin = (advanced(make(noisy(length), 4, seed=9), 1) for _ in range(2))
    with pytest.raises(ValueError, match=message):
        load(snapshot, iterator)
    assert_same(entries(iterator), entries(twin))
    assert take(iterator, 6) == take(twin, 6)


@pytest.mark.parametrize("kind", [Serial, chainer.iterators.SerialIterator])
@pytest.mark.parametrize("length", [7, 13])
@pytest.mark.no_threads
def test_a_dataset_of_another_size_is_refused(make, kind, length):
    assert_refused(make, save(advanced(kind(range(10), 4), 1)), f"of 10 .* has {length}", length)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("chainer_ext_format", 5, "format 5.*upgrade"),
        ("chainer_ext_seed", "abc", "damaged: seed"),
        ("current_position", 10, "current_position is 10"),
        ("current_position", -1, "damaged: current_position"),
        ("epoch", 1.5, "damaged: epoch"),
        ("epoch", [1, 2], "damaged: epoch"),
        ("previous_epoch_detail", numpy.nan, "damaged: previous_epoch_detail"),
        ("chainer_ext_cuts", [4, 4, 10], "cuts do not"),
        ("chainer_ext_cuts", [5, 10], "within a batch"),
        ("chainer_ext_failed", [0.5], "failed has"),
        ("order", [0] * 10, "repeats or omits"),
        ("order", range(1, 11), "outside"),
        ("order", range(9), "9 indices, not 10"),
        ("order", numpy.zeros((2, 5), int), "shape"),
    ],
)
@pytest.mark.no_threads
def test_a_newer_or_damaged_snapshot_is_refused(make, key, value, message):
    saved = entries(advanced(Serial(range(10), 4), 4))
    assert_refused(make, save({**saved, key: numpy.array(value)}), message)


def test_every_missing_key_is_noticed():
    saved = entries(advanced(Serial(range(10), 4), 4))
    for missing in saved.keys() - {"previous_epoch_detail"}:  # Chainer works that one out.
        damaged = save({key: value for key, value in saved.items() if key != missing})
        assert_refused(Serial, damaged, missing.removeprefix("chainer_ext_") + " is missing")


def test_a_lenient_load_that_finds_nothing_changes_nothing(make):
    iterator = advanced(make(range(10), 4, shuffle=False), 1)
    assert load(save({"other": 1}), iterator, strict=False).next() == [4, 5, 6, 7]


def test_every_key_and_its_meaning():
    iterator = advanced(Serial(range(5), 2, shuffle=False, seed=9), 3)
    iterator.set_epoch(7)
    for _ in range(3):
        iterator.reset()
    assert {key: value.tolist() for key, value in entries(advanced(iterator, 4)).items()} == {
        "current_position": 3,
        "epoch": 1,
        "is_new_epoch": False,
        "order": [0, 1, 2, 3, 4],
        "previous_epoch_detail": 1.2,
        "chainer_ext_format": 4,
        "chainer_ext_refills": False,
        "chainer_ext_held": list(b"null"),
        "chainer_ext_generators_saved": 0,
        "chainer_ext_cuts": [],
        "chainer_ext_failed": [],
        "chainer_ext_seed": 9,
        "chainer_ext_passes": 7,
        "chainer_ext_attempt": 4,
        "chainer_ext_pinned": True,
        "chainer_ext_shuffling": False,
        "chainer_ext_sampled": False,
        "chainer_ext_dataset_size": 5,
        "chainer_ext_epoch_size": 5,
        "chainer_ext_sampler_saved": False,
        "chainer_ext_datasets_saved": 0,
    }


@pytest.mark.parametrize("other", KINDS)
def test_a_snapshot_of_one_class_loads_in_another(make, other):
    iterator = advanced(make(range(10), 4, seed=1), 4)
    with load(save(iterator), KINDS[other](range(10), 4, shuffle=False)) as resumed:
        assert take(resumed, 9) == take(iterator, 9)


@pytest.mark.parametrize("how", ["ignore_names", "strict"])
def test_a_key_that_is_passed_over_keeps_its_value(make, how):
    saved = entries(advanced(Serial(range(10), 4, seed=1), 4))
    for key in saved:
        iterator = advanced(make(range(10), 4, seed=2), 1)
        expected = {**saved, key: entries(iterator)[key]}
        if how == "strict":
            load(save({k: v for k, v in saved.items() if k != key}), iterator, strict=False)
        else:
            load(save(saved), iterator, ignore_names=[key])
        assert_same(entries(iterator), expected)


def test_our_snapshot_with_the_keys_of_an_older_chainer(make):
    iterator = advanced(make(range(10), 2), 2)
    saved = entries(iterator)
    saved["_order"] = saved.pop("order")
    del saved["previous_epoch_detail"]
    resumed = load(save(saved), make(range(10), 2))
    assert (resumed.previous_epoch_detail, take(resumed, 6)) == (0.2, take(iterator, 6))


@pytest.mark.parametrize("value", [-1, 0.5, numpy.inf, "x", [1, 1]])
def test_any_damaged_number_is_refused_by_its_key_and_changes_nothing(value):
    class Items(chainer_ext.BatchedDataset):
        get_example = int

    saved = entries(advanced(Serial(Items(20, 2), 4), 4))
    iterator = Serial(Items(20, 2), 4)
    before = entries(iterator)
    for key in (key for key in saved if saved[key].ndim == 0):
        if key != "previous_epoch_detail" or value not in (-1, 0.5):
            with pytest.raises(ValueError, match=key.split("/")[-1].removeprefix("chainer_ext_")):
                load(save({**saved, key: numpy.array(value)}), iterator)
            assert_same(entries(iterator), before)


def format_2_iterators(make):
    """The fixtures were saved from these after 7 batches, with new weights from the 4th."""
    dataset = Computed(
        12, lambda i: (int(i) // (int(i) != 5), chainer_ext.current_rng().bytes(2).hex())
    )
    options = {"on_error": "replace", "seed": 3}
    lengths = chainer_ext.LengthBatchSampler([3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8], 12)
    weights = chainer_ext.WeightedOrderSampler(numpy.ones(12), 9)
    return {
        "lengths": make(dataset, batch_sampler=lengths, **options),
        "weights": make(dataset, 2, order_sampler=weights, **options),
    }


@pytest.mark.filterwarnings("ignore:example 5")
@pytest.mark.parametrize("name", ["lengths", "weights"])
def test_the_format_2_fixtures_go_on_as_their_runs_did(make, name):
    iterator = load(
        (FIXTURES / f"format_2_{name}.npz").read_bytes(), format_2_iterators(make)[name]
    )
    expected = json.loads((FIXTURES / "format_2_continuations.json").read_text())[name]
    assert iterator.failed == [5]
    assert json.loads(json.dumps(take(iterator, len(expected)))) == expected


def test_the_thread_classs_snapshot_loads_in_chainers():
    with KINDS["multithread"](range(9), 3) as ours:
        snapshot = save(advanced(ours, 1))
        with load(snapshot, chainer.iterators.MultithreadIterator(range(9), 3)) as theirs:
            assert take(theirs, 2) == take(ours, 2)


@pytest.mark.parametrize("size", [6, 14])
def test_on_resize_restarts_the_epoch(make, size):
    def build(n, **options):
        sampler = chainer_ext.WeightedOrderSampler(numpy.ones(n), replacement=False)
        return make(range(n), 2, order_sampler=sampler, **options)

    snapshot = save(advanced(build(10), 12))
    with pytest.raises(ValueError, match="on_resize"):
        load(snapshot, build(size))
    with pytest.warns(RuntimeWarning, match=f"of 10 .* has {size}"):
        iterator = load(snapshot, build(size, on_resize="restart_epoch"))
    assert (iterator.epoch_detail, iterator.elapsed_epochs) == (2, 2)
    assert sorted(flat(iterator, size // 2)) == list(range(size))
    assert iterator.is_new_epoch


def test_a_batch_sampler_takes_over_between_epochs_only():
    batches, plain = [[3], [0, 2, 1]], Serial(range(4), 2, shuffle=False)
    with pytest.raises(ValueError, match="batch_sampler"):
        load(save(advanced(plain, 1)), Serial(range(4), batch_sampler=batches))
    cut = load(save(advanced(plain, 1)), Serial(range(4), batch_sampler=batches))
    assert cut.next() == [3]
    assert take(load(save(cut), plain), 2) == [[0, 2], [1, 0]]
