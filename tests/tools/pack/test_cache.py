"""A folder under ``exist_ok`` is never served for other data."""

import errno
import json
import multiprocessing
import os
import shutil
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy
import pytest
from chainer.datasets import TransformDataset
from hypothesis import given, settings
from hypothesis import strategies as st
from packed_examples import drawn, everything, picture_and_tokens
from support import FIXTURES, Computed, assert_same, linux_only, posix_only, run_script, wait_until

from chainer_ext import PackedDataset, pack
from chainer_ext.systems import system


@pytest.fixture
def cached(tmp_path):
    def cached(source, n_processes=0, **options):
        return pack(source, tmp_path / "cache", exist_ok=True, n_processes=n_processes, **options)

    return cached


def rows():
    return [
        {
            "tokens": list(range(1 + i % 5)),
            "frames": numpy.full((1 + i % 3, 2), i / 8, "f"),
            "picture": numpy.full((2 + i % 2, 2 + i % 3), i, "u1"),
            "text": f"row {i}",
            "label": i,
            "time": 1.7e9 + i / 4,
        }
        for i in range(70)
    ]


def edit(row, key, place):
    value = row[key]
    if isinstance(value, numpy.ndarray):
        value.flat[place % value.size] += 1 if value.dtype == "u1" else 0.001
    elif isinstance(value, list):
        value[place % len(value)] += 1
    else:
        row[key] += {str: "!", int: 1, float: 0.01}[type(value)]


SORTS = {
    "list": lambda rows: {"dataset": rows},
    "computed": lambda rows: {"dataset": Computed(len(rows), rows.__getitem__)},
    "columns": lambda rows: {"dataset": {key: [row[key] for row in rows] for key in rows[0]}},
    "generator": lambda rows: {"dataset": (row for row in rows)},
    "files": lambda rows: {"dataset": [0, 30, 60], "read": lambda at: rows[at : at + 30]},
}


@pytest.mark.parametrize("sort", SORTS)
@settings(max_examples=15)
@given(st.integers(0, 69), st.sampled_from(list(rows()[0])), st.integers(0, 11))
def test_one_edited_value_anywhere_is_found(sort, index, key, place):
    edited = rows()
    edit(edited[index], key, place)
    with TemporaryDirectory() as folder:
        options = {"path": Path(folder, "cache"), "exist_ok": True, "n_processes": 0}
        pack(**SORTS[sort](rows()), **options)
        named = index % 30 if sort == "files" else index
        with pytest.raises(ValueError, match=f"other data: the example at index {named} "):
            pack(**SORTS[sort](edited), **options)
        assert len(pack(**SORTS[sort](rows()), **options)) == 70


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ([1, 2], [1, 2, 3], "more than the pack's 2"),
        ([1, 2], [1], "has 1 examples"),
        ([1, 2], [1.0, 2.0], "float64 where the pack has int64"),
        ([1.0, 2.0], [1, 2], "int64 where the pack has float64"),
        ([numpy.ones(2)], [numpy.ones(2, "f")], "float32 where the pack has float64"),
        ([numpy.ones((2, 3))], [numpy.ones((3, 2))], "another size"),
        ([numpy.ones((2, 3))], [numpy.ones(6)], "number of axes"),
        ([numpy.ones(1)], [numpy.array(1.0)], "number of axes"),
        ([[1, 2], [3]], [[1], [2, 3]], "another size"),
        ([[1]], [[]], "another size"),
        ([{"a": 1, "b": 2}], [{"b": 1, "a": 2}], "other fields"),
        ([(1, 2)], [(1, 2, 3)], "other fields"),
        (["1"], [b"1"], "where the pack has str"),
        ([numpy.nan], [0.0], "other values"),
        ([numpy.inf], [1e308], "other values"),
        ([numpy.float32(2**24 - 2)], [numpy.float32(2**24 - 1)], "other values"),
        ([numpy.full(3, 1e-12)], [numpy.full(3, 2e-12)], "other values"),
        ([numpy.zeros(2, "u1,f8")], [numpy.ones(2, "u1,f8")], "other values"),
    ],
)
def test_each_kind_of_difference_is_named_and_nothing_is_lost(before, after, message, cached):
    cached(iter(before))
    with pytest.raises(ValueError, match=message):
        cached(iter(after))
    assert len(cached(iter(before))) == len(before)


