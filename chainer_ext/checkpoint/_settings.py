"""Values that a script sets and that a run may change: hyperparameters, frozen links, batch sizes.

Only those that the run has changed are restored, so an edit to the script is not undone.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import chainer
import numpy

from chainer_ext.core import checks
from chainer_ext.ordering import WeightedOrderSampler
from chainer_ext.training import Trainer, iterators_of, unwrap

#: The name of a NumPy dtype, which decides promotion, or None; and a value as JSON holds it.
Value = list[Any]

_PRESENT = ".<present>"
#: Stands for a `WeightedOrderSampler`'s weights. The iterator's snapshot holds the weights.
WEIGHTS = ".<weights>"
_LOSS_SCALING = ("_loss_scale", "_loss_scale_max", "_loss_scaling_isnan_ever")


def optimizers_of(trainer: Trainer) -> dict[str, Any]:
    optimizers = trainer.updater.get_all_optimizers().items()
    return {name: getattr(each, "actual_optimizer", each) for name, each in optimizers}


def rules_of(trainer: Trainer) -> Iterator[tuple[str, Any, Any]]:
    """The path of each parameter that has an update rule, the parameter, and the rule."""
    for name, optimizer in optimizers_of(trainer).items():
        for path, parameter in optimizer.target.namedparams():
            if parameter.update_rule is not None:
                yield name + path, parameter, parameter.update_rule


def sampler_of(iterator: Any) -> Any:
    return getattr(unwrap(iterator), "_any_sampler", None)


def _updaters(trainer: Trainer) -> list[tuple[str, Any]]:
    return [*optimizers_of(trainer).items(), *((path, rule) for path, _, rule in rules_of(trainer))]


def _hooks(trainer: Trainer) -> Iterator[tuple[str, dict[str, object], str]]:
    """The path of each hook, the dict that holds it, and its name there."""
    for path, owner in _updaters(trainer):
        hookable = getattr(owner, "_hookable", owner)
        for hooks in (hookable._pre_update_hooks, hookable._post_update_hooks):
            yield from ((f"hook:{path}/{name}", hooks, name) for name in hooks)


def _owners(trainer: Trainer) -> Iterator[tuple[str, object, tuple[str, ...] | None]]:
    """Each object that has settings, with their names. None stands for all its public ones."""
    for name, iterator in iterators_of(trainer).items():
        yield f"iterator:{name}", unwrap(iterator), ("batch_size",)
        yield f"sampler:{name}", sampler_of(iterator), None
    for path, owner in _updaters(trainer):
        # A rule may count in attributes that Chainer does not save, as MSVAG's does.
        is_rule = isinstance(owner, chainer.UpdateRule)
        yield f"optimizer:{path}", owner, None if is_rule else _LOSS_SCALING
        yield f"hyperparameters:{path}", getattr(owner, "hyperparam", None), None
    for path, hooks, name in _hooks(trainer):
        yield path, hooks[name], None


def _read(trainer: Trainer, earlier: Iterable[str] = ()) -> dict[str, Value]:
    """A hook that is among the `earlier` keys and has gone is listed as absent."""
    values: dict[str, Value] = {key: [None, False] for key in earlier if key.endswith(_PRESENT)}
    values.update({path + _PRESENT: [None, True] for path, _, _ in _hooks(trainer)})
    for path, owner, names in _owners(trainer):
        if isinstance(owner, WeightedOrderSampler):
            values[path + WEIGHTS] = [None, owner._stamp()]
        for name in names or [n for n in getattr(owner, "__dict__", ()) if n[0] != "_"]:
            value = getattr(owner, name, ())
            if isinstance(value, (numpy.generic, numpy.ndarray)):
                if value.ndim == 0 and value.dtype.kind in "biuf":
                    values[f"{path}.{name}"] = [value.dtype.name, value.item()]
            elif value is None or isinstance(value, (int, float, str)):
                values[f"{path}.{name}"] = [None, value]
    return values


class Settings:
    """Made before any extension is initialized, so that it knows what the script has set."""

    def __init__(self, trainer: Trainer) -> None:
        self._script = self._initialized = _read(trainer)
        self._changed: set[str] = set()

    def begin(self, trainer: Trainer, header: dict[str, Any]) -> None:
        """Called once the extensions are initialized. Restores what is in a checkpoint's header."""
        script, now = self._script, _read(trainer, self._script)
        changed, was_script = header.get("settings", {}), header.get("script", {})
        # What was set before the first update is set again by an initializer, but not by an
        # extension with ``call_before_training``.
        first = {
            key: value
            for key, value in header.get("first_settings", {}).items()
            if now.get(key) == script.get(key) == was_script.get(key)
        }
        _restore(trainer, {**first, **changed}, now)
        for key, (_, value) in changed.items():
            if was_script.get(key) and script.get(key, was_script[key]) != was_script[key]:
                kept = "those of the run are kept" if key.endswith(WEIGHTS) else f"it stays {value}"
                checks.warn(f"{key} is edited in the script, but the run has changed it, so {kept}")
        self._initialized, self._changed = _read(trainer, script), set(changed)

    def save(self, trainer: Trainer) -> dict[str, object]:
        """Entries for a checkpoint's header."""
        now = _read(trainer, [*self._script, *self._initialized])
        self._changed |= {key for key in now if self._initialized.get(key) != now[key]}
        changed = {key: now[key] for key in now if key in self._changed}
        first = {k: now[k] for k in now if k not in changed and self._script.get(k) != now[k]}
        script = {key: self._script.get(key) for key in [*changed, *first]}
        return {"settings": changed, "first_settings": first, "script": script}


def _restore(trainer: Trainer, values: dict[str, Value], now: dict[str, Value]) -> None:
    owners = {path: owner for path, owner, _ in _owners(trainer) if owner is not None}
    holders = {path: (hooks, name) for path, hooks, name in _hooks(trainer)}
    missing = set()
    for key, (dtype, value) in values.items():
        path, _, name = key.rpartition(".")
        if key.endswith(_PRESENT) and not value:
            hooks, hook = holders.get(path, ({}, ""))
            hooks.pop(hook, None)
        elif path not in owners:
            missing.add(path)
        elif now.get(key) != [dtype, value] and not key.endswith(WEIGHTS):
            setattr(owners[path], name, numpy.dtype(dtype).type(value) if dtype else value)
    for path in sorted(missing):
        checks.warn(f"the checkpoint has values for {path}, but the script has not set that up")
