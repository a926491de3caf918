"""Values that a script sets and that a run may change: hyperparameters, frozen links, batch sizes.

Only those that the run has changed are restored, so an edit to the script is not undone. They are
read at three moments: as the script has set them, once extensions are initialized, and at a save.
"""

from __future__ import annotations

import copy
import inspect
import re
from collections.abc import Container, Iterable, Iterator
from typing import Any

import chainer
import numpy

from chainer_ext import messages
from chainer_ext.iterators import sampler_of, unwrap
from chainer_ext.iterators.ordering import comparable, setting_names
from chainer_ext.training.checkpoint import _hooks
from chainer_ext.training.checkpoint._format import CheckpointData
from chainer_ext.training.checkpoint._inventory import Inventory
from chainer_ext.training.checkpoint._known_types import known

#: The name of a NumPy dtype, which decides promotion, or None; and a value as JSON holds it.
Value = list[Any]

#: Ends the key that says whether a hook is there. A key that ends in ``.<name>`` has the checksum
#: of a sampler's array.
PRESENT = ".<present>"
_LOSS_SCALING = ("_loss_scale", "_loss_scale_max", "_loss_scaling_isnan_ever")
#: Arguments of a user's class that say which job this is, and not what it trains.
_NO_SETTING = re.compile(
    r"(\w+_)?seed|((local|global)_)?rank|world_size|verbose|start"
    r"|((n|num)_)?(replica|worker|process|thread|device|gpu)(e?s|_id)?"
)


def is_rate(key: str, keys: Container[str]) -> bool:
    """Whether this is a learning rate. Adam calls it alpha, but RMSprop has both names."""
    path, _, name = key.rpartition(".")
    is_named_so = name == "lr" or (name == "alpha" and f"{path}.lr" not in keys)
    return is_named_so and key.startswith("hyperparameters:")


def _public(owner: object) -> list[str]:
    return [name for name in getattr(owner, "__dict__", ()) if not name.startswith("_")]


def _arguments(owner: object) -> list[str]:
    """Its attributes that are named like its constructor's arguments, and so are no counters."""
    constructor = type(owner).__init__
    names = inspect.signature(constructor).parameters if inspect.isfunction(constructor) else ()
    return [name for name in _public(owner) if name in names and not _NO_SETTING.fullmatch(name)]


def _owners(inventory: Inventory) -> Iterator[tuple[str, Any, Iterable[str]]]:
    """Each object that has settings, with their names."""
    for name, iterator in {**inventory.iterators, **inventory.other_iterators}.items():
        yield f"iterator:{name}", unwrap(iterator), ["batch_size"]
        if (sampler := sampler_of(iterator)) is not None:
            yield f"sampler:{name}", sampler, [*setting_names(sampler), *_public(sampler)]
    for path, owner in _hooks.hookables(inventory).items():
        if isinstance(owner, chainer.UpdateRule):
            # A rule may count in attributes, as MSVAG's does. Chainer saves only `t`.
            yield f"optimizer:{path}", owner, [name for name in _public(owner) if name != "t"]
        else:
            yield f"optimizer:{path}", owner, _LOSS_SCALING
        hyperparameters = getattr(owner, "hyperparam", None)
        yield f"hyperparameters:{path}", hyperparameters, _public(hyperparameters)
    for hook in _hooks.hooks_of(inventory):
        yield hook.path, hook.value, _public(hook.value)


def _arrays(inventory: Inventory) -> dict[str, tuple[object, str]]:
    """The sampler and the name of each setting that is an array."""
    found = {}
    for path, iterator in {**inventory.iterators, **inventory.other_iterators}.items():
        sampler = sampler_of(iterator)
        for name in setting_names(sampler):
            if isinstance(getattr(sampler, name), (numpy.ndarray, list)):
                found[f"sampler:{path}.<{name}>"] = sampler, name
    return found


def _as_value(value: object) -> Value | None:
    if isinstance(value, (numpy.generic, numpy.ndarray)):
        is_number = value.ndim == 0 and value.dtype.kind in "biuf"
        return [value.dtype.name, value.item()] if is_number else None
    return [None, value] if value is None or isinstance(value, (int, float, str)) else None


