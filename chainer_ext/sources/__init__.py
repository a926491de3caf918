"""How a dataset is read: by columns, by ``__getitems__``, or one example at a time."""

from chainer_ext.sources._columns import SELECTORS, select
from chainer_ext.sources._datasets import as_column, as_dataset, is_indexed
from chainer_ext.sources._hdf5 import is_hdf5, reduce_hdf5
from chainer_ext.sources._holdings import Holdings
from chainer_ext.sources._lazy_columns import LazyColumn, take_rows, unmasked
from chainer_ext.sources._loader import FRESH, Loader, LoadOptions
from chainer_ext.sources._read_ahead import FROZEN, ReadAhead
from chainer_ext.sources._selection import Copies, Selection
from chainer_ext.sources._sink import BadExample, Claims, Failure, Result, Sink
from chainer_ext.sources._sources import Source, is_stored
from chainer_ext.sources._tables import as_lazy, is_lazy_array, is_table
