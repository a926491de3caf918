"""The base of datasets whose items are whole batches."""

from __future__ import annotations

from chainer_ext import checks
from chainer_ext.data.epochs._dataset import EpochDataset
from chainer_ext.protocols import Serializer
from chainer_ext.serializing import whole_number


class BatchedDataset(EpochDataset):
    """An `EpochDataset` whose item i is made from the rows ``self.rows(i)``.

    Subclasses define ``get_example``. Iterate with ``batch_size=1`` and ``unwrap_batch``.

    Args:
        sample_number: How many rows there are.
        batch_size: The rows in an item. The last item may have fewer.
    """

    _has_batches = True
    _batch_size = 0

    def __init__(
        self, sample_number: int, batch_size: int, elapsed_epochs: int = 0, seed: int | None = None
    ) -> None:
        self.sample_number = checks.whole("sample_number", sample_number)
        self._batch_size = checks.whole("batch_size", batch_size)
        super().__init__(elapsed_epochs, seed)

    @property
    def batch_size(self) -> int:
        """The rows in an item. It may be assigned between epochs."""
        return self._batch_size

    @batch_size.setter
    def batch_size(self, value: int) -> None:
        size = checks.whole("batch_size", value)
        self._revision += size != self._batch_size
        self._batch_size = size

    @property
    def steps_per_epoch(self) -> int:
        """The number of items."""
        if not self._batch_size:
            raise TypeError(
                f"{type(self).__name__} must call super().__init__(sample_number, batch_size)"
            )
        return -(-self.sample_number // self._batch_size)

    def __len__(self) -> int:
        return self.steps_per_epoch

    def __repr__(self) -> str:
        rows = getattr(self, "sample_number", 0)
        return f"<{type(self).__name__}: {rows:,} rows in items of {self._batch_size:,}>"

    def rows(self, index: int) -> slice:
        """The rows of an item, as a slice to index arrays with."""
        start = checks.position(index, len(self)) * self._batch_size
        return slice(start, min(start + self._batch_size, self.sample_number))

    def serialize(self, serializer: Serializer) -> None:
        super().serialize(serializer)
        self.batch_size = whole_number(serializer, "batch_size", self._batch_size, 1)
