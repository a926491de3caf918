"""Data as people have it: JSON, tokenizers' output, pictures, columns, and many files."""

import collections
import io
import json
import sys

import chainer
import numpy
import pytest
from support import Computed, assert_same, posix_only

from chainer_ext import PackedDataset, pack

SORTS = {
    "list": lambda rows: {"dataset": rows},
    "computed": lambda rows: {"dataset": Computed(len(rows), rows.__getitem__)},
    "stream": lambda rows: {"dataset": iter(rows)},
    "workers": lambda rows: {"dataset": [0], "read": lambda _: rows, "n_processes": 1},
}


@pytest.fixture(params=SORTS)
def packed(request, tmp_path):
    """Packs rows, and has the folder compared with them."""

    def packed(rows):
        for _ in range(2):
            options = {"n_processes": 0, **SORTS[request.param](rows)}
            result = pack(path=tmp_path / "pack", exist_ok=True, **options)
        return result[:]

    return packed


def test_a_field_of_json_numbers_turns_to_floats_however_late(packed):
    rows = json.loads("[" + '{"x": 3, "v": [1]}, ' * 900 + '{"x": null, "v": [null]}]')
    rows += json.loads('[{"x": 0.25, "v": [0.5, null]}]')
    found = packed(rows)
    assert_same([row["x"] for row in found], [3.0] * 900 + [numpy.nan, 0.25])
    assert_same(found[0]["v"], numpy.array([1.0]))
    assert_same(found[-1]["v"], numpy.array([0.5, numpy.nan]))


@pytest.mark.parametrize("gap", [0, 900])
def test_an_integer_that_floats_would_round_is_refused(gap):
    with pytest.raises(TypeError, match="round"):
        pack(iter([2**60 + 1] + [1] * gap + [0.5]))


def test_any_mapping_is_a_dict(packed):
    kinds = [collections.UserDict, collections.OrderedDict, dict]
    found = packed([kind(ids=[5, n], more=kind(n=n)) for n, kind in enumerate(kinds)])
    assert_same(found, [{"ids": numpy.array([5, n], "i8"), "more": {"n": n}} for n in range(3)])


def test_pictures_and_masked_arrays(packed):
    new_picture = pytest.importorskip("PIL.Image").new
    masked = numpy.ma.masked_equal([1.0, -100.0], -100)
    found = packed([(new_picture("RGB", (n, 2), "red"), masked) for n in (3, 4)])
    red = numpy.array([[[255, 0, 0]] * 4] * 2, "u1")
    assert_same(found[1], (red, numpy.array([1, numpy.nan])))


def test_a_missing_cell_among_integers_is_an_error():
    with pytest.raises(ValueError, match="only a column of floats"):
        pack(iter([numpy.ma.masked_equal([1, -100], -100)]))


@pytest.mark.parametrize("is_read_only", [False, True])
def test_a_generator_that_reads_into_one_chunk(is_read_only):
    data = numpy.arange(3000.0).reshape(1000, 3)

    def rows():
        source, chunk = io.BytesIO(data.tobytes()), numpy.empty((10, 3))
        view = chunk[:]
        view.flags.writeable = not is_read_only
        while source.readinto(chunk):
            yield from view

    assert_same(numpy.array(pack(rows())[:]), data)


def test_columns_are_packed_by_rows():
    x, y = numpy.arange(12, dtype="f").reshape(6, 2), [1, 2.5] * 3
    assert_same(pack((x, y), n_processes=0)[4], (x[4], 1.0))
    assert_same(pack({"x": x, "y": y}, n_processes=0)[5], {"x": x[5], "y": 2.5})


@pytest.fixture
def few_files():
    import resource

    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, before)


@posix_only
def test_a_pack_holds_no_files_open(few_files, tmp_path):
    wide = pack(iter([tuple(range(300))] * 2), tmp_path / "wide")
    pack(iter([[1], [2, 3]]), tmp_path / "small")
    packs = [PackedDataset(tmp_path / "small") for _ in range(300)]
    assert wide[1] == tuple(range(300))
    assert chainer.datasets.ConcatenatedDataset(*packs)[599].tolist() == [2, 3]


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("sort", SORTS)
@pytest.mark.parametrize("stream", [Terminal, io.StringIO])
def test_a_bar_is_drawn_on_a_terminal_and_never_into_a_log(sort, stream, monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream())
    pack(**{"n_processes": 0, **SORTS[sort]([1] * 5)})
    done = {"stream": "5example", "workers": "1/1"}.get(sort, "5/5")
    assert done in sys.stderr.getvalue() if stream is Terminal else sys.stderr.getvalue() == ""


def test_a_pack_says_what_it_holds():
    packed = pack(iter([{"x": numpy.ones((n, 80), "f"), "text": "a"} for n in (1, 2)]))
    assert repr(packed) == "<PackedDataset of 2 examples: {'text': 'str', 'x': 'float32 (?, 80)'}>"
