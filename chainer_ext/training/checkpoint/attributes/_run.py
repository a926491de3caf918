"""The attributes of all holders in a run, and the swaps that keep them from being saved."""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping
from typing import Any

import chainer

from chainer_ext import messages
from chainer_ext.iterators import unwrap
from chainer_ext.serializing import as_bytes
from chainer_ext.training.checkpoint import _hooks, _models
from chainer_ext.training.checkpoint._format import CheckpointData
from chainer_ext.training.checkpoint._inventory import Inventory
from chainer_ext.training.checkpoint._matching import Identity
from chainer_ext.training.checkpoint.attributes._holder import Declared, Holder, Saved, Watch
from chainer_ext.training.checkpoint.attributes._records import (
    KEY,
    Arrays,
    Record,
    Shared,
    StoredArrays,
)


class RunAttributes:
    """Made before any extension is initialized."""

    def __init__(self, inventory: Inventory) -> None:
        self._watches: list[Watch] = []
        self._elsewhere: set[int] = set()
        self._equipment = _equipment(inventory)
        self._set_by_initializers: set[str] = set()
        #: A swap that an earlier call of ``run`` has made in these objects.
        self._earlier_swap: str | None = None
        self._has_warned = False

    def watch(self, inventory: Inventory, holders: list[Holder], parts: list[object]) -> None:
        """Called once the extensions are initialized. The `parts` are saved on their own."""
        script, self._equipment = self._equipment, _equipment(inventory)
        self._set_by_initializers |= set(_swapped(script, self._equipment))
        known = {id(watch.holder.value): watch for watch in self._watches}
        others = [*parts, *inventory.passed_over, *(holder.value for holder in holders)]
        self._elsewhere = set(map(id, [*_core_objects(inventory).values(), *others]))
        self._watches = []
        for holder in holders:
            if id(holder.value) in known:  # It is a second call of ``run``.
                known[id(holder.value)].holder = holder
                self._watches.append(known[id(holder.value)])
            elif holder.kind is not None:
                self._watches.append(Watch(holder, self._elsewhere))

    def of_role(self, role: str) -> list[Watch]:
        return [watch for watch in self._watches if watch.holder.identity.role == role]

    @property
    def holders(self) -> list[Holder]:
        return [watch.holder for watch in self._watches]

    def end(self, inventory: Inventory) -> None:
        """The run is over, but may go on in this process."""
        now = _equipment(inventory)
        for name in _swapped(self._equipment, now):
            self._earlier_swap = f"{name} is new"
        self._equipment = now
        for watch in self._watches:
            watch.end()

    def _shared(self, inventory: Inventory) -> Shared:
        def find() -> dict[str, Any]:
            found = _core_objects(inventory)
            for watch in self._watches:
                key = watch.holder.identity.key
                found.update({f"{key}:{path}": x.value for path, x in watch.baseline.nodes.items()})
            return found

        return Shared(find)

    def save(self, inventory: Inventory, entries: dict[str, Any]) -> dict[str, object]:
        """Adds to a checkpoint's `entries`, and returns some for its header."""
        self._follow_extra(inventory)
        shared = self._shared(inventory)
        found: list[tuple[Holder, Saved, Arrays]] = []
        for number, watch in enumerate(self._watches):
            arrays = Arrays(f"{KEY}/{number}")
            if saved := watch.save(shared, arrays):
                found.append((watch.holder, saved, arrays))
        for holder, saved, _ in found:
            if holder.is_declared and saved.problem:
                name = holder.identity.owner.removeprefix("extra/")
                text = saved.problem.text
                raise TypeError(f"in extra[{name!r}], {text}, which a checkpoint cannot store")

        loss = None
        swapped = _swapped(self._equipment, _equipment(inventory))
        if swap := self._swap(swapped, found):
            if any(self._is_missed(holder, saved, swapped) for holder, saved, _ in found):
                loss = swap
            found = [each for each in found if each[0].is_declared]
        self.warn_of_swap(loss)

        stored = []
        for holder, saved, arrays in found:
            problem = saved.problem and (saved.problem.text if saved.has_data else "")
            stored.append([holder.identity, saved.records, saved.has_batches, problem])
            entries.update({} if saved.problem else arrays.all_entries())
        if stored:
            entries[KEY] = as_bytes(stored)
        return {"has_swap": bool(swap), "lost_by_swap": loss}

    def _follow_extra(self, inventory: Inventory) -> None:
        """The script may put other values into ``extra`` during the run."""
        current = {k: x.value for k, x in inventory.declared.items() if isinstance(x, Declared)}
        kept = []
        for watch in self._watches:
            name = watch.holder.identity.owner
            if not watch.holder.is_declared:
                kept.append(watch)
            elif current.get(name) is watch.holder.value:
                kept.append(watch)
                del current[name]
        for name, value in current.items():
            self._elsewhere.add(id(value))
            kept.append(Watch(Holder(Identity.declared(name), value), self._elsewhere))
        self._watches = kept

    def _swap(self, swapped: list[str], found: list[tuple[Holder, Saved, Arrays]]) -> str | None:
        """Says what the run has put in that a resumed run would lack, if there is anything."""
        if swapped:
            return f"{swapped[0]} is new"
        for holder, saved, _ in found:
            if saved.problem and saved.problem.is_swap:
                return f"{saved.problem.text}, in {holder.identity}"
        return self._earlier_swap

    def _is_missed(self, holder: Holder, saved: Saved, swapped: list[str]) -> bool:
        """Whether starting afresh loses anything. Not so if its initializer redoes the swap."""
        initializer = getattr(type(holder.value), "initialize", None)
        has_initializer = initializer not in (None, chainer.training.Extension.initialize)
        if has_initializer and swapped and self._set_by_initializers.issuperset(swapped):
            return False
        return saved.has_data and not holder.is_declared

    def warn_of_swap(self, swap: str | None) -> None:
        if swap and not self._has_warned:
            self._has_warned = True
            messages.warn(
                f"the run has set up something that a checkpoint cannot hold ({swap}). So a resume "
                "restores no attributes of your objects, as with Chainer's snapshots: name those "
                "that matter in extra="
            )

    @staticmethod
    def stored(data: CheckpointData) -> dict[Identity, list[Any]]:
        """For each holder its records, whether it has batches, and its problem."""
        found = json.loads(data.arrays[KEY].tobytes()) if KEY in data.arrays else []
        return {Identity(*identity): rest for identity, *rest in found}

    def restore(
        self,
        inventory: Inventory,
        data: CheckpointData,
        stored: Mapping[Identity, list[Any]],
        are_batches_new: bool,
    ) -> list[str]:
        """Restores the holders in `stored`, by their present identities. Returns what it cannot."""
        shared, arrays = self._shared(inventory), StoredArrays(data.arrays)
        afresh = []
        for watch in self._watches:
            holder = watch.holder
            if holder.identity not in stored:
                continue
            records, has_batches, problem = stored[holder.identity] or ({}, False, None)
            if holder.is_declared and not records:
                problem = "it is new"
            elif not holder.is_declared and data.header["has_swap"]:
                problem = ""
            elif not holder.is_declared and has_batches and are_batches_new:
                problem = "it holds Variables, as recurrent links do, and the batches are new"
            if problem is None:
                problem = _try(functools.partial(watch.restore, _records(records), shared, arrays))
            if problem is not None:
                watch.start_afresh()
            if problem:
                afresh.append(f"{holder.identity} ({problem})")
        return afresh


