"""The one `serialize` of both iterators. docs/snapshots.md describes the format.

Loading checks everything before it changes anything.
"""

from __future__ import annotations

import json
from typing import Any

import chainer
import numpy
from chainer.serializers import npz

from chainer_ext._serializing import optional
from chainer_ext.datasets._group import EpochGroup
from chainer_ext.iterators._cursor import Lap, Sampler, State

FORMAT = 1
_PREFIX = "chainer_ext_"
_STOCK_KEYS = (
    "current_position",
    "epoch",
    "is_new_epoch",
    "order",
    "_order",
    "previous_epoch_detail",
)
_LAP_KEYS = ("seed", "dataset_size", "shuffling", "passes", "attempt", "pinned", "sampled")
_OUR_KEYS = ("format", "epoch_size", "sampler_saved", "datasets_saved", *_LAP_KEYS)


class Attachments:
    """What is saved beside the position: the state of the sampler and of epoch-counted datasets."""

    def __init__(self, sampler: Any, datasets: EpochGroup) -> None:
        self.sampler: Any = sampler
        if type(self.sampler) is chainer.iterators.ShuffleOrderSampler:
            self.sampler = _SavedGenerator(self.sampler._random)  # ChainerMN installs these.
        if not hasattr(self.sampler, "serialize"):
            self.sampler = None
        self.datasets = datasets

    def serialize(self, serializer: Any) -> None:
        self._serialize_sampler(serializer)
        self.datasets.serialize(serializer)

    def resume(self, serializer: Any, passes: int) -> None:
        self._serialize_sampler(serializer)
        self.datasets.resume(serializer, passes)

    def _serialize_sampler(self, serializer: Any) -> None:
        if self.sampler is not None:
            self.sampler.serialize(serializer["sampler"])


class _SavedGenerator:
    def __init__(self, generator: Any) -> None:
        self._generator = generator

    def serialize(self, serializer: Any) -> None:
        bits = getattr(self._generator, "bit_generator", None)
        state = self._generator.get_state(legacy=False) if bits is None else bits.state
        # Padded, since arrays are loaded into one of the same size.
        text = json.dumps(state, default=numpy.ndarray.tolist).ljust(8192).encode()
        state = json.loads(serializer("generator", numpy.frombuffer(text, "u1").copy()).tobytes())
        if bits is None:
            self._generator.set_state(state)
        else:
            bits.state = state


def save(serializer: Any, state: State, previous: float, attached: Attachments) -> None:
    serializer("current_position", state.current_position)
    serializer("epoch", state.epoch)
    serializer("is_new_epoch", state.is_new_epoch)
    serializer("order", state.full_order())  # A stock iterator that shuffles needs one.
    serializer("previous_epoch_detail", previous)
    lap = state.lap._replace(seed=numpy.uint64(state.lap.seed))  # type: ignore[arg-type]
    values = (
        FORMAT,
        state.epoch_size,
        attached.sampler is not None,
        len(attached.datasets.members),
        *lap,
    )
    for key, value in zip(_OUR_KEYS, values):
        serializer(_PREFIX + key, value)
    attached.serialize(serializer)


def load(
    serializer: Any, current: State, dataset: Any, sampler: Sampler, attached: Attachments
) -> tuple[State, float | None] | None:
    """The saved state and ``previous_epoch_detail``, or None if a lenient load finds nothing."""
    saved = {}
    for key in (*_STOCK_KEYS, *(_PREFIX + key for key in _OUR_KEYS)):
        value = optional(serializer, key, None, None)  # With None, no shape is presumed.
        if value is not None:
            saved[key.removeprefix(_PREFIX)] = numpy.asarray(value)
    if not saved and not getattr(serializer, "strict", True):
        return None

    is_ours = any(key in saved for key in _OUR_KEYS)
    if is_ours and (version := _number(saved, "format")) != FORMAT:
        raise ValueError(
            f"the iterator's snapshot has format {version}, but this chainer_ext reads format "
            f"{FORMAT}: upgrade chainer_ext"
        )
    previous = None
    if is_ours or "previous_epoch_detail" in saved:
        previous = _number(saved, "previous_epoch_detail", kinds="fiu", least=-1)
    if not is_ours:
        state = _read_stock(saved, current, len(dataset), sampler)
        _check_fits(state, len(dataset), sampler)
        attached.datasets.catch_up(state.lap.passes)
        return state, previous

    state = _read_ours(saved)
    if not _number(saved, "sampler_saved"):
        attached.sampler = None
    if _number(saved, "datasets_saved") != len(attached.datasets.members):
        attached.datasets = EpochGroup(None)  # Another kind of dataset: it starts as it is.
    # A trial, since what a dataset loads can change its length, and any part can be damaged.
    backup = {key: numpy.array(value) for key, value in npz.serialize(attached).items()}
    try:
        attached.serialize(serializer)
        _check_fits(state, len(dataset), sampler)
    except KeyError as error:
        raise _damaged(f"{error.args[0]}") from error
    finally:
        attached.serialize(npz.NpzDeserializer(backup))
    attached.resume(serializer, state.lap.passes)
    return state, previous


