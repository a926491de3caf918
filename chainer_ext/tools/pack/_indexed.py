"""Packs a dataset that has an index."""

from __future__ import annotations

import functools

import numpy

from chainer_ext.data.packed._format import Origin
from chainer_ext.iterators import ErrorLog
from chainer_ext.loading import HeldObjects
from chainer_ext.loading.reading import Reader, sample, workers_for
from chainer_ext.messages import progress_bar
from chainer_ext.protocols import Dataset, Indices
from chainer_ext.tools.pack._chunks import encode, size_of
from chainer_ext.tools.pack._comparison import Comparison
from chainer_ext.tools.pack._origins import sketch
from chainer_ext.tools.pack._packer import Packer
from chainer_ext.tools.pack._values import plain_copy

# The batches decide a dataset's random draws, which a stored pack is compared with. So the rule for
# their sizes must stay as it is.
_BATCH_BYTES = 4 << 20
_FIRST = 4  # The examples in the first batch. Later ones are sized by what that shows.
_MAX_ERRORS = 100  # As for an iterator.


class IndexedCorpus:
    def __init__(self, dataset: Dataset, n_processes: int | None, on_error: str) -> None:
        self._dataset = dataset
        self._n_processes = n_processes
        self._on_error = on_error

    def pour(self, target: Packer | Comparison, seed: int, title: str) -> list[int]:
        """Returns the indices of the examples that it has left out."""
        total = len(self._dataset)
        errors = ErrorLog(self._on_error, _MAX_ERRORS, set())
        skipped: list[int] = []
        reader = Reader(
            self._dataset,
            None,
            _FIRST,
            seed=seed,
            workers=workers_for(self._dataset, self._n_processes),
            tolerates_errors=self._on_error == "skip",
            copy=plain_copy,
        )
        with reader, progress_bar(title, total) as bar:
            for indices, batch, bad_examples in reader:
                bar.update(len(indices))
                if failure := errors.excess(bad_examples):
                    raise failure.error
                errors.record(bad_examples)
                left_out = [int(bad.dataset_index) for bad in bad_examples]
                skipped += left_out
                if not batch:
                    continue
                where = functools.partial(_name, numpy.setdiff1d(indices, left_out, True))
                chunks = encode(list.copy(batch), where)
                target.append(chunks, len(batch), where)
                fitting = len(batch) * _BATCH_BYTES // (size_of(chunks) + 1)
                size = max(min(fitting, 2048, total // 16), 1)
                if not size / 4 <= len(batch) <= size * 4:  # A change drops what was loaded ahead.
                    reader.batch_size = size
        return skipped

    def origin(self) -> Origin:
        total = len(self._dataset)
        # A generator that it holds may have another state in each start.
        is_random = HeldObjects(dataset=self._dataset).generators
        examples = [] if is_random else sample(self._dataset, sketch)
        return Origin(name=f"{total} examples", examples=examples)


def _name(indices: Indices, row: int) -> str:
    return f"the example at index {indices[row]}"
