"""The snapshot of an iterator, in our format or in Chainer's."""

from __future__ import annotations

import json
import math
from collections.abc import MutableMapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy

from chainer_ext.iterators.ordering import Cursor
from chainer_ext.loading import EpochKey, EpochPlan
from chainer_ext.protocols import Array, Indices, Serializer
from chainer_ext.serializing import as_bytes

FORMAT = 4
_PREFIX = "chainer_ext_"
_NONE = numpy.empty(0, numpy.intp)


class Held(NamedTuple):
    """The random generators that the dataset and the converter hold, by their paths."""

    rank: int
    keys: dict[str, int]
    states: dict[str, str]


class Snapshot(NamedTuple):
    cursor: Cursor
    previous_epoch_detail: float | None
    #: Whether the state of a sampler lies beside these keys, and that of how many datasets.
    sampler_saved: bool = False
    datasets_saved: int = 0
    failed: Indices = _NONE
    #: How many generators of the sampler lie beside these keys.
    generators_saved: int = 0
    #: Whether the dataset has been seen to refill its memory.
    refills: bool = False
    held: Held | None = None


def _entries(snapshot: Snapshot) -> dict[str, object]:
    cursor = snapshot.cursor
    return {
        "current_position": cursor.current_position,
        "epoch": cursor.epoch,
        "is_new_epoch": cursor.is_new_epoch,
        "order": cursor.plan.indices(),  # Chainer's iterators need one if they shuffle.
        "previous_epoch_detail": snapshot.previous_epoch_detail,
        "chainer_ext_format": FORMAT,
        "chainer_ext_epoch_size": cursor.plan.size,
        "chainer_ext_sampler_saved": snapshot.sampler_saved,
        "chainer_ext_datasets_saved": snapshot.datasets_saved,
        "chainer_ext_seed": numpy.uint64(cursor.key.seed),
        "chainer_ext_dataset_size": cursor.plan.dataset_size,
        "chainer_ext_shuffling": cursor.shuffling,
        "chainer_ext_passes": cursor.key.epoch,
        "chainer_ext_attempt": cursor.key.restarts,
        "chainer_ext_pinned": cursor.is_pinned,
        "chainer_ext_sampled": cursor.plan.sampled,
        "chainer_ext_cuts": _NONE if cursor.plan.cuts is None else cursor.plan.cuts,
        "chainer_ext_failed": snapshot.failed,
        "chainer_ext_generators_saved": snapshot.generators_saved,
        "chainer_ext_refills": snapshot.refills,
        "chainer_ext_held": as_bytes(snapshot.held),
    }


def write(serializer: Serializer, snapshot: Snapshot) -> None:
    for key, value in _entries(snapshot).items():
        serializer(key, value)


def read(serializer: Serializer, current: Snapshot, has_sampler: bool) -> Snapshot | None:
    """What was saved, or None if a lenient load finds nothing. It may be of another dataset."""
    found: dict[str, object] = {}
    passed_over = {}
    for key, value in {**_entries(current), "_order": None}.items():
        with suppress(KeyError):
            if (stored := serializer(key, None)) is not None:  # With None, no shape is presumed.
                found[key] = stored
            elif value is not None and serializer(key, 0) is not None:
                passed_over[key] = value  # By `ignore_names` or `strict=False`: it keeps its value.
    if not found and passed_over:
        return None
    is_ours = any(key.startswith(_PREFIX) for key in found)
    if not getattr(serializer, "strict", True) and ("_order" in found or not is_ours):
        passed_over.pop("order", None)  # Chainer saves none for an unshuffled epoch.
    if "order" in passed_over:  # What describes the order goes with it.
        for key in ("chainer_ext_epoch_size", "chainer_ext_sampled", "chainer_ext_cuts"):
            found[key] = _entries(current)[key]
    saved = {
        key.removeprefix(_PREFIX): numpy.asarray(value)
        for key, value in {**passed_over, **found}.items()
    }
    version = _number(saved, "format", least=1) if is_ours else None
    if version == 1:
        saved.update(cuts=_NONE, failed=_NONE)  # All that format 2 added.
    if version in (1, 2):
        saved.update(generators_saved=numpy.asarray(0))  # All that format 3 added.
    if version in (1, 2, 3):
        saved.update(refills=numpy.asarray(False), held=as_bytes(None))  # All that format 4 added.
    elif is_ours and version != FORMAT:
        raise ValueError(
            f"the iterator's snapshot has format {version}, but this chainer_ext reads formats "
            f"up to {FORMAT}: upgrade chainer_ext"
        )
    previous = None
    if "previous_epoch_detail" in saved:
        previous = _number(saved, "previous_epoch_detail", kinds="fiu", least=-1)
    if not is_ours:
        snapshot = Snapshot(_read_chainers(saved, current.cursor, has_sampler), previous)
    else:
        snapshot = Snapshot(
            _read_ours(saved),
            previous,
            _flag(saved, "sampler_saved"),
            _number(saved, "datasets_saved"),
            _indices(saved, "failed"),
            _number(saved, "generators_saved"),
            _flag(saved, "refills"),
            _held(saved),
        )
    _check_order(snapshot.cursor, has_sampler)
    return snapshot