@pytest.mark.parametrize("n_processes", [0, 2])
def test_rounding_is_no_difference_and_a_line_names_the_shortcut(n_processes, cached, capsys):
    values = numpy.random.RandomState(0).randn(50, 4).astype("f")
    cached([0, 25], read=lambda at: [(row, 0.5) for row in values[at : at + 25]])
    assert capsys.readouterr().err == ""
    rounded = (values + 1) * 3 / 3 - 1
    assert (rounded != values).any()
    again = cached(
        [0, 25], n_processes, read=lambda at: [(x, 0.5 + 1e-9) for x in rounded[at : at + 25]]
    )
    assert_same(again[7], (values[7], 0.5))
    assert "version=1" in capsys.readouterr().err


def test_the_same_version_leaves_a_stream_unread(cached):
    cached(iter([1, 2]), version="a")
    unread = iter([3])
    assert cached(unread, version="a")[:] == [1, 2]
    assert list(unread) == [3]


def test_the_same_version_reads_a_few_examples_and_notices_a_new_dtype(cached):
    read = []

    def source(dtype, length=5000):
        return Computed(length, lambda i: read.append(i) or numpy.full(2, i, dtype))

    cached(source("d"), version=1)
    read.clear()
    cached(source("d"), version=1)
    assert 0 < len(read) <= 16
    for edited in source("f"), source("d", 5001):
        with pytest.raises(ValueError, match="raise the version"):
            cached(edited, version=1)


def test_a_source_that_we_cannot_seed_is_taken_at_its_version(cached):
    source = Computed(9, lambda i: numpy.random.default_rng().random())
    first = cached(source, version=1)[:]
    assert cached(source, version=1)[:] == first


def test_a_file_that_has_changed_is_compared_in_full_and_one_that_was_touched_once(
    cached, tmp_path
):
    files, opened = [tmp_path / "0.json", tmp_path / "1.json"], []

    def read(path):
        opened.append(path.name)
        return json.loads(path.read_text())

    def write(label, seconds):
        files[1].write_text(json.dumps([label] * 9))
        os.utime(files[1], (seconds, seconds))
        opened.clear()

    files[0].write_text("[0]")
    write(1, 1e9)
    cached(files, read=read, version=1)
    for is_touched in (True, False):
        write(1, 1.1e9)
        cached(files, read=read, version=1)
        assert ("1.json" in opened) == is_touched
    write(2, 1.2e9)
    with pytest.raises(ValueError, match=r"1\.json"):
        cached(files, read=read, version=1)


@pytest.mark.parametrize("old_version", [None, 1, "2"])
def test_another_version_replaces_the_pack_but_not_the_users_files(old_version, cached, tmp_path):
    cached([(1, 2, 3)], version=old_version)
    (tmp_path / "cache" / "vocabulary.txt").write_text("mine")
    assert cached(["new"], version=2)[:] == ["new"]
    names = ["0.offsets.npy", "0.values.npy", "description.json", "vocabulary.txt"]
    assert sorted(os.listdir(tmp_path / "cache")) == names
    assert os.listdir(tmp_path) == ["cache"]


def test_a_pack_that_is_open_goes_on_or_is_not_replaced(cached):
    old = cached(["old"], version=1)
    if sys.platform == "win32":
        with pytest.raises(PermissionError, match="while it is open"):
            cached(["new"], version=2)
    else:
        assert cached(["new"], version=2)[:] == ["new"]
    assert old[:] == ["old"]


