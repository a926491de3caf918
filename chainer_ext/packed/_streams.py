"""Packs what has no index: a stream, or files with a function that reads one."""

from __future__ import annotations

import hashlib
import math
import os
import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from itertools import islice
from typing import Any

from chainer_ext.core import Example, Scope, call_user_code, checks, nests, progress_bar
from chainer_ext.executors import usable_cpus
from chainer_ext.iterators import MultiprocessIterator, summaries_differ, summarize
from chainer_ext.packed._chunks import Where, encode
from chainer_ext.packed._format import Origin
from chainer_ext.packed._packer import Packer
from chainer_ext.sources import RefillGuard, SharedTables

_STREAM_BYTES = 1 << 19  # Of a batch's values. As Python's objects they take several times that.
_FIRST = 4  # The examples in the first batch. Later ones are sized by what that shows.


#: Takes what `encode` has made of a batch, and its number of examples.
_Deliver = Callable[[Example, int], object]


class StreamedCorpus:
    """The examples that ``read(item)`` yields, item after item."""

    def __init__(
        self, items: list[Any], read: Callable[[Any], Iterable[Example]], n_processes: int | None
    ) -> None:
        self._items, self._read = items, read
        self._n_processes = min(usable_cpus() if n_processes is None else n_processes, len(items))
        #: The summaries of the first examples, once they have been read.
        self._first: list[Any] | None = None
        #: The files in which workers leave what they have read, one for each item under way.
        self._spools: list[str] = []

    def _of(self, number: int) -> str:
        """Names an item at the end of a message."""
        return f" of item {number}, {checks.brief(self._items[number], 400)}"

    def _where(self, number: int, start: int) -> Where:
        return lambda row: f"the example at index {start + row}{self._of(number)}"

    def _run(self, number: int, deliver: _Deliver | None) -> list[Any]:
        """Reads an item, or without `deliver` only its first examples. Returns their summaries."""
        scope = Scope("stream", (number,), 0, 0)
        scope.offset = 0
        guard, count = RefillGuard(None, SharedTables(), math.inf), 0

        def run() -> list[Any]:
            nonlocal count
            examples, size, first = iter(self._read(self._items[number])), _FIRST, list[Any]()
            while batch := guard.collect(islice(examples, size), scope):
                first = summarize(batch) if number == count == 0 else first
                if deliver is None:
                    break
                chunks = encode(batch, self._where(number, count))
                deliver(chunks, len(batch))
                count += len(batch)
                taken = sum(x.nbytes for chunk in nests.leaves(chunks) for x in chunk.pieces)
                size = max(min(len(batch) * _STREAM_BYTES // (taken + 1), 2 * size, 512), 1)
            return first

        try:
            return call_user_code(scope, run)
        except Exception as error:
            checks.add_note(error, f"after {count} or more examples{self._of(number)}")
            raise

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, number: int) -> list[Any]:
        """What a worker does with an item."""
        with open(self._spools[number % len(self._spools)], "r+b") as spool:
            first = self._run(int(number), lambda *batch: pickle.dump(batch, spool, 5))
            pickle.dump(None, spool)
        return first

    def pour(self, packer: Packer) -> None:
        def deliver(chunks: Example, length: int) -> None:
            packer.append(chunks, length, self._where(number, packer.length - start))
            bar.set_postfix(examples=packer.length, refresh=False)

        with progress_bar("pack", len(self), "file") as bar, ExitStack() as workers:
            run = self._start_workers(packer, workers) if self._n_processes else self._run
            for number in range(len(self)):
                start = packer.length
                first = run(number, deliver)
                self._first = first if number == 0 else self._first
                bar.update()

    def _start_workers(
        self, packer: Packer, stack: ExitStack
    ) -> Callable[[int, _Deliver], list[Any]]:
        """Returns what stands for `_run`, to be called for each item in turn."""
        ahead = 2 * self._n_processes  # The most items that the iterator loads ahead.
        spools = [packer.scratch_file() for _ in range(ahead + 2)]
        self._spools = [f"/proc/{os.getpid()}/fd/{spool.fileno()}" for spool in spools]
        iterator = MultiprocessIterator(
            self, 1, False, False, self._n_processes, ahead, dataset_timeout=None, seed=0
        )
        stack.enter_context(iterator)

        def run(number: int, deliver: _Deliver) -> list[Any]:
            try:
                (first,) = iterator.next()
            except RuntimeError as error:  # Such as that of a worker that has died.
                checks.add_note(error, f"while loading the examples{self._of(number)}")
                raise
            with open(self._spools[number % len(spools)], "r+b") as spool:
                while batch := pickle.load(spool):
                    deliver(*batch)
                spool.truncate(1)  # Truncating it to nothing would make ext4 write it to the disk.
            return first  # type: ignore[no-any-return]

        return run

    def _name(self) -> str:
        digest = hashlib.sha256()
        for leaf in (leaf for item in self._items for leaf in nests.leaves(item)):
            is_file = isinstance(leaf, (str, os.PathLike)) and os.path.isfile(leaf)
            digest.update(repr((summarize([leaf]), is_file and os.path.getsize(leaf))).encode())
        return digest.hexdigest()

    def origin(self) -> Origin | None:
        first = self._first
        if first is None:
            first, again = self._run(0, None), self._run(0, None)
            first = [] if summaries_differ(first, again) else first
        return Origin(name=self._name(), examples=first)


class IterableCorpus(StreamedCorpus):
    """One iterable, read in this process."""

    def __init__(self, examples: Iterable[Example]) -> None:
        super().__init__([examples], iter, 0)

    def _of(self, number: int) -> str:
        return ""

    def _name(self) -> str:
        return "stream"

    def pour(self, packer: Packer) -> None:
        def deliver(chunks: Example, length: int) -> None:
            packer.append(chunks, length, self._where(0, packer.length))
            bar.update(length)

        with progress_bar("pack", None) as bar:
            self._first = self._run(0, deliver)

    def origin(self) -> Origin | None:
        is_one_shot = self._first is None and isinstance(self._items[0], Iterator)
        return None if is_one_shot else super().origin()
