"""Which indices come next. A position is a value, and each move is a function of it."""

from chainer_ext.ordering._batch_orders import BatchSampler, batch_ordering_for
from chainer_ext.ordering._cursor import Cursor
from chainer_ext.ordering._lengths import LengthBatchSampler
from chainer_ext.ordering._orders import OrderSampler, ordering_for
from chainer_ext.ordering._planner import Planner, Step
from chainer_ext.ordering._samplers import (
    BlockShuffleOrderSampler,
    BucketOrderSampler,
    BufferShuffleOrderSampler,
    Sampler,
)
from chainer_ext.ordering._settings import comparable, setting_names
from chainer_ext.ordering._spares import most_spares, with_spares
from chainer_ext.ordering._weighted import WeightedOrderSampler