def _read_ours(saved: dict[str, Array]) -> Cursor:
    if _order(saved) is None:
        raise damaged("order is missing")
    plan = EpochPlan(_number(saved, "dataset_size"), _order(saved), _flag(saved, "sampled"))
    if plan.size != _number(saved, "epoch_size"):
        raise damaged(f"order has {plan.size} indices, not {saved['epoch_size']}")
    shuffling = _flag(saved, "shuffling")
    if len(cuts := _indices(saved, "cuts")):
        position = _number(saved, "current_position")
        if cuts[-1] != plan.size or numpy.diff(cuts, prepend=0).min() < 1:
            raise damaged("cuts do not divide the order")
        if position and position not in cuts:
            raise damaged(f"current_position is {position}, which lies within a batch")
        plan = plan._replace(cuts=cuts)
    elif not shuffling and _in_order(plan):
        plan = plan._replace(order=None)
    key = EpochKey(_number(saved, "seed"), _number(saved, "passes"), _number(saved, "attempt"))
    return Cursor(*_position(saved), plan, key, shuffling, _flag(saved, "pinned"))


def _read_chainers(saved: dict[str, Array], current: Cursor, has_sampler: bool) -> Cursor:
    plan = EpochPlan(current.plan.dataset_size, _order(saved))
    # Chainer saves no dataset size. The order's shows it, unless a sampler sets that.
    if not has_sampler:
        plan = plan._replace(dataset_size=plan.size)
    elif plan.order is not None and current.plan.sampled and plan.size != current.plan.size:
        raise ValueError(
            f"the snapshot's epoch has {plan.size} examples, "
            f"but this iterator's has {current.plan.size}"
        )
    # An order that happens to be in index order does not show whether it was shuffled.
    shuffling = plan.order is not None and (current.shuffling or not _in_order(plan))
    key = EpochKey(current.key.seed, _number(saved, "epoch"))
    return Cursor(*_position(saved), plan._replace(sampled=shuffling), key, shuffling)


def _held(saved: dict[str, Array]) -> Held | None:
    if "held" not in saved:
        raise damaged("held is missing")
    try:
        found = json.loads(saved["held"].tobytes())
        return None if found is None else Held(int(found[0]), dict(found[1]), dict(found[2]))
    except (LookupError, TypeError, ValueError) as error:
        raise damaged(f"held cannot be read: {error!r:.99}") from error


def _position(saved: dict[str, Array]) -> tuple[int, int, bool]:
    is_new_epoch = _flag(saved, "is_new_epoch")
    return _number(saved, "current_position"), _number(saved, "epoch"), is_new_epoch


def _order(saved: dict[str, Array]) -> Indices | None:
    return next((_indices(saved, key) for key in ("order", "_order") if key in saved), None)


def _indices(saved: dict[str, Array], key: str) -> Indices:
    if key not in saved:
        raise damaged(f"{key} is missing")
    array = saved[key]
    if array.ndim != 1 or array.dtype.kind not in "iu":
        raise damaged(f"{key} has shape {array.shape} and dtype {array.dtype}")
    return array.astype(numpy.intp)


def _in_order(plan: EpochPlan) -> bool:
    return numpy.array_equal(plan.indices(), numpy.arange(plan.dataset_size))


def _check_order(cursor: Cursor, has_sampler: bool) -> None:
    size = cursor.plan.dataset_size
    if cursor.current_position >= max(cursor.plan.size, 1):
        raise ValueError(
            f"the snapshot's current_position is {cursor.current_position}, but an epoch has "
            f"{cursor.plan.size} examples: it is damaged, or of another dataset"
        )
    if cursor.order is None or not len(cursor.order):
        return
    if cursor.order.min() < 0 or cursor.order.max() >= size:
        raise damaged(f"order has indices outside a dataset of {size} examples")
    # Without a sampler an order is a permutation, of fewer examples if the dataset has grown.
    is_plain = not has_sampler and cursor.plan.cuts is None
    if is_plain and numpy.any(numpy.bincount(cursor.order) != 1):
        raise damaged("order repeats or omits examples, and this iterator has no order_sampler")


def _number(saved: dict[str, Array], key: str, kinds: str = "biu", least: int = 0) -> Any:
    if key not in saved:
        raise damaged(f"{key} is missing")
    value = saved[key]
    if value.size != 1 or value.dtype.kind not in kinds or not least <= value.item() < math.inf:
        raise damaged(f"{key} is {value!r}")
    return value.item()


def _flag(saved: dict[str, Array], key: str) -> bool:
    if _number(saved, key) > 1:
        raise damaged(f"{key} is {saved[key]!r}")
    return bool(saved[key])


def damaged(cause: str) -> ValueError:
    return ValueError(f"the iterator's snapshot is damaged: {cause}")


def restart_epoch(entries: MutableMapping[str, Array], path: str, dataset_size: int) -> None:
    """Edits the snapshot under `path` to stand at the start of its epoch, in index order."""
    previous = min(entries[path + "previous_epoch_detail"], entries[path + "epoch"])
    changes = {
        "current_position": 0,
        "previous_epoch_detail": previous,
        "order": numpy.arange(dataset_size),
        "chainer_ext_dataset_size": dataset_size,
        "chainer_ext_epoch_size": dataset_size,
        "chainer_ext_cuts": _NONE,
        "chainer_ext_sampler_saved": False,
        "chainer_ext_generators_saved": 0,
    }
    entries.update({path + key: numpy.asarray(value) for key, value in changes.items()})
