"""Lists the things that make up a Trainer's run."""

from __future__ import annotations

from typing import Any, NamedTuple

import chainer

from chainer_ext.protocols import Serializer
from chainer_ext.training import Trainer, iterators_of
from chainer_ext.training.checkpoint._arguments import Extra, Triggers
from chainer_ext.training.checkpoint._inventory import Inventory, Root


def inventory_of(
    trainer: Trainer, checkpoint: object, triggers: Triggers, extra: Extra
) -> Inventory:
    updater = trainer.updater
    roots = [Root("stop_trigger", "", trainer.stop_trigger), Root("updater", "", updater)]
    roots += triggers.roots()
    for name, entry in trainer._extensions.items():
        trigger = triggers.periodic if entry.extension is checkpoint else entry.trigger
        roots += [Root("extensions", name, entry.extension), Root("triggers", name, trigger)]
    iterators = dict(getattr(updater, "_iterators", {}))
    return Inventory(
        core=_Core(trainer),
        progress=updater,
        optimizers=updater.get_all_optimizers(),
        iterators=iterators,
        other_iterators={k: x for k, x in iterators_of(trainer).items() if k not in iterators},
        roots=roots,
        declared={**_other_links(updater), **extra.declared()},
        passed_over=[checkpoint, *extra.given.values()],
    )


class _Core(NamedTuple):
    """The trainer without its extensions and its stop trigger."""

    trainer: Any

    @property
    def elapsed_time(self) -> float:
        return float(self.trainer.elapsed_time)

    def serialize(self, serializer: Serializer) -> None:
        trainer = self.trainer
        held = trainer._extensions, trainer.stop_trigger
        try:
            trainer._extensions, trainer.stop_trigger = {}, None
            trainer.serialize(serializer)
        finally:
            trainer._extensions, trainer.stop_trigger = held


def _other_links(updater: Any) -> dict[str, Any]:
    """The links that the updater runs but does not save: a ``loss_func``, and replicas."""
    function = getattr(updater, "loss_func", None)
    found = {"loss_func": getattr(function, "__self__", function)}
    if isinstance(updater, chainer.training.ParallelUpdater):
        found.update({f"replicas/{name}": link for name, link in updater._models.items()})
    targets = [optimizer.target for optimizer in updater.get_all_optimizers().values()]
    return {
        name: link
        for name, link in found.items()
        if isinstance(link, chainer.Link) and not any(link is target for target in targets)
    }