def _read(inventory: Inventory, earlier: Iterable[str] = ()) -> dict[str, Value]:
    """A hook that is among the `earlier` keys and has gone is listed as absent."""
    values: dict[str, Value] = {key: [None, False] for key in earlier if key.endswith(PRESENT)}
    values.update({hook.path + PRESENT: [None, True] for hook in _hooks.hooks_of(inventory)})
    for key, (sampler, name) in _arrays(inventory).items():
        values[key] = [None, comparable(getattr(sampler, name))]
    for path, owner, names in _owners(inventory):
        for name in names:
            if value := _as_value(getattr(owner, name, ())):
                values[f"{path}.{name}"] = value
    return values


def hyperparameters(inventory: Inventory) -> dict[str, object]:
    """Those of the optimizers, and those that single rules override."""
    found = {}
    for path, owner in _hooks.hookables(inventory).items():
        own = getattr(owner, "hyperparam", None)
        for name in _public(own):
            if value := _as_value(getattr(own, name)):
                found[f"{path}.{name}"] = value[1]
    return found


def _defining_keys(inventory: Inventory, values: dict[str, Value]) -> set[str]:
    """The settings that say which run this is. The others may differ in an unchanged script."""
    keys = {key for key in values if key.startswith("hyperparameters:") or key.endswith(".enabled")}
    for hook in _hooks.hooks_of(inventory):
        keys.add(hook.path + PRESENT)
        keys.update(f"{hook.path}.{name}" for name in _arguments(hook.value))
    for name, iterator in inventory.iterators.items():
        keys.add(f"iterator:{name}.batch_size")
        sampler = sampler_of(iterator)
        for each in setting_names(sampler) or _arguments(sampler):
            keys.update([f"sampler:{name}.{each}", f"sampler:{name}.<{each}>"])
    # A user's text may be the path of a job's own folder.
    return {key for key in keys if key in values and not isinstance(values[key][1], str)}


