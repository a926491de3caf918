"""Very large batches, gathered on demand from resampled rows."""

from __future__ import annotations

from typing import Any

import numpy

from chainer_ext.core import Example, Indices, checks, seeding
from chainer_ext.datasets._batched import BatchedDataset
from chainer_ext.datasets._epoch import EpochDataset
from chainer_ext.datasets._split import Split


class BootstrapDataset(EpochDataset):
    """A view whose item i is ``(features, labels)`` of `virtual_batch_size` resampled rows.

    An item depends on the seed, the epoch, i and the MPI rank alone. Iterate with
    ``batch_size=1`` and ``unwrap_batch``.

    Args:
        features: An array, or a list, tuple or dict of arrays. Items keep this shape.
        labels: Likewise.
        n_virtual_batches: The length of the view.
        virtual_batch_size: The rows in an item, a multiple of `real_batch_size`.
        real_batch_size: The rows in a block.
        validation_size: How many rows to hold out for `validation`.
        seed: Fixes the held-out rows and every item.
        scheme: ``"blocks"``: each epoch cuts the permuted rows into blocks, and each item draws
            distinct ones. ``"partition"``: an epoch's items are disjoint. ``"replacement"``: rows
            are drawn with replacement.
        device: Where to move the arrays once, and gather. None leaves them where they are.

    Attributes:
        validation: The held-out rows in batches of `virtual_batch_size`, or None if there are none.
    """

    _EPOCHS_KEPT = 1  # Each takes 8 bytes a row.

    def __init__(
        self,
        features: Any,
        labels: Any,
        n_virtual_batches: int,
        virtual_batch_size: int,
        real_batch_size: int,
        validation_size: int | None = 0,
        seed: int | None = 12345,
        *,
        scheme: str = "blocks",
        device: Any = None,
    ) -> None:
        self._count = checks.whole("n_virtual_batches", n_virtual_batches, 1, checks.MAX_EPOCH)
        self._size = checks.whole("virtual_batch_size", virtual_batch_size, 1, 2**30)
        self._block = checks.whole("real_batch_size", real_batch_size)
        self._scheme = checks.one_of("scheme", scheme, ("blocks", "partition", "replacement"))
        if self._size % self._block:
            raise ValueError(
                f"virtual_batch_size={self._size} must be a multiple of "
                f"real_batch_size={self._block}"
            )
        self._split = split = Split(features, labels, validation_size, device)

        needed, reason = {
            "blocks": (self._size, f"virtual_batch_size={self._size}"),
            "partition": (
                self._count * self._size,
                f"a partition into n_virtual_batches={self._count} of "
                f"virtual_batch_size={self._size}",
            ),
            "replacement": (1, "drawing with replacement"),
        }[self._scheme]
        if split.length - split.validation_size < needed:
            raise ValueError(
                f"{split.length} rows less validation_size={split.validation_size} are too few "
                f"to train on: {reason} needs {needed}"
            )
        super().__init__(seed=seed)
        self.validation = Validation(split, self._size) if split.validation_size else None

    # The split holds the seed, so the validation view follows when a snapshot changes it.
    @property
    def seed(self) -> int:
        return self._split.seed

    @seed.setter
    def seed(self, value: int) -> None:
        self._split.seed = value

    def __len__(self) -> int:
        return self._count

    def get_example(self, index: int) -> Example:
        return self._split[self.indices(index)]

    def prepare_epoch(self, epoch: int) -> Indices:
        return self._split.training_rows(seeding.bits("rows", self.seed, self._rank, epoch))

    def _prepare(self, epoch: int) -> Indices:
        if type(self).prepare_epoch is BootstrapDataset.prepare_epoch:
            return self.prepare_epoch(epoch)  # It needs no global generator, so any thread may.
        return super()._prepare(epoch)  # type: ignore[no-any-return]

    def indices(self, index: int) -> Indices:
        """The row numbers of an item in the current epoch."""
        index = checks.position(index, self._count)
        rows: Indices = self.epoch_state
        if self._scheme == "partition":
            rows = rows[index * self._size : (index + 1) * self._size].copy()
        elif self._scheme == "replacement":
            rows = rows.take(self.rng(index).integers(len(rows), size=self._size))
        else:
            blocks = rows[: len(rows) - len(rows) % self._block].reshape(-1, self._block)
            rows = blocks[self.rng(index).choice(len(blocks), self._size // self._block, False)]
        return rows.ravel()

    def out_of_bag(self) -> Indices:
        """The training rows that no item of the current epoch uses, in ascending order."""
        unused = numpy.ones(self._split.length, bool)
        unused[self._split.validation_rows()] = False
        for index in range(self._count):
            unused[self.indices(index)] = False
        return numpy.flatnonzero(unused)


class Validation(BatchedDataset):
    """The held-out rows of a `BootstrapDataset`, in ascending order."""

    def __init__(self, split: Split, batch_size: int) -> None:
        super().__init__(split.validation_size, batch_size, seed=0)
        self._split = split

    def get_example(self, index: int) -> Example:
        return self._split[self.indices(index)]

    def indices(self, index: int) -> Indices:
        """The row numbers of an item."""
        return self._split.validation_rows()[self.rows(index)].copy()
