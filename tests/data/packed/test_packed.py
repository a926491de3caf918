import functools
import json
import os
import pickle
import shutil
import signal

import chainer
import numpy
import pytest
from packed_examples import everything
from support import ROOT, Computed, Serial, assert_same, run_script

import chainer_ext
from chainer_ext import PackedDataset, concat_examples, pack


@pytest.fixture(params=["memory", "disk"])
def packed(request, tmp_path):
    path = tmp_path / "new" / "data" if request.param == "disk" else None
    return functools.partial(pack, path=path, n_processes=2)


def test_examples_come_back_as_they_were(packed):
    dataset = packed(Computed(300, lambda i: everything(i % 100)))
    assert_same(dataset[:], [everything(i % 100) for i in range(300)])
    assert_same(pickle.loads(pickle.dumps(dataset))[-1], everything(99))
    assert dataset.lengths[:5].tolist() == [[0, 1], [1, 2], [2, 3], [3, 1], [0, 2]]
    dataset[5]["tokens"][:] = -1
    assert dataset[5]["tokens"].tolist() == [0]
    with pytest.raises(IndexError):
        dataset[300]


def flat_example(i):
    long = numpy.full((i % 7 * 90, 2), i, "f")
    return numpy.arange(i % 5, dtype="u1"), long, numpy.full(3, i), int(i), numpy.int8(i)


@pytest.mark.parametrize("on_iterator", [False, True])
@pytest.mark.parametrize("wrapper", ["none", "sub", "tuple", "joined"])
def test_batches_are_those_of_the_examples(make, wrapper, on_iterator, monkeypatch):
    def wrap(pack):
        rows = list(map(flat_example, range(20)))
        return {
            "none": lambda: pack(rows),
            "sub": lambda: chainer.datasets.split_dataset_random(pack(rows), 15, 0)[0],
            "tuple": lambda: chainer.datasets.TupleDataset(*map(pack, map(list, zip(*rows)))),
            "joined": lambda: chainer.datasets.ConcatenatedDataset(pack(rows[:9]), pack(rows[9:])),
        }[wrapper]()

    pad = functools.partial(concat_examples, padding=(-1, 0.5, 0, 0, 0))
    dataset, plain = wrap(functools.partial(pack, n_processes=0)), Serial(wrap(list), 6, seed=0)
    monkeypatch.setattr(PackedDataset, "get_example", None)  # A gather a column does without it.
    iterator = make(dataset, 6, seed=0, converter=pad if on_iterator else None)
    for _ in range(5):
        batch, rows = iterator.next(), plain.next()
        assert on_iterator or assert_same(list(batch), list(rows)) is None
        assert_same(
            pad(batch), chainer.dataset.concat_examples(rows, None, pad.keywords["padding"])
        )


def test_ragged_rows_need_a_padding_and_an_edit_counts():
    iterator = Serial(pack([numpy.ones(n) for n in (1, 2)], n_processes=0), 2, shuffle=False)
    with pytest.raises(ValueError, match="padding"):
        concat_examples(iterator.next())
    batch = iterator.next()
    batch[1][0] = 5
    assert concat_examples(batch, padding=0).tolist() == [[1, 0], [5, 1]]


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        ((None, 1), "NoneType, but pack keeps"),
        ([numpy.zeros(2), 1], "a list"),
        ((numpy.zeros(2), 1, 1), "tuple of 3.*tuple of 2"),
        ((numpy.zeros(2, "f"), 1), "float32.*float64"),
        ((numpy.zeros((2, 2)), 1), r"\(2, 2\)"),
        ((numpy.zeros(2, object), 1), "object"),
        ((numpy.zeros(2), "1"), "str.*int"),
        ((numpy.zeros(2), None), "None, which only a field of floats"),
        ((numpy.zeros(2), 2**63), "64 bits"),
    ],
)
def test_anything_else_is_refused_with_its_index_and_leaves_nothing(packed, odd, message, tmp_path):
    with pytest.raises(TypeError, match=f"index 70 .*{message}"):
        packed([(numpy.zeros(2), 1)] * 70 + [odd])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["SIGINT", "SIGKILL"])
