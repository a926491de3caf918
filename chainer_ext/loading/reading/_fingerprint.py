"""Tells one training set from another by its length and by a sample of its examples."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, TypedDict

import numpy

from chainer_ext.data.batches import Ragged
from chainer_ext.data.columns import select
from chainer_ext.data.epochs import EpochGroup
from chainer_ext.loading import HeldObjects
from chainer_ext.loading.executors import WorkerOptions
from chainer_ext.loading.reading._reader import Reader
from chainer_ext.loading.reading._summaries import Summary, summaries_differ, summarize
from chainer_ext.protocols import Converter, Dataset, Indices

_EXAMPLES = 16
#: Columns are quick to read, so many more of their rows count: so many, or so many bytes.
_ROWS, _BYTES = 1 << 16, 16 << 20


class Fingerprint(TypedDict, total=False):
    """It is stored as JSON."""

    #: -1 if nothing can be said of the dataset.
    length: int
    #: The seeds of the `EpochDataset`s that the examples were read with.
    seeds: list[int]
    #: None stands for an example that raised. The list is empty if the dataset does not repeat.
    examples: list[Summary | None]
    #: One summary of many rows, for a dataset of columns. Checkpoints of format 2 lack this key,
    #: and their summaries were not made to hold across machines.
    rows: Summary | None


def fingerprint(
    dataset: Dataset, workers: WorkerOptions | None, like: Fingerprint | None = None
) -> Fingerprint:
    """Leaves the dataset unchanged. With `like`, it is read as that fingerprint's dataset was."""
    held_objects = HeldObjects(dataset=dataset)
    group = EpochGroup(dataset, held_objects.epoch_datasets)
    own_seeds = [member.seed for member in group.members]
    seeds = own_seeds
    if like and len(like["seeds"]) in (len(own_seeds), group.n_wrapped):
        seeds = [*like["seeds"], *own_seeds[len(like["seeds"]) :]]
    is_older = like is not None and "rows" not in like
    try:
        for member, seed in zip(group.members, seeds):
            member.seed = seed
        found = Fingerprint(length=group.length(dataset, 0), seeds=seeds, examples=[])
        if group.has_advanced:  # By a snapshot, say, which may have set anything in it.
            return Fingerprint(length=-1, seeds=seeds, examples=[], rows=None)
        if not is_older:
            found["rows"] = _summary_of_rows(dataset, found["length"])
        # Reading a stream would use it up. An older fingerprint's generators were not seeded.
        is_unknown = held_objects.streams or (is_older and held_objects.generators)
        if not is_unknown:
            converter = functools.partial(summarize, across_machines=not is_older)
            first, second = sample(dataset, found["length"], converter, workers, passes=2)
            found["examples"] = [] if summaries_differ(first, second) else first
        return found
    finally:
        for member, seed in zip(group.members, own_seeds):
            member.seed = seed


def sample(
    dataset: Dataset,
    length: int,
    converter: Converter,
    workers: WorkerOptions | None = None,
    passes: int = 1,
) -> list[list[Any]]:
    """For each pass, what `converter` makes of a few examples, or None for one that raises."""
    indices = _spread(length, _EXAMPLES)
    if type(dataset) is list:  # The reader would search all of it for generators.
        dataset = [dataset[index] for index in indices]
        indices = numpy.arange(len(dataset))
    found: list[list[Any]] = [[] for _ in range(passes)]
    options: dict[str, Any] = {"converter": converter, "tolerates_errors": True}
    with Reader(dataset, indices, 1, workers=workers, **options) as reader:
        with suppress(Exception):  # The run will meet the error too, and report it.
            for each in found:
                for _, batch, bad in reader:
                    each.append(None if bad else batch.arrays[0])
    return found


def _spread(length: int, count: int) -> Indices:
    places = numpy.linspace(0, length - 1, count if length else 0)
    return numpy.unique(places.astype(numpy.intp))


def _summary_of_rows(dataset: Dataset, length: int) -> Summary | None:
    def read(count: int) -> list[Any]:
        selection: Any = select(dataset, _spread(length, count))
        layout, columns = selection.stack()
        columns = [x.compact().values if isinstance(x, Ragged) else x for x in columns]
        return [layout.join(columns), sum(getattr(x, "nbytes", 64 * len(x)) for x in columns)]

    with suppress(Exception):  # It has no columns.
        _, size = read(_EXAMPLES)
        rows, _ = read(min(_ROWS, _BYTES * _EXAMPLES // size + 1))
        return summarize([rows], across_machines=True)[0]
    return None


def difference(then: Fingerprint, now: Fingerprint) -> str | None:
    """How the data differs, as far as both fingerprints go."""
    if -1 in (then["length"], now["length"]):
        return None
    if then["length"] != now["length"]:
        return f"had {then['length']:,} examples, and has {now['length']:,} now"
    indices = _spread(now["length"], _EXAMPLES)
    pairs: Sequence[Any] = list(zip(indices, then["examples"], now["examples"]))
    for index, one, other in pairs:
        if summaries_differ([one], [other]):
            return f"has other values now, such as in example {index}"
    if summaries_differ([then.get("rows")], [now.get("rows")]):
        return "has other values now"
    return None
