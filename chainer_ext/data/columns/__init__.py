"""Turns arrays, tables and Chainer's dataset classes into rows by position, and gathers columns."""

from chainer_ext.data.columns._datasets import (
    as_column,
    as_dataset,
    is_indexed,
    refuse_columns_in_tuple,
)
from chainer_ext.data.columns._hdf5 import is_hdf5, reduce_hdf5
from chainer_ext.data.columns._labels import Labels
from chainer_ext.data.columns._lazy_columns import LazyColumn, take_rows, unmasked
from chainer_ext.data.columns._selection import GATHER_ERRORS, Copies, Selection
from chainer_ext.data.columns._selectors import SELECTORS, plain_arrays, select
from chainer_ext.data.columns._tables import Null, as_lazy, is_lazy_array, is_table