def _records(stored: Mapping[str, list[Any]]) -> dict[str, Record]:
    return {name: Record(*record) for name, record in stored.items()}


def _try(restore: Any) -> str | None:
    try:
        restore()
    except (ValueError, KeyError) as error:
        return str(error)
    return None


def _core_objects(inventory: Inventory) -> dict[str, Any]:
    """What the run saves in other ways, by name."""
    found: dict[str, Any] = {"trainer": getattr(inventory.core, "trainer", None)}
    found.update({f"{root.role}/{root.owner}": root.value for root in inventory.roots})
    found.update({f"iterator:{name}": x for name, x in inventory.iterators.items()})
    found.update({f"optimizer:{name}": x for name, x in inventory.optimizers.items()})
    for key, link in _models.all_links(inventory, inventory.declared).items():
        found[key] = link
        found[f"{key}/device"] = link.device
        for name in link._params | link._persistent:
            value = vars(link)[name]
            if isinstance(value, chainer.Parameter):
                found[f"{key}/{name}"] = value
                value = value.array
            if hasattr(value, "nbytes"):
                found[f"{key}/{name}/array"] = value
    found.update({key: x for key, x in inventory.declared.items() if not isinstance(x, Declared)})
    return found


def _equipment(inventory: Inventory) -> dict[str, object]:
    """What a resumed run has only if the script sets it up, by the name that a warning gives it."""
    updater = inventory.progress
    found = {f"the {name}": getattr(updater, name, None) for name in ("converter", "loss_func")}
    found.update({f"the optimizer {name!r}": x for name, x in inventory.optimizers.items()})
    for name, iterator in inventory.iterators.items():
        found[f"the iterator {name!r}"] = iterator
        found[f"the dataset of {name!r}"] = getattr(unwrap(iterator), "dataset", None)
    for hook in _hooks.hooks_of(inventory):
        if not _hooks.can_be_made_again(hook.value):
            found[f"the {hook.path.replace(':', ' ', 1)}"] = hook.value
    return found


def _swapped(then: Mapping[str, object], now: Mapping[str, object]) -> list[str]:
    return [name for name, value in now.items() if value is not then.get(name)]
