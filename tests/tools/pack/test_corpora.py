"""Streams, files, lists and pictures go in; a cache is opened or built."""

import functools
import gzip
import json
import multiprocessing
import os
import shutil
import signal
import sys

import chainer
import numpy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from packed_examples import picture_and_tokens
from support import ROOT, Computed, Multiprocess, assert_same, run, run_script

import chainer_ext
from chainer_ext import PackedDataset, concat_examples, pack

inline = functools.partial(pack, n_processes=0)


def read_lines(path):
    with gzip.open(path, "rt") as file:
        yield from map(json.loads, file)


@pytest.fixture
def shards(tmp_path):
    """Files of unequal sizes, one of them empty, and all their records."""
    (tmp_path / "shards").mkdir()
    paths, records = [], []
    for number, count in enumerate([3, 0, 700, 1, 40, 2, 2, 2, 5]):
        rows = [{"ids": list(range(i % 5)), "text": f"{number}/{i}"} for i in range(count)]
        paths.append(tmp_path / "shards" / f"{number}.jsonl.gz")
        paths[-1].write_bytes(gzip.compress("".join(json.dumps(x) + "\n" for x in rows).encode()))
        records += [{**row, "ids": numpy.array(row["ids"], int)} for row in rows]
    return paths, records


@pytest.mark.parametrize("n_processes", [0, 1, 3])
@pytest.mark.parametrize("folder", [None, "packed"])
def test_files_are_packed_in_order(shards, n_processes, folder, tmp_path):
    path = folder and tmp_path / folder
    assert_same(pack(shards[0], path, read=read_lines, n_processes=n_processes)[:], shards[1])


def test_the_draws_do_not_depend_on_the_workers(start_method, monkeypatch):
    def read(count):
        return ((numpy.random.rand(), chainer_ext.current_rng().random()) for _ in range(count))

    monkeypatch.setattr(multiprocessing, "get_start_method", lambda **_: start_method)
    draws = pack([9, 9, 2], read=read, n_processes=2, seed=5)[:]
    assert draws == inline([9, 9, 2], read=read, seed=5)[:]
    assert len({draw for pair in draws for draw in pair}) == 40


def test_a_worker_that_dies_within_a_file_loses_nothing(tmp_path):
    def read(item):
        for i in range(50):
            if (item, i) == (1, 30) and not (tmp_path / "died").exists():
                (tmp_path / "died").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            yield 50 * item + i

    with pytest.warns(RuntimeWarning, match="replaced"):
        assert pack(range(4), read=read, n_processes=2)[:] == list(range(200))


@pytest.mark.parametrize("n_processes", [0, 2])
@pytest.mark.parametrize("fault", ["cut", "odd", "odd file"])
def test_bad_input_names_its_file_and_leaves_nothing(shards, n_processes, fault, tmp_path):
    good = json.dumps({"ids": [1], "text": ""}) + "\n"
    content = gzip.compress(
        (good * 20 * (fault != "odd file") + '{"ids": [1], "text": 5}').encode()
    )
    shards[0][4].write_bytes(content[:-9] if fault == "cut" else content)
    with pytest.raises(EOFError if fault == "cut" else TypeError) as caught:
        pack(
            shards[0], tmp_path / "packed", read=read_lines, n_processes=n_processes, exist_ok=True
        )
    message = " ".join([str(caught.value), *getattr(caught.value, "__notes__", ())])
    assert "4.jsonl.gz" in message and (fault != "odd" or "index 20" in message)
    assert os.listdir(tmp_path) == ["shards"]


