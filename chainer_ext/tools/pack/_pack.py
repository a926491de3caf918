"""Reads a corpus once, into a `PackedDataset`."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Literal

import numpy

from chainer_ext import checks, messages
from chainer_ext.data.columns import as_dataset, is_indexed
from chainer_ext.data.packed import PackedDataset
from chainer_ext.data.packed._format import Version
from chainer_ext.protocols import Example
from chainer_ext.tools.pack import _cache
from chainer_ext.tools.pack._indexed import IndexedCorpus
from chainer_ext.tools.pack._packer import Packer
from chainer_ext.tools.pack._streams import FileCorpus, StreamCorpus
from chainer_ext.user_code import randomness


@checks.known_keywords
def pack(
    dataset: Any,
    path: str | os.PathLike[str] | None = None,
    *,
    n_processes: int | None = None,
    read: Callable[[Any], Iterable[Example]] | None = None,
    exist_ok: bool = False,
    on_error: Literal["raise", "skip"] = "raise",
    version: int | float | str | None = None,
    seed: int | None = None,
) -> PackedDataset:
    """Reads `dataset` once, and keeps its examples as flat columns.

    Examples are arrays, pictures, numbers, lists of numbers, strings and bytes, alone or in tuples
    or mappings.

    Args:
        dataset: Whatever `make_iterators` takes, which workers read; any other iterable, which this
            process reads; or, with `read`, a list of files or of anything else.
        path: A folder to write. None keeps the columns in memory.
        n_processes: By default, one for each usable CPU. 0 reads in this process.
        read: Gives an iterator or a list of the examples of one item of `dataset`. Workers read
            the items side by side.
        exist_ok: Opens the folder if it is there. Without a `version`, the source is first compared
            with it in full, and a difference is a ``ValueError``. Of several jobs, one builds it
            and the others wait.
        on_error: ``"skip"`` leaves out an example of an indexed dataset that raises.
        version: A number or a string that you change whenever the data or its code does. Under
            `exist_ok`, a folder of this version opens at once, and one of another is replaced.
        seed: Fixes the source's random draws. None draws one number from ``numpy.random``.
    """
    if n_processes is not None:
        n_processes = checks.whole("n_processes", n_processes, 0, checks.MAX_WORKERS)
    checks.one_of("on_error", on_error, ("raise", "skip"))
    version = _checked_version(version)
    corpus = _corpus(dataset, read, n_processes, on_error)
    # Also if the folder is only opened, so that the script's later draws are the same either way.
    number = randomness.resolve_seed(seed)
    if path is None:
        return _cache.build(corpus, Packer(), number, None)
    if not exist_ok:
        return _cache.build_new(corpus, Path(path).absolute(), number, version)
    return _cache.open_or_build(corpus, Path(path).resolve(), number, seed is not None, version)


def _checked_version(version: object) -> Version | None:
    version = version.item() if isinstance(version, numpy.generic) else version
    if version is None or isinstance(version, str):
        return version
    if (
        isinstance(version, (int, float))
        and not isinstance(version, bool)
        and abs(version) < math.inf
    ):
        return version
    raise TypeError(f"version must be a number or a string, not {messages.brief(version)}")


def _corpus(dataset: Any, read: Any, n_processes: int | None, on_error: str) -> _cache.Corpus:
    if read is None:
        dataset = as_dataset("dataset", dataset)
        if is_indexed(dataset):
            return IndexedCorpus(dataset, n_processes, on_error)
    if on_error == "skip":
        raise ValueError('on_error="skip" needs an indexed dataset: catch errors where you read')
    if read is None and isinstance(dataset, Iterable):
        return StreamCorpus(dataset)
    if read is None:
        raise TypeError(f"dataset must be indexed or iterable, but is {messages.brief(dataset)}")
    if isinstance(dataset, (str, bytes)) or not isinstance(dataset, Iterable):
        raise TypeError(
            f"with read=, dataset must be a list of items, not {messages.brief(dataset)}. For the "
            "files of a folder, give sorted(Path(folder).glob('*'))"
        )
    items = list(dataset)
    if not items:
        raise ValueError("dataset is empty, so there is nothing to pack")
    return FileCorpus(items, checks.callable_or_none("read", read), n_processes)