def _read_ours(saved: dict[str, Any]) -> State:
    lap = Lap(*(_number(saved, key) for key in _LAP_KEYS))
    if "order" not in saved:
        raise _damaged("order is missing")
    state = _read_position(saved, lap)
    if state.epoch_size != _number(saved, "epoch_size"):
        raise _damaged(f"order has {state.epoch_size} indices, not {saved['epoch_size']}")
    return state._replace(order=None) if not lap.shuffling and _in_order(state) else state


def _read_stock(saved: dict[str, Any], current: State, size: int, sampler: Sampler) -> State:
    state = _read_position(saved, Lap(current.lap.seed, size, shuffling=False))
    if state.order is None:
        return state._replace(lap=state.lap._replace(passes=state.epoch))
    # Stock saves no dataset size. The order's shows it, unless a sampler sets that.
    if sampler is None:
        size = len(state.order)
    elif current.lap.sampled and len(state.order) != current.epoch_size:
        raise ValueError(
            f"the snapshot's epoch has {len(state.order)} examples, "
            f"but this iterator's has {current.epoch_size}"
        )
    # An order that happens to be in index order does not show whether it was shuffled.
    shuffling = current.lap.shuffling or not _in_order(state)
    return state._replace(lap=Lap(state.lap.seed, size, shuffling, state.epoch, sampled=shuffling))


def _read_position(saved: dict[str, Any], lap: Lap) -> State:
    order = saved.get("order", saved.get("_order"))
    if order is not None:
        if order.ndim != 1 or order.dtype.kind not in "iu":
            raise _damaged(f"order has shape {order.shape} and dtype {order.dtype}")
        order = order.astype(numpy.intp)
    is_new_epoch = bool(_number(saved, "is_new_epoch"))
    return State(
        _number(saved, "current_position"), _number(saved, "epoch"), is_new_epoch, order, lap
    )


def _in_order(state: State) -> bool:
    return numpy.array_equal(state.full_order(), numpy.arange(state.lap.dataset_size))


def _check_fits(state: State, size: int, sampler: Sampler) -> None:
    if state.lap.dataset_size != size:
        raise ValueError(
            f"the snapshot is of a dataset of {state.lap.dataset_size} examples, "
            f"but this one has {size}"
        )
    if state.current_position >= max(state.epoch_size, 1):
        raise ValueError(
            f"the snapshot's current_position is {state.current_position}, but an epoch has "
            f"{state.epoch_size} examples: it is damaged, or of another dataset"
        )
    if state.order is None or not len(state.order):
        return
    if state.order.min() < 0 or state.order.max() >= size:
        raise _damaged(f"order has indices outside a dataset of {size} examples")
    # Without a sampler an order is a permutation, of fewer examples if the dataset has grown.
    if sampler is None and numpy.any(numpy.bincount(state.order) != 1):
        raise _damaged("order repeats or omits examples, and this iterator has no order_sampler")


def _number(saved: dict[str, Any], key: str, kinds: str = "biu", least: int = 0) -> Any:
    if key not in saved:
        raise _damaged(f"{key} is missing")
    value = saved[key]
    if value.size != 1 or value.dtype.kind not in kinds or not value.item() >= least:
        raise _damaged(f"{key} is {value!r}")
    return value.item()


def _damaged(cause: str) -> ValueError:
    return ValueError(f"the iterator's snapshot is damaged: {cause}")
