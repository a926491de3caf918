"""Each kind of column gives the batches that plain arrays give."""

import copy
import tracemalloc

import numpy
import pytest
from pytest import importorskip as need
from support import ROOT, assert_same, run_script

import chainer_ext
from chainer_ext import BootstrapDataset, concat_examples, make_iterators

X = numpy.random.RandomState(0).rand(30, 3).astype("f").round(0) * numpy.float32([1, 2, 3])
T = numpy.arange(30, dtype="i2")
NAMED = dict(zip("abc", X.T))
INDEX = numpy.random.RandomState(0).permutation(30)


def on_disk(library, folder, x=X, t=T):
    if library == "h5py":
        file = need("h5py").File(folder / "data.h5", "w")
        return [file.create_dataset(name, data=each) for name, each in {"x": x, "t": t}.items()]
    arrays = []
    for name, each in {"x": x, "t": t}.items():
        form = {"shape": each.shape, "dtype": each.dtype, "chunks": (7, *each.shape[1:])}
        arrays.append(need("zarr").open(str(folder / name), mode="w", **form))
        arrays[-1][:] = each
    return arrays


KINDS = {
    "pandas": lambda _: (need("pandas").DataFrame(X, INDEX), need("pandas").Series(T, INDEX)),
    "nullable": lambda _: (
        need("pandas").DataFrame(NAMED).astype({"a": "Int8", "b": "Float32"}),
        need("pandas").Series(T, INDEX, "Int16"),
    ),
    "categorical": lambda _: (X, need("pandas").Series(T, INDEX).astype("category")),
    "polars": lambda _: (need("polars").DataFrame(NAMED), need("polars").Series(T)),
    "polars arrays": lambda _: (need("polars").Series(X), T),
    "arrow": lambda _: (
        need("pyarrow").table(NAMED),
        need("pyarrow").chunked_array([T[:9], T[9:]]),
    ),
    "arrow lists": lambda _: (
        need("pyarrow").FixedSizeListArray.from_arrays(X.ravel(), 3),
        need("pyarrow").array(T),
    ),
    "sparse matrix": lambda _: (need("scipy.sparse").coo_matrix(X), T),
    "sparse array": lambda _: (need("scipy.sparse").csc_array(X), T),
    "sparse dict": lambda _: (need("scipy.sparse").dok_matrix(X), T),
    "pandas index": lambda _: (X, need("pandas").Index(T)),
    "pandas array": lambda _: (X, need("pandas").array(T, "Int16")),
    "h5py": lambda folder: on_disk("h5py", folder),
    "zarr": lambda folder: on_disk("zarr", folder),
}
WORKERS = [{}, {"n_processes": 2}, {"n_threads": 2}]


def batches(data, **options):
    with make_iterators(data, None, 40, seed=0, **options)[0] as iterator:
        return [concat_examples(iterator.next()) for _ in range(2)]


@pytest.mark.parametrize("kind", KINDS)
def test_in_iterators_and_in_a_bootstrap_view(kind, tmp_path):
    x, t = KINDS[kind](tmp_path)
    for options in WORKERS:
        assert_same(batches((x, t), **options), batches((X, T)))
        assert_same(
            batches({"x": x, "t": t}, converter=concat_examples, **options),
            batches({"x": X, "t": T}),
        )
    assert_same(batches(x), batches(X))
    views = [
        BootstrapDataset([a], b, 3, 12, 1, 5, scheme="replacement", groups=b)
        for a, b in [(x, t), (X, T)]
    ]
    assert_same(*[view[:] + view.validation[:] for view in views])


@pytest.mark.parametrize("library", ["h5py", "zarr"])
def test_arrays_on_disk_reach_spawned_workers(library, tmp_path):
    found = batches(tuple(on_disk(library, tmp_path)), n_processes=1, start_method="spawn")
    assert_same(found, batches((X, T)))


@pytest.mark.parametrize("library", ["h5py", "zarr"])
def test_arrays_on_disk_are_read_on_demand(library, tmp_path):
    x, t = on_disk(library, tmp_path, numpy.ones((1000, 2000)), numpy.arange(1000))
    tracemalloc.start()
    assert BootstrapDataset(x, t, 1, 4, 2)[0][0].sum() == 8000
    assert len(make_iterators((x, t), None, 4)[0].next()) == 4
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4e6


@pytest.mark.parametrize("library", ["pandas", "polars", "pyarrow"])
def test_nulls_are_refused_by_the_columns_name_unless_it_is_of_floats(library):
    module = need(library)
    data = {"size": [0.5, None], "age": [1, None], "town": ["x", None], "sick": [True, None]}
    frame = module.table(data) if library == "pyarrow" else module.DataFrame(data)
    frame = frame.convert_dtypes() if library == "pandas" else frame
    assert numpy.isnan(make_iterators(frame["size"], None, 2, shuffle=False)[0].next()[1])
    with pytest.raises(ValueError, match=r"features\['age'\] has 1 nulls"):
        BootstrapDataset(frame, None, 1, 1, 1)
    for name in ("age", "town", "sick"):
        with pytest.raises(ValueError, match=f"train\\['{name}'\\] has 1 nulls"):
            make_iterators({name: frame[name]}, None, 1)