def test_a_generator_that_refills_one_example():
    def examples():
        example = {"x": numpy.zeros(10**4), "ids": []}
        for i in range(30):
            example["x"][0], example["ids"][:] = i // 20, [i]
            yield example

    rows = pack(examples())[:]
    assert [(row["x"][0], *row["ids"]) for row in rows] == [(i // 20, i) for i in range(30)]


def test_a_stream_of_pytorch_with_a_length():
    class Stream(pytest.importorskip("torch").utils.data.IterableDataset):
        def __len__(self):
            return 3

        def __iter__(self):
            return iter(range(3))

    assert pack(Stream())[:] == [0, 1, 2]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"dataset": iter([])}, ValueError, "empty"),
        ({"dataset": [], "read": list}, ValueError, "empty"),
        ({"dataset": 3}, TypeError, "iterable"),
        ({"dataset": "x.gz", "read": list}, TypeError, "list of items"),
        ({"dataset": [1], "read": 3}, TypeError, "read"),
        ({"dataset": iter([1]), "on_error": "skip"}, ValueError, "indexed"),
        ({"dataset": [1], "on_error": "replace"}, ValueError, "on_error"),
        ({"dataset": [1], "version": [1]}, TypeError, "version"),
        ({"dataset": [1], "verson": 1}, TypeError, "did you mean 'version'"),
        ({"dataset": ROOT / "docs"}, TypeError, "list its files"),
        ({"dataset": str(ROOT / "docs")}, TypeError, "list its files"),
        ({"dataset": [1], "read": lambda _: numpy.ones((2, 2))}, TypeError, r"return \[it\]"),
        ({"dataset": [1], "read": lambda _: ("x", 1)}, TypeError, "iterator or a list"),
        ({"dataset": [1], "read": lambda _: {"x": 1}}, TypeError, "iterator or a list"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        inline(**arguments)


@pytest.mark.parametrize("n_processes", [0, 2])
def test_a_corrupt_example_is_skipped_and_listed(n_processes, tmp_path):
    dataset = chainer.datasets.TransformDataset(["0", "?", "2"], int)
    with pytest.warns(RuntimeWarning, match="example 1 is skipped"):
        packed = pack(dataset, tmp_path / "pack", on_error="skip", n_processes=n_processes)
    assert packed[:] == [0, 2]
    assert packed.skipped == PackedDataset(tmp_path / "pack").skipped == [1]


# Lists and shapes

numbers = st.sampled_from([0, -1, 2**53 + 1, 2**63, 0.5, True, numpy.float32(2), numpy.int8(3)])
runs = st.tuples(st.lists(numbers, max_size=2), st.sampled_from([1, 5, 20]))


@settings(max_examples=200)
@given(st.lists(runs, min_size=1, max_size=4))
def test_no_value_of_a_list_is_ever_cut(runs):
    def exact(row):
        return [x.item() if isinstance(x, numpy.generic) else x for x in row]

    lists = [row for row, count in runs for _ in range(count)]
    try:
        packed = pack(iter(lists))
    except TypeError as error:
        assert "round" in str(error) and any(abs(x) > 2**53 for row in lists for x in exact(row))
    else:
        assert [row.tolist() for row in packed[:]] == list(map(exact, lists))


@pytest.mark.parametrize("folder", [None, "packed"])
def test_an_empty_list_decides_neither_the_dtype_nor_the_axes(folder, tmp_path):
    rows = [([], [], [])] * 30 + [([7], [[1, 2.5]], [])] + [([], [], [])] * 30
    packed = pack(iter(rows), folder and tmp_path / folder)
    for index in (0, -1):
        assert_same(packed[index], (numpy.zeros(0, int), numpy.zeros((0, 2)), numpy.zeros(0)))
    assert_same(packed[30], (numpy.array([7]), numpy.array([[1, 2.5]]), numpy.zeros(0)))


@pytest.mark.parametrize("odd", [["a"], [[1], []], [None], [[1]], [2**70], [numpy.ones(1)]])
def test_other_lists_are_refused_with_their_index(odd):
    with pytest.raises(TypeError, match="index 9 "):
        pack(iter([[1]] * 9 + [odd]))


def as_packed(i):
    return {**picture_and_tokens(i), "ids": numpy.arange(i % 3)}


@pytest.mark.parametrize("folder", [None, "packed"])
def test_pictures_of_any_size(make, folder, tmp_path):
    packed = inline(Computed(50, picture_and_tokens), folder and tmp_path / folder)
    assert_same(packed[:], list(map(as_packed, range(50))))
    pad = functools.partial(concat_examples, padding=9)
    batch = make(packed, 8, shuffle=False, converter=pad).next().arrays
    assert_same(batch, chainer.dataset.concat_examples(packed[:8], padding=9))


def test_the_format_2_fixture_opens_and_is_told_from_other_data(tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/packed_2", tmp_path / "packed")
    assert_same(
        inline(Computed(6, picture_and_tokens), folder, exist_ok=True)[:],
        list(map(as_packed, range(6))),
    )
    with pytest.raises(ValueError, match="other data"):
        inline(Computed(6, lambda i: picture_and_tokens(i + 1)), folder, exist_ok=True)
    (folder / "0.shapes.npy").unlink()
    with pytest.raises(ValueError, match="damaged"):
        PackedDataset(folder)


@pytest.mark.parametrize("folder", [None, "packed"])
def test_values_are_a_field_end_to_end(folder, tmp_path):
    rows = [
        {"ragged": [1] * i, "even": [i, i], "text": "é", "n": i, "pair": (0, 0)} for i in range(3)
    ]
    packed = inline(rows, folder and tmp_path / folder)
    expected = {
        "ragged": [1] * 3,
        "even": [0, 0, 1, 1, 2, 2],
        "text": [*"ééé".encode()],
        "n": [0, 1, 2],
    }
    for field in expected:
        values = packed.values(field)
        assert values.tolist() == expected[field] and not values.flags.writeable
        assert numpy.shares_memory(values, packed.values(field))
    for field in None, "pair", "missing", 0:
        with pytest.raises(ValueError, match="'ragged', 'even'"):
            packed.values(field)
    assert (
        inline([[1], [2, 3]]).values().tolist()
        == inline([(0, [1]), (0, [2, 3])]).values(1).tolist()
    )


@pytest.mark.parametrize(
    "parts", [[[[1], [2, 3]], [[4, 5, 6], []]], [[[1], [2, 3]], [[4, 5]]], [[[1]], [[0.5], []]]]
)
def test_joined_packs_pad_as_their_examples_do(make, parts):
    dataset, pad = (
        chainer.datasets.ConcatenatedDataset(*map(inline, parts)),
        functools.partial(concat_examples, padding=-1),
    )
    iterator = make(dataset, len(dataset), converter=pad)
    for _ in range(4):
        batch = iterator.next().arrays
        assert_same(batch, chainer.dataset.concat_examples(dataset[iterator.indices], padding=-1))


# File systems and ranks


def test_every_rank_makes_the_same_draws():
    code = "import chainer as c, chainer_ext as x, numpy as n;"
    code += "print(x.pack(c.datasets.TransformDataset([1, 1], n.random.rand), seed=1)[:])"
    printed = {
        run(sys.executable, "-c", code, env={**os.environ, "PMI_RANK": x}).stdout for x in "05"
    }
    assert len(printed) == 1


@pytest.mark.parametrize("dtype", [numpy.dtype("u1,f8", align=True), (numpy.record, "u1,f8")])
def test_structured_rows(dtype, tmp_path):
    rows = numpy.ones((3, 2), dtype)
    for number, examples in enumerate([list(rows), list(rows[0])]):
        assert inline(examples, tmp_path / str(number))[1].tolist() == examples[1].tolist()


@pytest.mark.parametrize("remove", [shutil.rmtree, lambda path: path.rename(f"{path} before")])
def test_workers_serve_the_open_dataset_after_its_folder_is_packed_anew(remove, tmp_path):
    dataset = inline(["a", "b"], tmp_path / "cache")
    remove(tmp_path / "cache")
    inline(["c", "d"], tmp_path / "cache")
    with Multiprocess(
        dataset, 2, shuffle=False, n_processes=1, start_method="forkserver"
    ) as iterator:
        assert iterator.next() == ["a", "b"]


@pytest.mark.slow
def test_a_file_of_ten_times_the_size_needs_no_more_memory(tmp_path):
    script = """
        import resource, sys, numpy, chainer_ext
        read = lambda count: (numpy.ones(2000 + i % 9) for i in range(count))
        if __name__ == "__main__":
            __import__("multiprocessing").set_start_method("fork")
            chainer_ext.pack([int(sys.argv[1]), 5], sys.argv[1], read=read)
            print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
            print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
    """
    small, large = (run_script(tmp_path, script, n).stdout.split() for n in (1000, 10000))
    assert all(int(b) < int(a) + 15_000 for a, b in zip(small, large))
