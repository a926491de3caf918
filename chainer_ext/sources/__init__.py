"""How a dataset is read: by columns, by ``__getitems__``, or one example at a time."""

from chainer_ext.sources._holdings import Holdings
from chainer_ext.sources._loader import FRESH, Loader, LoadOptions
from chainer_ext.sources._read_ahead import FROZEN, ReadAhead
from chainer_ext.sources._sink import BadExample, Claims, Failure, Result, Sink
from chainer_ext.sources._sources import Source, is_stored
