"""Resuming: the state of the sampler and of epoch-counted datasets, and the cursor that fits it."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

import chainer
import numpy
from chainer.serializers import npz

from chainer_ext.core import Serializer, T, checks
from chainer_ext.epochs import EpochGroup
from chainer_ext.iterators._snapshot import Snapshot, damaged
from chainer_ext.ordering import Cursor, Planner


class StatefulParts:
    """The user's objects whose state an iterator's snapshot holds."""

    def __init__(self, sampler: Any, datasets: EpochGroup) -> None:
        if type(sampler) is chainer.iterators.ShuffleOrderSampler:
            sampler = _SavedGenerator(sampler._random)  # ChainerMN installs these.
        self.sampler = sampler if hasattr(sampler, "serialize") else None
        self.datasets = datasets

    def serialize(self, serializer: Serializer) -> None:
        self._serialize_sampler(serializer)
        self.datasets.serialize(serializer)

    def _serialize_sampler(self, serializer: Serializer) -> None:
        if self.sampler is not None:
            self.sampler.serialize(serializer["sampler"])

    def load(self, serializer: Serializer, saved: Snapshot, check: Callable[[], T]) -> T:
        """Changes nothing if a value is damaged, or if `check` raises on the loaded state."""
        datasets = self.datasets
        if not saved.sampler_saved:
            self.sampler = None
        if saved.datasets_saved != len(datasets.members):
            self.datasets = EpochGroup(None)  # Another kind of dataset: it only catches up.
        saved_values = {key: numpy.array(value) for key, value in npz.serialize(self).items()}
        attributes = [dict(vars(member)) for member in datasets.members]
        try:
            self._serialize_sampler(serializer)
            # The hooks are replayed before the check, as they can change the dataset's length.
            self.datasets.resume(serializer, saved.cursor.key.epoch)
            datasets.catch_up(saved.cursor.key.epoch)
            return check()
        except BaseException as error:
            for member, values in zip(datasets.members, attributes):
                member.__dict__ = values
            self.serialize(npz.NpzDeserializer(saved_values))
            if isinstance(error, KeyError):
                raise damaged(f"{error.args[0]}") from error
            raise


def fit(saved: Snapshot, planner: Planner, size: int, on_resize: str) -> tuple[Cursor, float]:
    """The cursor and ``previous_epoch_detail`` for `planner` to go on with."""
    cursor, previous = saved[:2]
    plan = cursor.plan
    if previous is None:  # Early versions of Chainer did not save it.
        detail, step = cursor.epoch_detail, planner.batch_size / max(plan.size, 1)
        previous = max(detail - step, 0.0) if detail else -1.0
    if plan.dataset_size != size:
        sizes = (
            f"the snapshot is of a dataset of {plan.dataset_size} examples, but this one has {size}"
        )
        if on_resize == "raise":
            raise ValueError(f'{sizes}. With on_resize="restart_epoch", the epoch starts afresh')
        checks.warn(f"{sizes}: epoch {cursor.epoch} starts afresh")
        cursor = planner.start(cursor._replace(key=cursor.restarted_key), size)
        return cursor, min(previous, float(cursor.epoch))
    if not planner.batch_size and plan.cuts is None:
        if cursor.current_position:
            raise ValueError(
                "the snapshot was taken within an epoch that no batch_sampler had cut: resume "
                "without batch_sampler, or from the end of an epoch"
            )
        return planner.start(cursor, size), previous
    cuts = None if planner.batch_size else plan.cuts
    stamp = planner.ordering.stamp() if cursor.shuffling else None
    return cursor._replace(plan=plan._replace(cuts=cuts, stamp=stamp)), previous


class _SavedGenerator:
    def __init__(self, generator: Any) -> None:
        self._generator = generator

    def serialize(self, serializer: Serializer) -> None:
        bits = getattr(self._generator, "bit_generator", None)
        state = self._generator.get_state(legacy=False) if bits is None else bits.state
        # Padded, since arrays are loaded into one of the same size.
        text = json.dumps(state, default=numpy.ndarray.tolist).ljust(8192).encode()
        state = json.loads(serializer("generator", numpy.frombuffer(text, "u1").copy()).tobytes())
        if bits is None:
            self._generator.set_state(state)
        else:
            bits.state = state
