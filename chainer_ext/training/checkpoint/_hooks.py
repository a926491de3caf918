"""The hooks of optimizers and update rules, which a run may add and remove."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from chainer import optimizer_hooks

from chainer_ext.training.checkpoint._inventory import Inventory


class Hook(NamedTuple):
    path: str
    #: The dict that holds it, and its name there.
    holder: dict[str, Any]
    name: str
    timing: str

    @property
    def value(self) -> Any:
        return self.holder[self.name]


def hookables(inventory: Inventory) -> dict[str, Any]:
    """The optimizers and the update rules, by their paths."""
    return {**inventory.actual_optimizers, **{path: rule for path, _, rule in inventory.rules()}}


def holders(owner: Any) -> dict[str, dict[str, Any]]:
    """The dicts in which an optimizer or a rule keeps its hooks, by their timing."""
    hookable = getattr(owner, "_hookable", owner)
    return {"pre": hookable._pre_update_hooks, "post": hookable._post_update_hooks}


def hooks_of(inventory: Inventory) -> Iterator[Hook]:
    for path, owner in hookables(inventory).items():
        for timing, holder in holders(owner).items():
            for name in holder:
                yield Hook(f"hook:{path}/{name}", holder, name, timing)


def can_be_made_again(hook: object) -> bool:
    """Whether it is one of Chainer's, and has no function of the user's, as for its noise."""
    is_chainers = type(hook) is getattr(optimizer_hooks, type(hook).__name__, None)
    return is_chainers and not any(map(callable, _arguments(hook).values()))


def _arguments(hook: object) -> dict[str, Any]:
    """Those that differ from its class's defaults."""
    parameters = _parameters(type(hook))  # type: ignore[arg-type]
    given = {name: getattr(hook, name, None) for name in parameters}
    return {name: x for name, x in given.items() if x is not parameters[name].default}


@functools.cache
def _parameters(cls: type) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(cls).parameters


def recipes(inventory: Inventory) -> dict[str, list[Any]]:
    """For each hook that can be made again: its owner, name, timing, class and arguments."""
    found = {}
    for hook in hooks_of(inventory):
        if can_be_made_again(hook.value):
            owner = hook.path.removeprefix("hook:").removesuffix(f"/{hook.name}")
            cls, arguments = type(hook.value).__name__, _arguments(hook.value)
            found[hook.path] = [owner, hook.name, hook.timing, cls, arguments]
    return found


def add_again(inventory: Inventory, recipe: list[Any]) -> None:
    """Adds a hook that the saved run had added."""
    path, name, timing, kind, arguments = recipe
    owner = hookables(inventory).get(path)
    if owner is not None:
        holders(owner)[timing][name] = getattr(optimizer_hooks, kind)(**arguments)
        if not isinstance(vars(owner).get("add_hook"), _AddHook):
            owner.add_hook = _AddHook(owner)
        owner.add_hook.restored.add(name)


class _AddHook:
    """Stands in for ``add_hook``, which refuses a name that is taken.

    The script may go by a flag that is not saved, and so add a restored hook once more.
    """

    def __init__(self, owner: Any) -> None:
        self._owner = owner
        self.restored: set[str] = set()

    def __call__(self, hook: Any, name: str | None = None, *args: Any, **kwargs: Any) -> None:
        taken = name or getattr(hook, "name", None)
        if taken in self.restored:
            self.restored.remove(taken)
            for holder in holders(self._owner).values():
                holder.pop(taken, None)
        type(self._owner).add_hook(self._owner, hook, name, *args, **kwargs)