@pytest.mark.parametrize(
    "call",
    [
        lambda rows: BootstrapDataset(rows, numpy.arange(9999), 1, 1, 1),
        lambda rows: BootstrapDataset(numpy.arange(9999), None, 1, 1, 1, strata=rows),
        lambda rows: make_iterators((rows, 3), None, 1),
        lambda rows: make_iterators((*map(list, rows), []), None, 1),
        lambda rows: chainer_ext.SerialIterator(set(range(9999)), 1),
        lambda rows: chainer_ext.EpochCounter([rows]),
    ],
)
def test_an_error_never_prints_the_data(call):
    with pytest.raises((TypeError, ValueError)) as caught:
        call([numpy.zeros(3)] * 9999)
    assert len(str(caught.value)) < 400


def test_nulls_are_refused_in_the_arrays_of_pandas_too():
    pandas = need("pandas")
    for column in pandas.array([1, None]), pandas.Categorical(["x", None]):
        with pytest.raises(ValueError, match=r"train\[0\] has 1 nulls"):
            make_iterators((column,), None, 1)


def rows_of(data, **options):
    return make_iterators(data, None, 99, shuffle=False, last_batch="short", **options)[0].next()


def test_the_index_of_a_pandas_frame_is_no_feature_of_its_arrow_table():
    frame = need("pandas").DataFrame(NAMED, INDEX)
    assert_same(concat_examples(rows_of(need("pyarrow").Table.from_pandas(frame))), X)


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 1, 2)])
def test_arrows_tensors_keep_their_shape(axes):
    pictures = numpy.arange(120.0).reshape(5, 2, 3, 4).transpose(axes)
    column = need("pyarrow").FixedShapeTensorArray.from_numpy_ndarray(pictures)
    chunked = need("pyarrow").chunked_array([column[1:3], column[3:]])
    assert_same(concat_examples(rows_of(chunked)), column.to_numpy_ndarray()[1:])


@pytest.mark.parametrize("library", ["pandas", "polars", "pyarrow"])
def test_the_iterator_classes_read_a_frame_by_rows_and_refuse_to_round(make, library):
    new = getattr(need(library), "table" if library == "pyarrow" else "DataFrame")
    iterator = make(frame := new(NAMED), 30, shuffle=False)
    assert iterator.dataset is frame
    assert_same(concat_examples(iterator.next()), X)
    with pytest.raises(ValueError, match=r"'id'.*round"):
        make(new({"id": [1, 2**53 + 1], "x": [0.5, 1]}), 1)
    assert make(new({"text": ["a"], "x": [0.5]}), 1).next()[0].tolist() == ["a", 0.5]


@pytest.mark.parametrize("path", ["train.parquet", "data/train", ROOT, b"x.h5"])
def test_a_path_is_no_dataset(make, path):
    for call in (
        make,
        lambda x, n: make_iterators((X, x), None, n),
        lambda x, _: chainer_ext.pack(x),
    ):
        with pytest.raises(TypeError, match="is the path"):
            call(path, 1)
    assert make("Some text. More text.", 4, shuffle=False).next() == list("Some")


class Remote:
    """An array of a library that we do not know, which takes only slices."""

    def __init__(self, array):
        self.shape, self.dtype, self._array, self.rows_read = array.shape, array.dtype, array, 0

    def __getitem__(self, rows):
        if not isinstance(rows, slice):
            raise IndexError("only slices")
        self.rows_read += len(self._array[rows])
        return self._array[rows]


def test_a_lazy_array_of_any_library_is_read_on_demand():
    lazy = Remote(X)
    assert_same(*[BootstrapDataset([x], T, 1, 4, 2)[0] for x in (lazy, X)])
    assert lazy.rows_read == 4
    assert numpy.isnan(rows_of(Remote(numpy.ma.array([1.0, 2], mask=[0, 1])))[1])
    with pytest.raises(ValueError, match="train has nulls"):
        rows_of(Remote(numpy.ma.array([1, 2], mask=[0, 1])))


@pytest.mark.parametrize("rows_in_chunk", [None, 1, 50])
@pytest.mark.parametrize("dtype", ["f4", ">i2", "S3", "u1,f4"])
def test_hdf5_in_any_chunks(rows_in_chunk, dtype, tmp_path):
    x = numpy.arange(400).reshape(200, 2).astype(dtype)
    with need("h5py").File(tmp_path / "x.h5", "w") as file:
        column = file.create_dataset("x", data=x, chunks=rows_in_chunk and (rows_in_chunk, 2))
        iterator = copy.deepcopy(make_iterators(column, None, 9)[0])
        assert_same(list(iterator.next()), list(x[iterator.indices]))


@pytest.mark.parametrize("start_method", ["forkserver", "spawn"])
def test_an_hdf5_file_that_is_opened_at_the_top_of_a_script(start_method, tmp_path):
    on_disk("h5py", tmp_path)[0].file.close()
    script = f"""
        import h5py, chainer_ext
        labels = h5py.File("data.h5", "r")["t"]
        if __name__ == "__main__":
            options = dict(shuffle=False, n_processes=1, start_method={start_method!r})
            print(*chainer_ext.make_iterators(labels, None, 3, **options)[0].next())
    """
    assert run_script(tmp_path, script).stdout == "0 1 2\n"
