"""Reads a dataset once, into a `PackedDataset`."""

from __future__ import annotations

import os
import threading
from pathlib import Path
from typing import Any

from chainer_ext.core import Dataset, checks
from chainer_ext.iterators import MultiprocessIterator, SerialIterator
from chainer_ext.packed._dataset import PackedDataset
from chainer_ext.packed._folder_packer import FolderPacker
from chainer_ext.packed._packer import Packer
from chainer_ext.sources import as_column

_BATCH_BYTES = 4 << 20
_MOST_EXAMPLES = 2048


def pack(
    dataset: Dataset, path: str | os.PathLike[str] | None = None, *, n_processes: int | None = None
) -> PackedDataset:
    """Reads `dataset` once, in workers, and keeps its examples as flat columns.

    Use it to decode once instead of every epoch, and to keep workers small over lists of objects.

    Args:
        dataset: Its examples are arrays, numbers, strings and bytes, alone or in tuples or dicts.
            Only the first axis of an array may vary.
        path: A folder to write, which must not exist. None keeps the columns in memory.
        n_processes: By default, one for each usable CPU. 0 reads in this process.
    """
    from tqdm import tqdm

    # tqdm's own thread would be there at the fork, and its own lock would fix the start method.
    progress_bar = type("Bar", (tqdm,), {"monitor_interval": 0, "_lock": threading.RLock()})
    dataset = as_column("dataset", dataset)
    if n_processes is not None and not checks.whole("n_processes", n_processes, 0):
        iterator: Any = SerialIterator(dataset, 4, False, False, seed=0)
    else:
        iterator = MultiprocessIterator(dataset, 4, False, False, n_processes, seed=0)
    if not len(dataset):
        raise ValueError("dataset is empty, so there is nothing to pack")
    iterator.set_epoch(0)  # So that reading it ends no epoch of the dataset.
    packer = Packer() if path is None else FolderPacker(Path(path).absolute())
    with packer, iterator, progress_bar(total=len(dataset), desc="pack", unit="example") as bar:
        for batch in iterator:
            before = packer.size
            packer.extend(list.copy(batch))
            bar.update(len(batch))
            fitting = len(batch) * _BATCH_BYTES // (packer.size - before + 1)
            size = max(min(fitting, _MOST_EXAMPLES, len(dataset) // 16), 1)
            if not size / 4 <= len(batch) <= size * 4:  # A change drops what was loaded ahead.
                iterator.batch_size = size
        return packer.finish()
