"""Tells one training set from another by its length, and by samples of what it stores.

It computes no example. That could open a file which Chainer's workers are meant to open each for
itself, fill a cache, or depend on a model that has not been loaded yet.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, TypedDict

import chainer
import numpy
from chainer import datasets

from chainer_ext.data.batches import Ragged
from chainer_ext.data.columns import is_indexed, is_table, select
from chainer_ext.data.epochs import EpochGroup
from chainer_ext.loading.reading._reader import spread
from chainer_ext.loading.reading._summaries import Summary, summaries_differ, summarize
from chainer_ext.protocols import Dataset, Example
from chainer_ext.user_code import inspection

_ITEMS = 16
#: Columns are quick to read, so many more of their rows count: so many, or so many bytes.
_ROWS, _BYTES = 1 << 16, 16 << 20
_SEQUENCES = (list, tuple, range, numpy.ndarray, numpy.memmap)


class Fingerprint(TypedDict, total=False):
    """It is stored as JSON."""

    #: -1 if nothing can be said of the dataset.
    length: int
    #: The seeds of the `EpochDataset`s that the length was asked with.
    seeds: list[int]
    #: A summary of each array, list and frame that the examples come from, by its path.
    stored: dict[str, Summary | None]
    #: Checkpoints of format 3 have this in its place: the summary of a dataset of columns.
    rows: Summary | None


def fingerprint(dataset: Dataset, like: Fingerprint | None = None) -> Fingerprint:
    """Leaves the dataset unchanged. With `like`, it is read as that fingerprint's dataset was."""
    group = EpochGroup(dataset)
    own_seeds = [member.seed for member in group.members]
    seeds = own_seeds
    if like and len(like["seeds"]) in (len(own_seeds), group.n_wrapped):
        seeds = [*like["seeds"], *own_seeds[len(like["seeds"]) :]]
    if group.has_advanced:  # By a snapshot, say, which may have set anything in it.
        return Fingerprint(length=-1, seeds=seeds, stored={})
    try:
        for member, seed in zip(group.members, seeds):
            member.seed = seed
        length = group.length(dataset, 0)
        return Fingerprint(length=length, seeds=seeds, stored=dict(_stored(dataset, "", {})))
    finally:
        for member, seed in zip(group.members, own_seeds):
            member.seed = seed


def difference(then: Fingerprint, now: Fingerprint) -> str | None:
    """How the data differs, as far as both fingerprints go."""
    if -1 in (then["length"], now["length"]):
        return None
    if then["length"] != now["length"]:
        return f"had {then['length']:,} examples, and has {now['length']:,} now"
    for path, summary in then.get("stored", {"": then.get("rows")}).items():
        if summaries_differ([summary], [now["stored"].get(path)]):
            return "has other values now" + (f", in dataset{path}" if path else "")
    return None


def _stored(data: Any, path: str, seen: dict[int, object]) -> Iterator[tuple[str, Summary | None]]:
    if id(data) in seen:
        return
    seen[id(data)] = data  # Held, or a later part could get the id of a temporary one.
    # Users' data may fail in any way. The run will meet that error too, and report it.
    with suppress(Exception):
        if summary := _summary_of_columns(data):
            yield path, summary
        elif type(data) in _SEQUENCES or is_table(data):
            yield path, _summary_of_items(data)
        elif is_indexed(type(data)):
            for step, part in _parts(data):
                yield from _stored(part, path + step, seen)


def _parts(dataset: Any) -> list[tuple[str, Any]]:
    """What its examples come from: the datasets that it holds, and all that is as long as it is."""
    if hasattr(type(dataset), "_stored_columns"):
        return [(f"[{n}]", column) for n, column in enumerate(dataset._stored_columns())]
    attributes = inspection.attributes_of(dataset)
    if isinstance(dataset, datasets.SubDataset):
        order = range(len(dataset._dataset)) if dataset._order is None else dataset._order
        own_rows = order[dataset._start : dataset._finish]
        return [("._dataset", dataset._dataset), ("._order", own_rows)]
    if isinstance(dataset, (datasets.TupleDataset, datasets.ConcatenatedDataset)):
        return [(f"[{n}]", part) for n, part in enumerate(attributes.get("_datasets", ()))]
    if isinstance(dataset, datasets.DictDataset):
        return [(f"[{key!r}]", part) for key, part in attributes.get("_datasets", {}).items()]

    parts = {name: x for name, x in attributes.items() if _is_part(x, len(dataset))}
    has_empty_set = any(type(x) is set and not x for x in attributes.values())
    if has_empty_set or any(map(_is_unfilled, parts.values())):
        # It keeps track of a cache, whose array may hold whatever ``numpy.empty`` found in memory.
        parts = {name: x for name, x in parts.items() if not isinstance(x, numpy.ndarray)}
    return [(f".{name}", part) for name, part in parts.items()]


def _is_part(value: Any, length: int) -> bool:
    if isinstance(value, (chainer.dataset.DatasetMixin, datasets.TupleDataset)):
        return True
    if isinstance(value, (str, bytes, dict)) or not is_indexed(type(value)):
        return False
    with suppress(TypeError):  # An array without an axis has no length.
        return len(value) == length
    return False


def _is_unfilled(value: Any) -> bool:
    """Whether this is a flag for each example, of which none is set."""
    if isinstance(value, numpy.ndarray):
        return value.dtype == bool and not value.any()
    return type(value) is list and all(item is False for item in value)


def _summary_of_columns(data: Any) -> Summary | None:
    """None if it has no columns, or only zeros, as a cache has before it is filled."""

    def read(count: int) -> list[Any]:
        selection: Any = select(data, spread(len(data), count))
        layout, columns = selection.stack()
        columns = [x.compact().values if isinstance(x, Ragged) else x for x in columns]
        return [layout.join(columns), sum(getattr(x, "nbytes", 64 * len(x)) for x in columns)]

    if select(data, spread(len(data), 1)) is None:
        return None
    _, size = read(_ITEMS)
    rows, _ = read(min(_ROWS, _BYTES * _ITEMS // size + 1))
    if isinstance(rows, numpy.ndarray) and not rows.any():
        return None
    return summarize([rows], across_machines=True)[0]


def _summary_of_items(data: Any) -> Summary | None:
    """None for a cache, which has None or zeros where it is not filled yet."""
    rows = spread(len(data), _ITEMS)
    if hasattr(data, "iloc"):
        items = data.iloc[rows].to_numpy(object).tolist()
    elif hasattr(data, "__arrow_c_stream__"):  # Those of Polars and Arrow.
        items = [numpy.asarray(data.slice(row, 1)).tolist() for row in rows.tolist()]
    elif type(data) in _SEQUENCES:
        items = [data[row] for row in rows.tolist()]
    else:
        return None  # It lies in a file.
    is_zeros = isinstance(data, numpy.ndarray) and data.dtype.kind in "biufc"
    if is_zeros or any(item is None for item in items):
        return None
    values = inspection.nests.map_leaves(_without_folder, items, inspection.nests.is_number_list)
    return summarize([values], across_machines=True)[0]


def _without_folder(value: Example) -> Example:
    """A job may copy its files to another folder in each start."""
    return os.path.basename(value) if isinstance(value, (str, os.PathLike)) else value
