"""Values that a script sets and that a run may change: hyperparameters, frozen links, batch sizes.

Only those that the run has changed are restored, so an edit to the script is not undone.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import Any, Optional

import numpy

from chainer_ext.training._protocols import Trainer
from chainer_ext.training._targets import iterators_of, unwrap

#: A number as JSON holds it, after the name of its NumPy dtype, if any. That decides promotion.
Value = tuple[Optional[str], object]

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


def _owners(trainer: Trainer) -> Iterator[tuple[str, object, tuple[str, ...] | None]]:
    """Each object that has settings, with their names. None stands for all its public ones."""
    for name, iterator in iterators_of(trainer).items():
        yield f"iterator:{name}", unwrap(iterator), ("batch_size",)
    updaters = [(name, each, _LOSS_SCALING) for name, each in optimizers_of(trainer).items()]
    for name, owner, names in [*updaters, *((n, r, ("enabled",)) for n, _, r in rules_of(trainer))]:
        yield f"optimizer:{name}", owner, names
        yield f"hyperparameters:{name}", getattr(owner, "hyperparam", None), None
        hookable = getattr(owner, "_hookable", owner)
        for hooks in (hookable._pre_update_hooks, hookable._post_update_hooks):
            for hook in hooks:
                yield f"hook:{name}/{hook}", hooks[hook], None


def read(trainer: Trainer) -> dict[str, Value]:
    values: dict[str, Value] = {}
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
    for key, (dtype, value) in values.items():
        path, _, name = key.rpartition(".")
        if path not in owners:
            message = f"the checkpoint has a value for {key}, but the script has not set that up"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        elif now.get(key) != (dtype, value):
            setattr(owners[path], name, numpy.dtype(dtype).type(value) if dtype else value)
