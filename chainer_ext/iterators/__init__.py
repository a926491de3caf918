"""One base that joins the other folders, and a thin class for each executor."""

from chainer_ext.iterators._arguments import Options, WorkerKeywords
from chainer_ext.iterators._base import BaseIterator
from chainer_ext.iterators._error_log import ErrorLog, served_indices
from chainer_ext.iterators._factory import make_iterators
from chainer_ext.iterators._insides import (
    communicator_of,
    fingerprint_of,
    given_seed,
    has_batch_items,
    is_endless,
    is_whole_on_all_ranks,
    length_of,
    ordering_kind,
    rehearsal,
    restart_epoch,
    revive,
    sampler_of,
    unwrap,
)
from chainer_ext.iterators._multiprocess import MultiprocessIterator
from chainer_ext.iterators._multithread import MultithreadIterator
from chainer_ext.iterators._serial import SerialIterator

# ESPnet's two names, and a third to match.
ToggleableShufflingSerialIterator = SerialIterator
ToggleableShufflingMultiprocessIterator = MultiprocessIterator
ToggleableShufflingMultithreadIterator = MultithreadIterator
