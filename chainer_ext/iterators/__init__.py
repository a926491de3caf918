"""One base that joins the other folders, and a thin class for each executor."""

from chainer_ext.iterators._base import ToggleableShuffling
from chainer_ext.iterators._factory import make_iterators
from chainer_ext.iterators._fingerprint import (
    Fingerprint,
    Summary,
    differ,
    fingerprint,
    summaries_differ,
    summarize,
)
from chainer_ext.iterators._multiprocess import ToggleableShufflingMultiprocessIterator
from chainer_ext.iterators._multithread import ToggleableShufflingMultithreadIterator
from chainer_ext.iterators._serial import ToggleableShufflingSerialIterator
from chainer_ext.iterators._snapshot import restart_epoch

SerialIterator = ToggleableShufflingSerialIterator
MultiprocessIterator = ToggleableShufflingMultiprocessIterator
MultithreadIterator = ToggleableShufflingMultithreadIterator
