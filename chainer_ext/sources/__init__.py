"""How a dataset is read: by columns, by ``__getitems__``, or one example at a time."""

from chainer_ext.sources._columns import SELECTORS
from chainer_ext.sources._held_generators import holds_generator, warn_of_held_generator
from chainer_ext.sources._lazy_columns import LazyColumn, take_rows
from chainer_ext.sources._loader import Loader, LoadOptions
from chainer_ext.sources._refills import RefillGuard, SharedTables
from chainer_ext.sources._selection import Copies, Selection
from chainer_ext.sources._sink import BadExample, Claims, Failure, Result, Sink
from chainer_ext.sources._sources import Source
from chainer_ext.sources._tables import as_column, as_lazy, by_rows, is_lazy_array, is_table
