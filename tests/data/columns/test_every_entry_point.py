"""Every entry point agrees on what the rows of a user's data are."""

import numpy
import pytest
from chainer.datasets import TupleDataset
from support import Serial

import chainer_ext


class Grid:
    """Like a variable of netCDF4, of which every read is a masked array."""

    def __init__(self, values):
        self._values = numpy.ma.masked_equal(values, -100)
        self.shape, self.dtype = values.shape, values.dtype

    def __len__(self):
        return self.shape[0]

    def __getitem__(self, rows):
        return self._values[rows]


DOORS = {
    "make_iterators": lambda x: chainer_ext.make_iterators(x, None, 4, shuffle=False)[0].next(),
    "iterator": lambda x: Serial(x, 4, shuffle=False).next(),
    "pack": lambda x: chainer_ext.pack(x, n_processes=0)[:],
}


@pytest.mark.parametrize("door", DOORS)
@pytest.mark.parametrize("wrap", [Grid, lambda values: numpy.ma.masked_equal(values, -100)])
def test_a_missing_cell_is_nan_among_floats_and_else_an_error(door, wrap):
    values = numpy.array([[0, 1], [2, -100], [4, 5], [6, 7]])
    rows = numpy.array(DOORS[door](wrap(values.astype("f"))))
    numpy.testing.assert_array_equal(rows, numpy.where(values < 0, numpy.nan, values))
    with pytest.raises(ValueError, match="floats"):
        DOORS[door](wrap(values))


@pytest.mark.parametrize("door", DOORS)
def test_a_series_is_read_by_position_and_a_frame_rounds_no_ids(door):
    frame = pytest.importorskip("pandas").DataFrame({"id": range(4), "x": 0.5}).iloc[::-1]
    rows = DOORS[door](TupleDataset(frame["id"].to_numpy(), frame["id"]))
    assert [tuple(row) for row in rows] == [(3, 3), (2, 2), (1, 1), (0, 0)]
    with pytest.raises(ValueError, match="round"):
        DOORS[door](frame.assign(id=frame["id"] + 2**60))
