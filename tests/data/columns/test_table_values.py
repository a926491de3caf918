"""A row of a pandas, Polars or Arrow column is what that library says, or it is refused by name."""

import datetime
import decimal
import math

import numpy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import chainer_ext

TEXT = st.sampled_from(["", "a", "bé", "c"])
#: By the name of an Arrow type.
VALUES = {
    "int8": st.integers(-128, 127),
    "int64": st.sampled_from([0, -3, 2**53 + 1, -(2**63)]),
    "uint64": st.sampled_from([0, 5, 2**64 - 1]),
    "float32": st.sampled_from([0.5, -2.0, math.inf]),
    "float64": st.sampled_from([0.1, 2.0, math.nan]),
    "bool_": st.booleans(),
    "string": TEXT,
    "large_string": TEXT,
    "binary": TEXT.map(str.encode),
    "date32": st.dates(datetime.date(1900, 1, 1), datetime.date(2100, 1, 1)),
    "timestamp": st.datetimes(datetime.datetime(1900, 1, 1), datetime.datetime(2100, 1, 1)),
    "duration": st.integers(-9, 9).map(lambda n: datetime.timedelta(n, 1)),
    "decimal128": st.sampled_from(["0.10", "12345678901234567.89"]).map(decimal.Decimal),
}
ARGUMENTS = {"timestamp": ["ns"], "duration": ["us"], "decimal128": [20, 2]}


def nullable(values):
    return st.one_of(*[values] * 5, st.none())


@st.composite
def types(draw, arrow, depth=2):
    """An Arrow type, and a strategy for its values."""
    wrapper = draw(
        st.sampled_from(["none"] * 2 + ["list", "large", "pair", "struct"] * bool(depth))
    )
    if wrapper == "none":
        name = draw(st.sampled_from(list(VALUES)))
        return getattr(arrow, name)(*ARGUMENTS.get(name, [])), VALUES[name]
    kind, values = draw(types(arrow, depth - 1))
    values = nullable(values) if draw(st.booleans()) else values
    if wrapper == "struct":
        return arrow.struct({"a": kind, "b": arrow.float64()}), st.builds(
            dict, a=values, b=st.just(0.5)
        )
    if wrapper == "pair":
        return arrow.list_(kind, 2), st.lists(values, min_size=2, max_size=2)
    return (arrow.list_ if wrapper == "list" else arrow.large_list)(kind), st.lists(
        values, max_size=3
    )


@st.composite
def columns(draw, arrow):
    kind, values = draw(types(arrow))
    values = nullable(values) if draw(st.booleans()) else values
    is_encoded = not kind.num_fields and draw(st.booleans())
    chunks = []
    for rows in draw(st.lists(st.lists(values, min_size=2, max_size=5), min_size=1, max_size=3)):
        chunk = arrow.array(rows, kind)
        if is_encoded:
            chunk = chunk.dictionary_encode(draw(st.sampled_from(["mask", "encode"])))
        chunks.append(chunk[draw(st.integers(0, 1)) :])
    return chunks[0] if len(chunks) == 1 else arrow.chunked_array(chunks)


def plain(value):
    """Python's own values, with None for a null or NaN, and a struct as the list of its fields."""
    if isinstance(value, (numpy.datetime64, numpy.timedelta64)):
        value = value.astype(value.dtype.str.replace("ns", "us"))
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, (list, tuple, numpy.ndarray)):
        return list(map(plain, value))
    value = value.item() if isinstance(value, numpy.generic) else value
    if type(value).__name__ in ("NAType", "NaTType") or value != value:
        return None
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date()
    return value


LIBRARIES = {
    "pyarrow": (lambda _, column: column, lambda column: column.to_pylist()),
    "polars": (lambda polars, column: polars.Series(column), lambda column: column.to_list()),
    "pandas": (lambda _, column: column.to_pandas(), lambda column: column.tolist()),
    "pandas over Arrow": (
        lambda pandas, column: column.to_pandas(types_mapper=pandas.ArrowDtype),
        lambda column: column.tolist(),
    ),
    "pandas nullable": (
        lambda _, column: column.to_pandas().convert_dtypes(),
        lambda column: column.tolist(),
    ),
}


@pytest.mark.filterwarnings("error:train", "ignore:invalid value")
@pytest.mark.parametrize("name", LIBRARIES)
def test_each_row_is_equal_or_refused_by_name(name):
    arrow, library = pytest.importorskip("pyarrow"), pytest.importorskip(name.split()[0])
    (convert, to_python), served = LIBRARIES[name], []

    @settings(max_examples=200)
    @given(columns(arrow))
    def check(source):
        try:
            column = convert(library, source)
            expected = plain(to_python(column))
        except Exception:  # The library itself has no such column.
            return
        try:
            iterator, _ = chainer_ext.make_iterators(
                {"column": column}, None, len(column), shuffle=False
            )
        except (ValueError, RuntimeWarning) as error:
            assert "train['column']" in str(error)
        else:
            for row, value in zip(iterator.next(), expected):
                if value is None:  # A null in place of a vector of floats is a vector of NaN.
                    assert set(numpy.ravel(plain(row["column"]))) == {None}
                else:
                    assert plain(row["column"]) == value
            served.append(column)

    check()
    assert len(served) > 60
