"""All that decides how a run goes on: Chainer's snapshot, and what that leaves out."""

from __future__ import annotations

import random
import zlib
from contextlib import suppress
from typing import Any

import chainer
import numpy
from chainer.serializers import npz
from chainer.training import triggers

from chainer_ext.checkpoint._format import CheckpointData
from chainer_ext.checkpoint._settings import optimizers_of, rules_of
from chainer_ext.core import Serializer, checks, objects
from chainer_ext.training import Trainer, iterators_of, scalar

_EXTRAS = "chainer_ext"
_SUMMARIES = (chainer.reporter.DictSummary, chainer.reporter.Summary)


def triggers_in(path: str, owner: object) -> list[tuple[str, Any]]:
    """`owner`, and the triggers and summaries within it."""

    def is_part(x: object) -> bool:
        return x is owner or type(x).__name__.endswith("Trigger") or isinstance(x, _SUMMARIES)

    found = objects.find(owner, is_part, lambda x: is_part(x) or type(x) in (list, tuple))
    return [(path + x.path.translate(str.maketrans(".", "/", "[]")), x.value) for x in found]


def _serialize_extras(trainer: Trainer, serializer: Serializer) -> None:
    owners = [("stop_trigger", trainer.stop_trigger)]
    for name, entry in trainer._extensions.items():
        owners += [(f"triggers/{name}", entry.trigger), (f"extensions/{name}", entry.extension)]
    for root, owner in owners:
        for path, part in triggers_in(root, owner):
            with suppress(KeyError):  # It is new in the script.
                if isinstance(part, triggers.EarlyStoppingTrigger):  # It has no `serialize`.
                    part.count = serializer[path]("count", part.count)
                    part.best = serializer[path]("best", part.best)
                if part is not owner and hasattr(part, "serialize") and _has(serializer, path):
                    part.serialize(serializer[path])
    for name, iterator in iterators_of(trainer).items():
        if "/" in name and _has(serializer, path := f"iterators/{name}"):
            try:
                iterator.serialize(serializer[path])
            except ValueError as error:  # Other data to evaluate on is no reason to stop.
                checks.warn(f"{name} starts afresh: {error}")


def _has(serializer: Any, path: str) -> bool:
    """Whether anything is saved under `path`, or is about to be."""
    prefix = f"{serializer.path}{path}/"
    return not hasattr(serializer, "npz") or any(key.startswith(prefix) for key in serializer.npz)


class _Deserializer(npz.NpzDeserializer):  # type: ignore[misc]
    """Also loads a float where the count began with an integer 0."""

    def __getitem__(self, key: str) -> _Deserializer:
        return _Deserializer(self.npz, f"{self.path}{key.strip('/')}/")

    def __call__(self, key: str, value: Any) -> Any:
        stored = self.npz[self.path + key.lstrip("/")]
        is_float = type(value) is int and stored.dtype.kind == "f"
        result = super().__call__(key, float(value) if is_float else value)
        return result.copy() if result is stored else result


def capture(trainer: Trainer) -> CheckpointData:
    serializer = npz.DictionarySerializer()
    trainer.serialize(serializer)
    _serialize_extras(trainer, serializer[_EXTRAS])
    for path, _, rule in rules_of(trainer):
        if (master := getattr(rule, "_fp32_param", None)) is not None:
            serializer(f"{_EXTRAS}/fp32/{path}", master.array)
    notes = {
        "model": _signature(trainer),
        "numpy_random": numpy.random.get_state(legacy=False),
        "python_random": random.getstate(),
        "observation": {k: x for k, value in trainer.observation.items() if (x := scalar(value))},
    }
    arrays = {key: numpy.asarray(value) for key, value in serializer.target.items()}
    return CheckpointData(arrays, notes)


def _signature(trainer: Trainer) -> dict[str, str | None]:
    """None stands for a parameter that has no shape yet."""
    signature: dict[str, str | None] = {}
    for name, optimizer in optimizers_of(trainer).items():
        signature[f"optimizer {name}"] = type(optimizer).__name__
        for path, p in optimizer.target.namedparams():
            signature[name + path] = None if p.array is None else f"{p.dtype}{list(p.shape)}"
    return signature


def check_model(trainer: Trainer, data: CheckpointData, where: object) -> None:
    theirs, ours = data.notes["model"], _signature(trainer)
    for key in {**theirs, **ours}:
        then, now = theirs.get(key, "missing"), ours.get(key, "missing")
        if then != now and (None not in (then, now) or "missing" in (then, now)):
            raise ValueError(
                f"{where} is a checkpoint of another model: {key} is {then} there, and {now} here. "
                "Give the trainer another `out`, or delete the checkpoints"
            )


def restore(trainer: Trainer, data: CheckpointData) -> None:
    deserializer, entries = _Deserializer(data.arrays), trainer._extensions
    rules = [(rule, rule.enabled) for _, _, rule in rules_of(trainer)]
    # A time limit is part of its trigger's state, but it is the script's to set.
    limits = [
        (part, part._next_time)
        for _, part in triggers_in("", trainer.stop_trigger)
        if isinstance(part, triggers.TimeTrigger)
    ]
    trainer._extensions = {
        name: entry
        for name, entry in entries.items()
        if _has(deserializer, f"extensions/{name}")
        or _has(deserializer, f"extension_triggers/{name}")
    }
    try:
        for rule, _ in rules:
            rule.enabled = False  # Only then may one that has never run lack its state.
        trainer.serialize(deserializer)
    finally:
        trainer._extensions = entries
        for rule, enabled in rules:
            rule.enabled = enabled
    _serialize_extras(trainer, deserializer[_EXTRAS])
    for trigger, limit in limits:
        trigger._next_time = limit
    for path, parameter, rule in rules_of(trainer):
        if (master := data.arrays.get(f"{_EXTRAS}/fp32/{path}")) is not None:
            rule._fp32_param = chainer.Variable(parameter.device.send(master.copy()))
    for optimizer in trainer.updater.get_all_optimizers().values():
        if hasattr(optimizer, "is_changed"):  # Or ChainerMN spends a batch on copying the weights.
            optimizer.is_changed(optimizer.target)
    observation = data.notes["observation"].items()
    trainer.observation = {key: tuple(x) if len(x) > 1 else x[0] for key, x in observation}


def restore_generators(data: CheckpointData) -> None:
    numpy.random.set_state(data.notes["numpy_random"])
    version, state, spare = data.notes["python_random"]
    random.setstate((version, tuple(state), spare))


def reseed_cupy(trainer: Trainer, rank: int) -> None:
    """Its state cannot be read, so it starts anew at each checkpoint, saved or resumed from."""
    for optimizer in optimizers_of(trainer).values():
        if isinstance(device := optimizer.target.device, chainer.backend.GpuDevice):
            key = repr((trainer.updater.iteration, rank, numpy.random.get_state(legacy=False)))
            with chainer.using_device(device):
                device.xp.random.seed(zlib.crc32(key.encode()))
