"""Reads a corpus once, into a `PackedDataset`."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Union

from chainer_ext.core import Example, checks
from chainer_ext.files import locked
from chainer_ext.iterators import summaries_differ
from chainer_ext.packed._dataset import PackedDataset
from chainer_ext.packed._folder_packer import FolderPacker
from chainer_ext.packed._indexed import IndexedCorpus, is_indexed
from chainer_ext.packed._packer import Packer
from chainer_ext.packed._streams import IterableCorpus, StreamedCorpus
from chainer_ext.sources import as_column

_Corpus = Union[IndexedCorpus, StreamedCorpus]


def pack(
    dataset: Any,
    path: str | os.PathLike[str] | None = None,
    *,
    n_processes: int | None = None,
    read: Callable[[Any], Iterable[Example]] | None = None,
    exist_ok: bool = False,
    on_error: str = "raise",
) -> PackedDataset:
    """Reads `dataset` once, and keeps its examples as flat columns.

    Examples are arrays, numbers, lists of numbers, strings and bytes, alone or in tuples or dicts.

    Args:
        dataset: An indexed dataset, which workers read; any other iterable, which this process
            reads; or, with `read`, a list of files or of anything else.
        path: A folder to write. None keeps the columns in memory.
        n_processes: By default, one for each usable CPU. 0 reads in this process.
        read: Yields the examples of one item of `dataset`. Workers read the items side by side.
        exist_ok: Opens the folder if it is there, and raises a ``ValueError`` if it was packed
            from something else. Of several jobs, one builds it and the others wait.
        on_error: ``"skip"`` leaves out an example of an indexed dataset that raises.
    """
    if n_processes is not None:
        n_processes = checks.whole("n_processes", n_processes, 0, checks.MAX_WORKERS)
    checks.one_of("on_error", on_error, ("raise", "skip"))
    corpus = _corpus(dataset, read, n_processes, on_error)
    if path is None:
        return _build(corpus, Packer())
    folder = Path(path).absolute()
    if not exist_ok:
        return _build(corpus, FolderPacker(folder))
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with locked(folder.with_name(f".{folder.name}.lock")):
            try:
                return _build(corpus, FolderPacker(folder))
            except OSError:
                if not folder.exists():  # If it does, another job has built it meanwhile.
                    raise
    packed = PackedDataset(folder)
    if _is_stale(packed, corpus):
        raise ValueError(f"{folder} was packed from other data: delete it, or give another path")
    return packed


def _is_stale(packed: PackedDataset, corpus: _Corpus) -> bool:
    """A folder of format 1 has no origin, and neither has a corpus that can be read only once."""
    if not (then := packed._origin) or not (now := corpus.origin()):
        return False
    return then["name"] != now["name"] or summaries_differ(then["examples"], now["examples"])


def _corpus(dataset: Any, read: Any, n_processes: int | None, on_error: str) -> _Corpus:
    dataset = as_column("dataset", dataset) if read is None else dataset
    if read is None and is_indexed(dataset):
        return IndexedCorpus(dataset, n_processes, on_error)
    if on_error == "skip":
        raise ValueError('on_error="skip" needs an indexed dataset: catch errors where you read')
    if read is None and isinstance(dataset, Iterable):
        return IterableCorpus(dataset)
    if read is None:
        raise TypeError(f"dataset must be indexed or iterable, but is {checks.brief(dataset)}")
    if isinstance(dataset, (str, bytes)) or not isinstance(dataset, Iterable):
        raise TypeError(f"with read=, dataset must be a list of items, not {checks.brief(dataset)}")
    if not (items := list(dataset)):
        raise ValueError("dataset is empty, so there is nothing to pack")
    return StreamedCorpus(items, checks.callable_or_none("read", read), n_processes)


def _build(corpus: _Corpus, packer: Packer) -> PackedDataset:
    with packer:
        corpus.pour(packer)
        if not packer.length:
            raise ValueError("dataset is empty, so there is nothing to pack")
        return packer.finish(corpus.origin)
