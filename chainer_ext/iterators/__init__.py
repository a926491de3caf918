"""One cursor, one snapshot format, samplers, and the two iterator classes over them."""

from chainer_ext.iterators._factory import make_iterators
from chainer_ext.iterators._multiprocess import ToggleableShufflingMultiprocessIterator
from chainer_ext.iterators._samplers import BucketOrderSampler, BufferShuffleOrderSampler
from chainer_ext.iterators._serial import ToggleableShufflingSerialIterator

__all__ = [
    "BucketOrderSampler",
    "BufferShuffleOrderSampler",
    "ToggleableShufflingMultiprocessIterator",
    "ToggleableShufflingSerialIterator",
    "make_iterators",
]
