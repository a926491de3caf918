"""Tells one dataset from another by a summary of a few examples. Rounding is no difference."""

from __future__ import annotations

import dataclasses
import os
import zlib
from collections.abc import Iterator, Sequence
from typing import TypedDict

import chainer
import numpy

from chainer_ext.batching import ConvertedBatch, is_gpu_array
from chainer_ext.core import Array, EpochKey, Example, Span, Task, background, nests
from chainer_ext.executors import Executor
from chainer_ext.iterators._base import ToggleableShuffling
from chainer_ext.sources import Loader, LoadOptions, holds_generator

_EXAMPLES = 16
_FLOATS = 1 << 14  # Of a larger array, only so many evenly spaced values count.

#: A checksum of all that has no rounding. Then, for each array of floats, a weighted sum of its
#: values and how far rounding may move that.
Summary = list[float]


class Fingerprint(TypedDict):
    """It is stored as JSON."""

    length: int
    #: The seeds of the `EpochDataset`s that the examples were read with.
    seeds: list[int]
    #: None stands for an example that raised. The list is empty if the dataset does not repeat.
    examples: list[Summary | None]


def fingerprint(iterator: ToggleableShuffling, seeds: Sequence[int] = ()) -> Fingerprint:
    """Reads the iterator's dataset as if it had these `seeds`, and leaves both unchanged."""
    dataset, members = iterator._loader.dataset, iterator._epoch_datasets.members
    own = [member.seed for member in members]
    seeds = list(seeds if len(seeds) == len(own) else own)
    found = Fingerprint(length=len(dataset), seeds=seeds, examples=[])
    has_changed = any(x._changes_each_epoch and x._own_epoch != x._first_epoch for x in members)
    if has_changed or not len(dataset) or holds_generator(dataset):
        return found
    indices = numpy.unique(numpy.linspace(0, len(dataset) - 1, _EXAMPLES).astype(numpy.intp))
    task = Task([Span(EpochKey(0), n, indices[n : n + 1]) for n in range(len(indices))], True)
    loader = Loader(dataset, LoadOptions(summarize, 0, True), False)
    executor = iterator._make_executor(loader)
    executor = Executor(loader) if executor.shares_generators else executor
    background.wait()
    try:
        for member, seed in zip(members, seeds):
            member.seed = seed
        first, second = (_read(executor, task, iterator.dataset_timeout) for _ in range(2))
    finally:
        executor.close(1.0)
        for member, seed in zip(members, own):
            member.seed = seed
    return found if summaries_differ(first, second) else {**found, "examples": first}


def _read(executor: Executor, task: Task, timeout: float | None) -> list[Summary | None]:
    batch, bad, _ = executor.load(task, iter(()), timeout)
    summaries = iter(batch.arrays if isinstance(batch, ConvertedBatch) else ())
    failed = {example.position for example in bad}
    return [None if span.position in failed else next(summaries, None) for span in task.spans]


def differ(one: Fingerprint, other: Fingerprint) -> bool:
    return one["length"] != other["length"] or summaries_differ(one["examples"], other["examples"])


def summaries_differ(some: Sequence[Summary | None], others: Sequence[Summary | None]) -> bool:
    return any(
        a[0] != b[0] or any(abs(a[i] - b[i]) > max(a[i + 1], b[i + 1]) for i in range(1, len(a), 2))
        for a, b in zip(some, others)
        if a and b
    )


def summarize(examples: Sequence[Example]) -> list[Summary]:
    summaries = []
    for example in examples:
        checksum, sums = 0, []
        for value in _values(example):
            if isinstance(value, numpy.ndarray) and value.dtype.kind in "fc":
                rounding = max(1e-4, 8 * float(numpy.finfo(value.dtype).eps))
                some = value.flat[:: value.size // _FLOATS + 1]
                some = numpy.nan_to_num(some.real + some.imag, posinf=0, neginf=0).astype(float)
                sums += [
                    float(some @ numpy.random.RandomState(0).standard_normal(len(some))),
                    rounding * float(some @ some) ** 0.5,
                ]
                value = f"floats{value.shape}"
            elif isinstance(value, numpy.ndarray):
                is_whole = value.dtype.kind in "biu"  # Their width is no difference.
                value = (value.astype("<i8") if is_whole else value).tobytes()
            text = value if isinstance(value, bytes) else value.encode(errors="replace")
            checksum = zlib.crc32(text, checksum)
        summaries.append([checksum, *sums])
    return summaries


def _values(example: Example) -> Iterator[str | bytes | Array]:
    """The arrays, numbers and texts in an example. Of other objects, only the class counts."""
    for leaf in nests.leaves(example, nests.is_number_list):
        leaf = leaf.array if isinstance(leaf, chainer.Variable) else leaf
        leaf = leaf.get() if is_gpu_array(leaf) else leaf
        is_array = hasattr(leaf, "__array__") or hasattr(leaf, "__array_interface__")
        if isinstance(leaf, (str, bytes, os.PathLike)):
            yield os.fspath(leaf)
        elif is_array or isinstance(leaf, (int, float, list)):
            array = numpy.asarray(leaf)
            if not (array.dtype.hasobject or array.dtype.names):
                yield array
            elif array.ndim or array.dtype.names:
                yield from _values(tuple(array.tolist()))
        elif dataclasses.is_dataclass(leaf):
            yield from _values([getattr(leaf, field.name) for field in dataclasses.fields(leaf)])
        else:
            yield type(leaf).__name__