def test_an_interrupted_pack_leaves_nothing_that_the_next_does_not_remove(name, tmp_path):
    number = getattr(signal, name)
    script = f"""
        import os, chainer, chainer_ext
        def example(i):
            return os.kill(os.getpid(), {number.value}) if i == 500 else int(i)
        dataset = chainer.datasets.TransformDataset(range(999), example)
        chainer_ext.pack(dataset, "out", n_processes=0)
    """
    assert run_script(tmp_path, script, check=False).returncode == -number
    assert os.listdir(tmp_path) == ["script.py"] or number == signal.SIGKILL
    assert pack([1], tmp_path / "out", n_processes=0)[:] == [1]
    assert sorted(os.listdir(tmp_path)) == ["out", "script.py"]


def test_a_path_that_exists_is_refused(tmp_path):
    pack(range(5), tmp_path / "data")
    with pytest.raises(FileExistsError, match="PackedDataset"):
        pack(range(6), str(tmp_path / "data"))
    assert PackedDataset(str(tmp_path / "data")).lengths.shape == (5, 0)


def test_the_format_1_fixture():
    assert_same(PackedDataset(ROOT / "tests/fixtures/packed_1")[:], list(map(everything, range(5))))


def test_any_file_that_is_cut_short_or_missing_is_noticed(tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/packed_1", tmp_path / "data")
    for path in list(folder.iterdir()):
        content = path.read_bytes()
        for damage in (lambda: path.write_bytes(content[:-1]), path.unlink):  # noqa: B023
            damage()
            with pytest.raises(ValueError, match="damaged"):
                PackedDataset(folder)
        path.write_bytes(content)
    numpy.save(folder / "0.values.npy", numpy.array([None]))
    with pytest.raises(ValueError, match="damaged"):
        PackedDataset(folder)
    (folder / "description.json").write_text(json.dumps({"format": 4}))
    with pytest.raises(ValueError, match="upgrade"):
        PackedDataset(folder)


def test_packing_ends_no_epoch():
    view = chainer_ext.BootstrapDataset(numpy.arange(9), None, 3, 2, 1)
    assert_same(pack(view)[:], view[:])
    assert view.elapsed_epochs == 0


@pytest.mark.slow
@pytest.mark.parametrize("place", ["memory", "disk"])
def test_workers_share_a_million_strings(start_method, place, tmp_path):
    """In a process of its own, since a fork gets a private copy of each page that pytest writes."""
    source = """
        import multiprocessing, sys, chainer, psutil, chainer_ext

        def private_bytes(dataset):
            options = {"repeat": False, "n_processes": 1, "start_method": sys.argv[1]}
            with chainer_ext.MultiprocessIterator(dataset, 5000, **options) as iterator:
                assert sum(map(len, iterator)) == len(dataset)
                maps = psutil.Process(multiprocessing.active_children()[0].pid).memory_maps()
            own = [each for each in maps if "(deleted)" not in each.path and "/#" not in each.path]
            return sum(each.private_dirty for each in own)

        if __name__ == "__main__":
            # A worker that is not forked has an interpreter of its own, whatever the dataset.
            own = private_bytes(["x"]) if sys.argv[1] != "fork" else 0
            strings = (f"{i:060}" for i in range(10**6))
            packed = chainer_ext.pack(strings, "pack" if sys.argv[2] == "disk" else None)
            print(private_bytes(packed) - own)
    """
    assert int(run_script(tmp_path, source, start_method, place).stdout) < 20e6


@pytest.mark.slow
def test_packing_to_disk_needs_no_more_memory_at_ten_times_the_size(tmp_path):
    script = """
        import sys, numpy, chainer, chainer_ext
        if __name__ == "__main__":
            rows = range(int(sys.argv[1]))
            rows = chainer.datasets.TransformDataset(rows, lambda i: numpy.ones(2000 + i % 9))
            chainer_ext.pack(rows, sys.argv[1])
            print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
    """
    small, large = (int(run_script(tmp_path, script, n).stdout) for n in (4000, 40000))
    shutil.rmtree(tmp_path / "40000")
    assert large < small + 15_000
