"""Resuming: the state of the sampler and of epoch-counted datasets, and the cursor that fits it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import chainer
import numpy
from chainer.serializers import npz

from chainer_ext import messages
from chainer_ext.data.epochs import EpochGroup
from chainer_ext.iterators._snapshot import Snapshot, damaged
from chainer_ext.iterators.ordering import Cursor, Planner
from chainer_ext.protocols import Serializer, T
from chainer_ext.user_code import inspection, randomness
from chainer_ext.user_code.randomness import SavedGenerator


class StatefulParts:
    """The user's objects whose state an iterator's snapshot holds."""

    def __init__(self, sampler: Any, length: Callable[[int], int], datasets: EpochGroup) -> None:
        """`length` gives the dataset's length in an epoch."""
        self.generators = []
        if type(sampler) is chainer.iterators.ShuffleOrderSampler:
            sampler = SavedGenerator(sampler._random)  # ChainerMN installs these.
        elif sampler is not None:
            found = inspection.find(sampler, randomness.is_generator, inspection.is_part_of_dataset)
            readable = [x.value for x in found if not randomness.is_cupys(x.value)]
            self.generators = list(map(SavedGenerator, readable))
        self.sampler = sampler if hasattr(sampler, "serialize") else None
        self.datasets = datasets
        self._length = length

    def serialize(self, serializer: Serializer) -> None:
        if self.sampler is not None:
            self.sampler.serialize(serializer["sampler"])
        self._serialize_generators(serializer)
        self.datasets.serialize(serializer)

    def _serialize_generators(self, serializer: Serializer) -> None:
        for number, generator in enumerate(self.generators):
            generator.serialize(serializer[f"sampler_generator{number}"])

    def _load_sampler(self, serializer: Serializer, saved: Snapshot) -> None:
        keys = ["sampler"]
        try:
            self._serialize_generators(_KeyRecorder(serializer, "", keys))
            if self.sampler is not None:
                self.sampler.serialize(_KeyRecorder(serializer["sampler"], "sampler/", keys))
        except Exception as error:
            # For a dataset of another size it is no damage, and `fit` says what happens.
            if saved.cursor.plan.dataset_size == self._length(saved.cursor.key.epoch):
                raise damaged(f"{keys[-1]}: {error}") from error

    def load(self, serializer: Serializer, saved: Snapshot, check: Callable[[], T]) -> T:
        """Changes nothing if a value is damaged, or if `check` raises on the loaded state."""
        datasets = self.datasets
        if not saved.sampler_saved:
            self.sampler = None
        if saved.generators_saved != len(self.generators):
            self.generators = []
        if saved.datasets_saved not in (len(datasets.members), datasets.n_wrapped):
            self.datasets = EpochGroup(None)  # Another kind of dataset: it only catches up.
        saved_values = {key: numpy.array(value) for key, value in npz.serialize(self).items()}
        attributes = [dict(vars(member)) for member in datasets.members]
        try:
            # The hooks are replayed before the check, as they can change the dataset's length.
            self.datasets.resume(serializer, saved.cursor.key.epoch)
            datasets.catch_up(saved.cursor.key.epoch)
            self._load_sampler(serializer, saved)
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
        messages.warn(f"{sizes}: epoch {cursor.epoch} starts afresh")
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
    return cursor._replace(plan=planner.ordering.adopt(plan._replace(cuts=cuts))), previous


class _KeyRecorder(chainer.Deserializer):  # type: ignore[misc]
    """Lists the keys that are read, so that an error can name the last."""

    def __init__(self, actual: Any, path: str, keys: list[str]) -> None:
        self._actual, self._path, self._keys = actual, path, keys

    def __getitem__(self, key: str) -> _KeyRecorder:
        return _KeyRecorder(self._actual[key], f"{self._path}{key}/", self._keys)

    def __call__(self, key: str, value: T) -> T:
        self._keys.append(self._path + key)
        return self._actual(key, value)  # type: ignore[no-any-return]
