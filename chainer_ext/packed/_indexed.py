"""Packs a dataset that has an index, through one of our iterators."""

from __future__ import annotations

import sys
from typing import Any

from chainer_ext.core import Dataset, progress_bar
from chainer_ext.iterators import (
    MultiprocessIterator,
    SerialIterator,
    ToggleableShuffling,
    fingerprint,
)
from chainer_ext.packed._chunks import encode
from chainer_ext.packed._format import Origin
from chainer_ext.packed._packer import Packer

_BATCH_BYTES = 4 << 20
_FIRST = 4  # The examples in the first batch. Later ones are sized by what that shows.


def is_indexed(dataset: object) -> bool:
    torch = sys.modules.get("torch.utils.data")  # Its streams inherit a `__getitem__` that raises.
    is_stream = torch is not None and isinstance(dataset, torch.IterableDataset)
    return hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__") and not is_stream


class IndexedCorpus:
    def __init__(self, dataset: Dataset, n_processes: int | None, on_error: str) -> None:
        options: dict[str, Any] = {"seed": 0, "on_error": on_error}
        self._iterator: ToggleableShuffling = (
            SerialIterator(dataset, _FIRST, False, False, **options)
            if n_processes == 0
            else MultiprocessIterator(dataset, _FIRST, False, False, n_processes, **options)
        )
        self._iterator._draw_as_rank_0()
        self._iterator.set_epoch(0)  # So that reading it ends no epoch of the dataset.

    def pour(self, packer: Packer) -> None:
        iterator: Any = self._iterator
        total = len(iterator.dataset)

        def where(row: int) -> str:
            return f"the example at index {indices[row]}"

        with iterator, progress_bar("pack", total) as bar:
            for batch in iterator:
                before, indices = packer.size, iterator.indices
                packer.append(encode(list.copy(batch), where), len(batch), where)
                bar.update(indices[-1] + 1 - bar.n)
                fitting = len(batch) * _BATCH_BYTES // (packer.size - before + 1)
                size = max(min(fitting, 2048, total // 16), 1)
                if not size / 4 <= len(batch) <= size * 4:  # A change drops what was loaded ahead.
                    iterator.batch_size = size

    def origin(self) -> Origin:
        found = fingerprint(self._iterator)
        return Origin(name=f"{found['length']} examples", examples=found["examples"])
