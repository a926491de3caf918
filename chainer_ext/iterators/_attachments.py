"""What is saved beside the cursor: the state of the sampler and of epoch-counted datasets."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

import chainer
import numpy
from chainer.serializers import npz

from chainer_ext import snapshots
from chainer_ext.core import Serializer
from chainer_ext.datasets import EpochGroup


class Attachments:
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

    def load(
        self, serializer: Serializer, saved: snapshots.Snapshot, check: Callable[[], None]
    ) -> None:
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
            check()
        except BaseException as error:
            for member, values in zip(datasets.members, attributes):
                member.__dict__ = values
            self.serialize(npz.NpzDeserializer(saved_values))
            if isinstance(error, KeyError):
                raise snapshots.damaged(f"{error.args[0]}") from error
            raise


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