def test_a_new_version_that_fails_leaves_the_old_one(cached):
    cached([1], version=1)
    with pytest.raises(ZeroDivisionError):
        cached((1 // n for n in (1, 0)), version=2)
    assert cached(iter([]), version=1)[:] == [1]


def test_a_folder_that_is_no_pack_is_never_replaced(cached, tmp_path):
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache" / "thesis.tex").touch()
    with pytest.raises(ValueError, match="no packed dataset"):
        cached([1], version=2)
    assert os.listdir(tmp_path / "cache") == ["thesis.tex"]


def test_three_jobs_that_change_the_version_at_once(cached, tmp_path):
    script = """
        import subprocess, sys, time, chainer_ext

        def examples():
            with open("builders", "a") as file:
                file.write("+")
            time.sleep(0.5)
            yield from ["new"] * 3

        if sys.argv[1:]:
            packed = chainer_ext.pack(examples(), "cache", exist_ok=True, version=2)
            assert packed[:] == ["new"] * 3
        else:
            for job in [subprocess.Popen([sys.executable, __file__, "job"]) for _ in range(3)]:
                assert job.wait() == 0
    """
    cached(["old"], version=1)
    run_script(tmp_path, script)
    assert (tmp_path / "builders").read_text() == "+"


@posix_only
def test_of_several_jobs_one_builds_and_a_killed_one_blocks_nobody(tmp_path):
    def examples(seconds):
        with open(tmp_path / "builders", "a") as file:
            file.write("+")
        time.sleep(seconds)
        yield from range(5)

    def job(seconds):
        packed = pack(examples(seconds), tmp_path / "new" / "cache", exist_ok=True, version=1)
        sys.exit(packed[:] != [*range(5)])

    fork = multiprocessing.get_context("fork")
    killed, *others = (fork.Process(target=job, args=(x,)) for x in (99, 0.3, 0.3, 0.3))
    killed.start()
    wait_until((tmp_path / "builders").exists, 30)
    for other in others:
        other.start()
    killed.kill()
    assert [other.join() or other.exitcode for other in others] == [0] * 3
    assert ((tmp_path / "builders").read_text(), os.listdir(tmp_path / "new")) == ("++", ["cache"])


def test_a_lock_that_nfs_calls_stale_is_taken_again(cached, monkeypatch):
    def stale(*_):
        monkeypatch.undo()
        raise OSError(errno.ESTALE, "stale")

    monkeypatch.setattr(system, "lock_file", stale)
    assert cached([1, 2])[:] == [1, 2]


RANDOM = {
    "indexed": lambda: {"dataset": Computed(40, lambda i: numpy.random.rand())},
    "stream": lambda: {"dataset": (numpy.random.rand() for _ in range(40))},
    "files": lambda: {"dataset": [20, 20], "read": lambda n: list(numpy.random.rand(n))},
    "held by read": lambda rng=numpy.random.RandomState(0): {  # noqa: B008
        "dataset": [20, 20],
        "read": lambda n: list(rng.rand(n)),
    },
}


@pytest.mark.parametrize("name", RANDOM)
def test_each_pack_makes_its_own_draws_and_its_folder_knows_them(name, tmp_path):
    def packed(folder, **options):
        return pack(path=tmp_path / folder, exist_ok=True, **RANDOM[name](), **options)[:]

    numpy.random.seed(0)
    train, test = packed("train", n_processes=1), packed("test", n_processes=0)
    next_draw = numpy.random.rand()
    assert len({*train, *test}) == 80
    numpy.random.seed(0)
    assert (packed("test", n_processes=0), packed("train", n_processes=0)) == (test, train)
    assert numpy.random.rand() == next_draw
    with pytest.raises(ValueError, match="other data"):
        packed("train", seed=1, n_processes=0)


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("packed_1", lambda shift: Computed(5, lambda i: everything(i + shift))),
        ("packed_2", lambda shift: Computed(6, lambda i: picture_and_tokens(i + shift))),
        ("packed_2_drawn", lambda shift: Computed(99, lambda i: drawn(i + shift))),
        ("packed_2_stream", lambda shift: (drawn(i + shift) for i in range(9))),
        ("packed_3", lambda shift: Computed(9, lambda i: drawn(i + shift))),
    ],
)
def test_every_format_opens_under_exist_ok(name, source, cached, tmp_path):
    shutil.copytree(FIXTURES / name, tmp_path / "cache")
    assert_same(cached(source(0))[:], PackedDataset(FIXTURES / name)[:])
    with pytest.raises(ValueError, match="other data"):
        cached(source(1))
    assert cached([1], version="new")[:] == [1]


def test_the_format_3_fixture_opens_by_its_version(cached, tmp_path, capsys):
    shutil.copytree(FIXTURES / "packed_3", tmp_path / "cache")
    read = []
    source = TransformDataset(range(9), lambda i: read.append(i) or drawn(i))
    assert [row[0] for row in cached(source, version="1.0")] == list(range(9))
    assert len(read) == 9 and capsys.readouterr().err == ""


@pytest.mark.slow
@linux_only
def test_a_comparison_needs_no_more_memory_than_packing(tmp_path):
    script = """
        import numpy, chainer_ext
        chainer_ext.pack((numpy.ones(2000 + i % 9) for i in range(8000)), "cache", exist_ok=True)
        print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
    """
    packing, comparing = (int(run_script(tmp_path, script).stdout) for _ in range(2))
    shutil.rmtree(tmp_path / "cache")
    assert comparing < packing + 15_000


def test_a_pack_from_windows_opens_and_equals_its_source(tmp_path):
    folder = shutil.copytree(FIXTURES / "from_windows" / "pack", tmp_path / "pack")
    packed = pack(map(everything, range(5)), folder, exist_ok=True)
    assert_same(packed[:], [everything(i) for i in range(5)])
