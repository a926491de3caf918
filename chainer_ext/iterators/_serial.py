"""The iterator that loads in the trainer's process."""

from __future__ import annotations

import chainer

from chainer_ext.iterators._base import BaseIterator


class SerialIterator(BaseIterator, chainer.iterators.SerialIterator):  # type: ignore[misc]
    """Chainer's ``SerialIterator``, seeded, exactly resumable, with shuffling that can be toggled.

    Args:
        dataset: Anything with ``__len__`` and ``__getitem__``, a frame, or a dict of columns.
        batch_size: The examples in a batch. It may be assigned later.
        repeat: If false, stops after one epoch.
        shuffle: If false, serves in index order until `start_shuffle`.
        order_sampler: Draws each epoch's order while shuffling.
        seed: Fixes the order and the randomness of all code that the iterator calls.
            None draws one from ``numpy.random``.
        last_batch: At an epoch's end, ``"wrap"`` fills the batch from the next epoch,
            ``"short"`` serves what is left, and ``"drop"`` leaves it out.
        converter: Runs on each batch where it is loaded. The batch then holds the result in
            ``.arrays``, and has no rows.
        batch_sampler: Chooses whole batches, in place of `batch_size`: a list of lists of indices,
            or a callable ``(epoch, shuffle) -> batches`` such as `LengthBatchSampler`.
        shard: ``(rank, size)``, or a ChainerMN communicator. Each step takes the next ``size``
            batches that one process would serve, and this iterator serves the ``rank``-th.
        on_error: If the dataset raises, ``"skip"`` leaves the example out, and ``"replace"`` serves
            another in its place.
        max_errors: How many examples may fail before the exception is raised all the same.
        on_resize: ``"restart_epoch"`` loads a snapshot of a dataset of another size, and starts
            the current epoch afresh.

    Attributes:
        examples_served: How many examples it has served.
        seconds_waited: How long its callers have spent in ``next()``.
        shard: Its ``(rank, size)``, or None.
    """
