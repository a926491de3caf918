"""Packs what has no index: a stream, or files with a function that reads one."""

from __future__ import annotations

import functools
import hashlib
import os
import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any

from chainer_ext import messages
from chainer_ext.data.packed._format import Origin
from chainer_ext.loading import HeldObjects
from chainer_ext.loading.reading import Reader, summarize, workers_for
from chainer_ext.messages import progress_bar
from chainer_ext.protocols import Example, T
from chainer_ext.tools.pack._chunks import Where, encode, size_of
from chainer_ext.tools.pack._comparison import Comparison, Difference
from chainer_ext.tools.pack._origins import sketch
from chainer_ext.tools.pack._packer import Packer
from chainer_ext.tools.pack._values import plain_copy
from chainer_ext.user_code.calling import Scope, background, call_user_code
from chainer_ext.user_code.inspection import nests
from chainer_ext.user_code.randomness import HeldGenerators

_STREAM_BYTES = 1 << 19  # Of a batch's values. As Python's objects they take several times that.
_FIRST = 4  # The examples in the first batch. Later ones are sized by what that shows.

#: Takes what `encode` has made of a batch, and its number of examples.
_Deliver = Callable[[Example, int], object]


class FileCorpus:
    """The examples that ``read(item)`` yields, item after item. To workers it is a dataset."""

    def __init__(
        self, items: list[Any], read: Callable[[Any], Iterable[Example]], n_processes: int | None
    ) -> None:
        self._items = items
        self._read = read
        self._n_processes = n_processes
        self._seed = 0
        self._scratch: Path | None = None
        self._keys = HeldObjects(read=read).generators.take_keys()
        #: The generators that `read` holds, and the process that has found them.
        self._held: tuple[int, HeldGenerators] | None = None

    def _of(self, number: int) -> str:
        """Names an item at the end of a message."""
        return f" of item {number}, {messages.brief(self._items[number], 400)}"

    def _where(self, number: int, start: int) -> Where:
        return lambda row: f"the example at index {start + row}{self._of(number)}"

    def _examples(self, number: int) -> Iterator[Example]:
        """Each is copied before the next is asked for, since a reader may refill its memory."""
        found = self._read(self._items[number])
        if not isinstance(found, (Iterator, list)):
            raise TypeError(
                f"read must give an iterator or a list of examples, but has given "
                f"{messages.brief(found)}. If that is one example, return [it], and if it holds "
                "several, iter(it)"
            )
        return map(plain_copy, found)

    def _seeded(self, number: int, seed: int, function: Callable[[], T]) -> T:
        if self._held is None or self._held[0] != os.getpid():
            self._held = os.getpid(), HeldObjects(read=self._read).generators
            self._held[1].set_keys(self._keys)
        key = (seed, number) if seed else (number,)  # Packs of format 2 were drawn without a seed.
        scope = Scope("stream", key, 0, 0, self._held[1])
        scope.offset = 0
        background.wait()
        return call_user_code(scope, function)

    def _run(self, number: int, deliver: _Deliver) -> None:
        """Reads an item."""
        count = 0

        def run() -> None:
            nonlocal count
            examples = self._examples(number)
            size = _FIRST
            while batch := list(islice(examples, size)):
                chunks = encode(batch, self._where(number, count))
                deliver(chunks, len(batch))
                count += len(batch)
                fitting = len(batch) * _STREAM_BYTES // (size_of(chunks) + 1)
                size = max(min(fitting, 2 * size, 512), 1)

        try:
            self._seeded(number, self._seed, run)
        except Exception as error:
            if not isinstance(error, Difference):
                messages.add_note(error, f"after {count} or more examples{self._of(number)}")
            raise

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, number: int) -> Path | list[tuple[Example, int]]:
        """What a worker does with an item. On the disk, memory stays flat however large that is."""
        if self._scratch is None:
            batches: list[Any] = []
            self._run(int(number), lambda *batch: batches.append(batch))
            return batches
        path = self._scratch / f"{number}.spool"
        with open(path, "wb") as spool:
            self._run(int(number), lambda *batch: pickle.dump(batch, spool, 5))
        return path

    def pour(self, target: Packer | Comparison, seed: int, title: str) -> list[int]:
        def deliver(chunks: Example, length: int) -> None:
            target.append(chunks, length, self._where(number, target.length - start))
            bar.set_postfix(examples=target.length, refresh=False)

        self._seed = seed
        self._scratch = target.scratch
        with progress_bar(title, len(self), "file") as bar, ExitStack() as stack:
            run = self._start_workers(stack) or self._run
            for number in range(len(self)):
                start = target.length
                run(number, deliver)
                bar.update()
        return []

    def _start_workers(self, stack: ExitStack) -> Callable[[int, _Deliver], None] | None:
        """Returns what stands for `_run`, to be called for each item in turn."""
        workers = workers_for(self, self._n_processes)
        if workers is None:
            return None
        count = min(workers.n_workers, len(self))
        workers = workers._replace(n_workers=count)
        reader = Reader(
            self, None, 1, workers=workers, copy=_same, timeout=None, prefetch=2 * count
        )
        return functools.partial(self._receive, iter(stack.enter_context(reader)))

    def _receive(self, readings: Iterator[Any], number: int, deliver: _Deliver) -> None:
        try:
            (result,) = next(readings).batch
        except RuntimeError as error:  # Such as that of a worker that has died.
            messages.add_note(error, f"while loading the examples{self._of(number)}")
            raise
        if isinstance(result, list):
            for batch in result:
                deliver(*batch)
            return
        with open(result, "rb") as spool:
            while spool.peek(1):
                deliver(*pickle.load(spool))
        result.unlink()

    def origin(self) -> Origin | None:
        digest = hashlib.sha256()
        for leaf in nests.leaves(self._items):
            digest.update(repr(summarize([leaf])).encode())
            if isinstance(leaf, (str, bytes, os.PathLike)) and os.path.exists(leaf):
                status = os.stat(leaf)
                digest.update(f"{status.st_size} {status.st_mtime_ns}".encode())
        examples = []
        # Reading would use an iterator up, and a generator may have another state in each start.
        if not isinstance(self._items[0], Iterator) and not self._keys:
            examples = self._seeded(0, 0, lambda: sketch(list(islice(self._examples(0), _FIRST))))
        return Origin(name=digest.hexdigest(), examples=examples)


def _same(result: T) -> T:
    return result


class StreamCorpus(FileCorpus):
    """One iterable, read in this process."""

    def __init__(self, examples: Iterable[Example]) -> None:
        super().__init__([examples], iter, 0)

    def _of(self, number: int) -> str:
        return ""

    def pour(self, target: Packer | Comparison, seed: int, title: str) -> list[int]:
        def deliver(chunks: Example, length: int) -> None:
            target.append(chunks, length, self._where(0, target.length))
            bar.update(length)

        self._seed = seed
        with progress_bar(title, None) as bar:
            self._run(0, deliver)
        return []

    def origin(self) -> None:
        """Nothing can be told without using the stream up."""
