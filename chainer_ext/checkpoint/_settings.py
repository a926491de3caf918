"""Values that a script sets and that a run may change: hyperparameters, frozen links, batch sizes.

Only those that the run has changed are restored, so an edit to the script is not undone.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, Optional

import chainer
import numpy

from chainer_ext.core import checks
from chainer_ext.training import Trainer, iterators_of, unwrap

#: A number as JSON holds it, after the name of its NumPy dtype, if any. That decides promotion.
Value = tuple[Optional[str], object]

_PRESENT = ".<present>"
_ABSENT: Value = (None, False)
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
    for path, owner in _updaters(trainer):
        # A rule may count in attributes that Chainer does not save, as MSVAG's does.
        is_rule = isinstance(owner, chainer.UpdateRule)
        yield f"optimizer:{path}", owner, None if is_rule else _LOSS_SCALING
        yield f"hyperparameters:{path}", getattr(owner, "hyperparam", None), None
    for path, hooks, name in _hooks(trainer):
        yield path, hooks[name], None


def read(trainer: Trainer, earlier: Iterable[str] = ()) -> dict[str, Value]:
    """A hook that is among the `earlier` keys and has gone is listed as absent."""
    values = {key: _ABSENT for key in earlier if key.endswith(_PRESENT)}
    values.update({path + _PRESENT: (None, True) for path, _, _ in _hooks(trainer)})
    for path, owner, names in _owners(trainer):
        for name in names or [n for n in getattr(owner, "__dict__", ()) if n[0] != "_"]:
            value = getattr(owner, name, ())
            if isinstance(value, (numpy.generic, numpy.ndarray)):
                if value.ndim == 0 and value.dtype.kind in "biuf":
                    values[f"{path}.{name}"] = value.dtype.name, value.item()
            elif value is None or isinstance(value, (int, float, str)):
                values[f"{path}.{name}"] = None, value
    return values


def restore(trainer: Trainer, values: dict[str, Value]) -> None:
    owners, now = {path: owner for path, owner, _ in _owners(trainer)}, read(trainer)
    holders = {path: (hooks, name) for path, hooks, name in _hooks(trainer)}
    missing = set()
    for key, (dtype, value) in values.items():
        path, _, name = key.rpartition(".")
        if key.endswith(_PRESENT) and not value:
            hooks, hook = holders.get(path, ({}, ""))
            hooks.pop(hook, None)
        elif path not in owners:
            missing.add(path)
        elif now.get(key) != (dtype, value):
            setattr(owners[path], name, numpy.dtype(dtype).type(value) if dtype else value)
    for path in sorted(missing):
        message = f"the checkpoint has values for {path}, but the script has not set that up"
        checks.warn(message)
