"""Which indices come next. A position is a value, and each move is a function of it."""

from chainer_ext.iterators.ordering._batch_orders import BatchSampler, batch_ordering_for
from chainer_ext.iterators.ordering._cursor import Cursor
from chainer_ext.iterators.ordering._lengths import LengthBatchSampler
from chainer_ext.iterators.ordering._orders import OrderSampler, ordering_for
from chainer_ext.iterators.ordering._planner import Planner, Step
from chainer_ext.iterators.ordering._samplers import (
    BlockShuffleOrderSampler,
    BucketOrderSampler,
    BufferShuffleOrderSampler,
    Sampler,
)
from chainer_ext.iterators.ordering._settings import comparable, setting_names
from chainer_ext.iterators.ordering._substitutes import most_substitutes, with_substitutes
from chainer_ext.iterators.ordering._weighted import WeightedOrderSampler