class Settings:
    """Made before any extension is initialized, so that it knows what the script has set."""

    def __init__(self, inventory: Inventory) -> None:
        self._script = _read(inventory)
        self._defining_keys = _defining_keys(inventory, self._script)
        self._initialized = self._script
        self._changed: set[str] = set()
        self._scripts_arrays: dict[str, Any] = {}
        self._scripts_hooks: list[tuple[dict[str, Any], dict[str, Any]]] = []
        #: The values when a run was interrupted in this process, as in a notebook.
        self._at_end: dict[str, Value] | None = None

    @property
    def defining(self) -> dict[str, object]:
        """The script's values of the settings that say which run this is."""
        return {key: self._script[key][1] for key in sorted(self._defining_keys)}

    def end(self, inventory: Inventory) -> None:
        self._at_end = _read(inventory)

    def follow_edits(self, inventory: Inventory) -> None:
        """What the user has assigned since `end` counts as the script's."""
        if self._at_end is None:
            return
        now = _read(inventory, self._at_end)
        edits = {key: value for key, value in now.items() if self._at_end.get(key) != value}
        self._script = {**self._script, **edits}
        self._initialized = {**self._initialized, **edits}
        self._defining_keys |= _defining_keys(inventory, self._script) & set(edits)
        for key, (sampler, name) in _arrays(inventory).items():
            if key in edits:
                self._scripts_arrays[key] = copy.copy(getattr(sampler, name))
        if any(key.endswith(PRESENT) for key in edits):
            self._scripts_hooks = []

    def prefer_edits(self, inventory: Inventory, header: dict[str, Any]) -> None:
        """For a branch: drops the run's value of each hyperparameter that the script has edited.

        One of Chainer's schedules computes its rates from the script's, so those are scaled.
        """
        shifts = [root.value for root in inventory.roots if known(root.value).is_schedule]
        scheduled = tuple(f".{shift._attr}" for shift in shifts)
        for key, old in header.get("script", {}).items():
            is_edited = key.startswith("hyperparameters:") and old != self._script.get(key)
            if is_edited and not (is_rate(key, self._script) and key.endswith(scheduled)):
                header["settings"].pop(key, None)

    def note_arrays(self, inventory: Inventory) -> None:
        """Called before an iterator's snapshot is loaded, which may hold the sampler's arrays."""
        if self._at_end is None:
            for key, (sampler, name) in _arrays(inventory).items():
                self._scripts_arrays[key] = copy.copy(getattr(sampler, name))

    def restore_arrays(self, inventory: Inventory, data: CheckpointData | None) -> None:
        """Called after that load. Those that the run in `data` has not changed are the script's."""
        changed = {} if data is None else data.header["settings"]
        for key, (sampler, name) in _arrays(inventory).items():
            value = self._scripts_arrays.get(key)
            if data is not None and key in changed:
                saved = data.arrays.get(f"chainer_ext/settings/{key}")
                value = saved.tolist() if saved is not None and isinstance(value, list) else saved
            if value is not None:
                setattr(sampler, name, copy.copy(value))

    def begin(self, inventory: Inventory, header: dict[str, Any]) -> None:
        """Called once the extensions are initialized. Restores what is in a checkpoint's header."""
        if self._at_end is None:
            owners = _hooks.hookables(inventory).values()
            holders = [holder for owner in owners for holder in _hooks.holders(owner).values()]
            self._scripts_hooks = [(holder, dict(holder)) for holder in holders]
        elif header:
            self._go_back(inventory)
        else:
            return  # It was interrupted before its first save, and simply goes on.
        script, now = self._script, _read(inventory, self._script)
        changed, was_script = header.get("settings", {}), header.get("script", {})
        # What was set before the first update is set again by an initializer, but not by an
        # extension with ``call_before_training``.
        first = {
            key: value
            for key, value in header.get("first_settings", {}).items()
            if now.get(key) == script.get(key) == was_script.get(key)
        }
        if self._at_end is None:  # The header keeps them, since a loop may load it a second time.
            changed.update(dict(_scaled_rates(changed, was_script, script, now)))
        values = {**first, **changed}
        for path, recipe in header.get("hooks", {}).items():
            is_missing = now.get(path + PRESENT) != [None, True]
            if is_missing and path + PRESENT in values:
                _hooks.add_again(inventory, recipe)
        for path in sorted(_restore(inventory, values)):
            messages.warn(
                f"the checkpoint has values for {path}, but the script has not set that up"
            )
        self._initialized = _read(inventory, script)
        self._changed = set(changed)

    def _go_back(self, inventory: Inventory) -> None:
        """Undoes what an interrupted run has changed in these very objects."""
        for holder, hooks in self._scripts_hooks:
            holder.clear()
            holder.update(hooks)
        now = _read(inventory)
        for path, owner, names in _owners(inventory):
            if path.startswith("hyperparameters:"):  # A rule's own value hides its optimizer's.
                for name in [x for x in names if f"{path}.{x}" in now.keys() - self._initialized]:
                    delattr(owner, name)
        _restore(inventory, self._initialized)

    def save(self, inventory: Inventory, arrays: dict[str, object]) -> dict[str, object]:
        """Adds to a checkpoint's `arrays`, and returns entries for its header."""
        now = _read(inventory, [*self._script, *self._initialized])
        self._changed |= {key for key in now if self._initialized.get(key) != now[key]}
        changed = {key: now[key] for key in now if key in self._changed}
        first = {k: now[k] for k in now if k not in changed and self._script.get(k) != now[k]}
        for key, (sampler, name) in _arrays(inventory).items():
            if key in changed:
                arrays[f"chainer_ext/settings/{key}"] = getattr(sampler, name)
        script = {key: self._script.get(key) for key in [*changed, *first]}
        recipes = _hooks.recipes(inventory)
        return {
            "settings": changed,
            "first_settings": first,
            "script": script,
            "hooks": {path: recipes[path] for path in recipes if path + PRESENT in script},
        }


def _scaled_rates(
    changed: dict[str, Value],
    was: dict[str, Value],
    script: dict[str, Value],
    now: dict[str, Value],
) -> Iterator[tuple[str, Value]]:
    """The rates that a schedule has changed and that the script has edited, by new over old."""
    for key, (dtype, value) in changed.items():
        old, new = was.get(key), script.get(key)
        # An initializer that sets the rate by itself has no use for the script's.
        if is_rate(key, script) and old and new and old[1] and old != new and now.get(key) == new:
            yield key, [dtype, value * new[1] / old[1]]


def _restore(inventory: Inventory, values: dict[str, Value]) -> set[str]:
    """Returns the paths of the owners that are missing."""
    now = _read(inventory)
    owners = {path: owner for path, owner, _ in _owners(inventory) if owner is not None}
    hooks = {hook.path: hook for hook in _hooks.hooks_of(inventory)}
    missing = set()
    for key, (dtype, value) in values.items():
        path, _, name = key.rpartition(".")
        if key.endswith(PRESENT) and not value:
            if path in hooks:
                del hooks[path].holder[hooks[path].name]
        elif path not in owners:
            missing.add(path)
        elif now.get(key) != [dtype, value] and not name.startswith("<"):
            setattr(owners[path], name, numpy.dtype(dtype).type(value) if dtype else value)
    return missing
