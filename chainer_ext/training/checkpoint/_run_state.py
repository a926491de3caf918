"""All that decides how a run goes on: Chainer's snapshot, and what that leaves out.

A checkpoint has five kinds of content, which are restored in this order:

1. The *settings* that the run has changed, since a batch size decides how an iterator loads.
2. The *core*: counters, iterators, optimizers and models, under the keys of Chainer's snapshot.
3. The *attributes* that the run has changed in the user's objects, as `attributes` explains. Those
   of a dataset come before the core, since its iterator goes by its length.
4. The *parts*: extensions, triggers and declared objects that have a ``serialize`` method. The
   script may have been edited, so each is loaded from the saved part that matches it, or else
   starts afresh.
5. What Chainer forgets of links and optimizers, and last of all the global generators.

Under a Trainer that happens twice. `preview` comes before the extensions are initialized, so that
they see the resumed run. An initializer may yet create its state or set the dataset, so `begin`
then loads it all again.
"""

from __future__ import annotations

import warnings
from collections import ChainMap
from contextlib import suppress
from typing import Any

import chainer
import numpy

from chainer_ext import messages
from chainer_ext.iterators import ordering_kind, restart_epoch, unwrap
from chainer_ext.protocols import Array
from chainer_ext.training.checkpoint import _models, _parts
from chainer_ext.training.checkpoint._finding import PartFinder
from chainer_ext.training.checkpoint._format import CheckpointData
from chainer_ext.training.checkpoint._inventory import Inventory
from chainer_ext.training.checkpoint._known_types import Moment, known
from chainer_ext.training.checkpoint._matching import Identity, match
from chainer_ext.training.checkpoint._parts import Part, StateCopy
from chainer_ext.training.checkpoint._serializers import Entries, Restorer, Saver, on_host
from chainer_ext.training.checkpoint._settings import Settings
from chainer_ext.training.checkpoint.attributes import RunAttributes, restore_older
from chainer_ext.user_code import randomness

_SHOWN = 20


class RunState:
    """Made before any extension is initialized."""

    def __init__(self, inventory: Inventory) -> None:
        self.settings = Settings(inventory)
        self._attributes = RunAttributes(inventory)
        self._orderings: dict[str, str | None] = {}

    def stop_trigger_copy(self, inventory: Inventory) -> StateCopy:
        parts = [x for x in PartFinder(inventory).parts if x.identity.role == "stop_trigger"]
        return StateCopy(parts, self._attributes.of_role("stop_trigger"))

    def end(self, inventory: Inventory) -> None:
        """The run is over, but may go on in this process."""
        self.settings.end(inventory)
        self._attributes.end(inventory)

    def capture(
        self, inventory: Inventory, stop_trigger: StateCopy, summing: set[str]
    ) -> tuple[CheckpointData, dict[str, Any]]:
        """The checkpoint and the run's links. The optimizers in `summing` have gradients."""
        serializer = Saver()
        parts = PartFinder(inventory).parts
        links = _links(inventory, parts)
        inventory.core.serialize(serializer)
        copied = {part.identity for part in stop_trigger.parts}
        for part in parts:
            if part.identity not in copied:
                part.serialize(serializer)
        header = {
            **_models.save(inventory, summing, serializer),
            **self._attributes.save(inventory, serializer.target),
            **self.settings.save(inventory, serializer.target),
            "parts": [part.identity for part in parts],
            "orderings": self._orderings,
            "batch_size": _batch_size(inventory),
        }
        arrays = on_host({**serializer.target, **stop_trigger.values})
        randomness.save_globals(header, arrays)
        return CheckpointData(arrays, header), links

    def preview(self, inventory: Inventory, data: CheckpointData) -> None:
        """Loads what it can, and says nothing of the rest."""
        self.settings.note_arrays(inventory)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                _load_core(inventory, data.arrays)
            except Exception:
                with suppress(Exception):
                    _load_core(inventory, _fitted(inventory, data, set(_ours(inventory))))
            self.settings.restore_arrays(inventory, None)
            parts = PartFinder(inventory).parts
            matches = _matches(parts, data)
            for part in parts:
                is_wanted = part.identity.is_extension and not known(part.value).is_schedule
                if is_wanted and part.identity in matches:
                    with suppress(Exception):
                        _parts.load(part, matches[part.identity], data.arrays)

    def begin(
        self, inventory: Inventory, data: CheckpointData | None, is_same_data: bool = True
    ) -> dict[str, Any]:
        """Resumes from `data`, if there is any. Returns the run's links.

        Args:
            is_same_data: If not, what the saved run had changed in its datasets does not apply.
        """
        self._orderings = {path: ordering_kind(x) for path, x in _ours(inventory).items()}
        self.settings.note_arrays(inventory)
        self.settings.begin(inventory, data.header if data else {})
        found = PartFinder(inventory)
        self._attributes.watch(inventory, found.holders, [part.value for part in found.parts])
        if data is None:
            if inventory.progress.iteration:  # The script has loaded one of Chainer's snapshots.
                _parts.set_new_clocks(found.parts, _now(inventory))
            return _links(inventory, found.parts)
        was = {**self._orderings, **data.header.get("orderings", {})}
        restarted = {path for path in self._orderings if was[path] != self._orderings[path]}
        are_batches_new = bool(restarted) or data.header.get("batch_size") != _batch_size(inventory)

        stored = self._stored_attributes(found.parts, data)
        of_datasets = {x: stored.pop(x) for x in list(stored) if x.role == "datasets"}
        lost = self._attributes.restore(inventory, data, of_datasets if is_same_data else {}, False)
        afresh = self._restore_core(inventory, data, restarted)
        if data.header["format"] < 4:
            identities = [part.identity for part in found.parts]
            holders = self._attributes.holders
            lost += restore_older(inventory, data, holders, identities, are_batches_new)
        else:
            self._attributes.warn_of_swap(data.header["lost_by_swap"])
            lost += self._attributes.restore(inventory, data, stored, are_batches_new)

        parts = PartFinder(inventory).parts  # The attributes may have brought some.
        links = _links(inventory, parts)
        _models.prepare_lazy_links(links, data.arrays)
        afresh += [*_restore_parts(inventory, parts, data), *lost]
        _models.move_persistents(links)
        _models.restore_optimizers(inventory, data)
        if afresh:
            more = f"; and {len(afresh) - _SHOWN} more" if len(afresh) > _SHOWN else ""
            messages.warn(
                "the checkpoint has nothing that fits the following, so each starts afresh: "
                f"{'; '.join(afresh[:_SHOWN])}{more}"
            )
        return links

    def _stored_attributes(self, parts: list[Part], data: CheckpointData) -> dict[Identity, Any]:
        """For each holder what the checkpoint has of it, or None."""
        if data.header["format"] < 4:
            return {}
        stored = self._attributes.stored(data)
        holders = [holder.identity for holder in self._attributes.holders]
        saved_parts = [Identity(*each) for each in data.header["parts"]]
        matches = match([*saved_parts, *stored], [*(part.identity for part in parts), *holders])
        return {each: stored.get(matches[each]) if each in matches else None for each in holders}

    def _restore_core(
        self, inventory: Inventory, data: CheckpointData, restarted: set[str]
    ) -> list[str]:
        """Returns what starts afresh. The `restarted` iterators have another kind of sampler."""
        afresh = [
            f"the epoch of {path.removeprefix('updater/')[:-1]}, whose sampler is new"
            for path in restarted
            if data.arrays[f"{path}current_position"]
        ]
        afresh += _load_core(inventory, _fitted(inventory, data, restarted))
        if data.header["format"] > 1:
            self.settings.restore_arrays(inventory, data)
        for path in restarted:  # A toggle at an epoch's start plans it anew.
            iterator = _ours(inventory)[path]
            (iterator.start_shuffle if iterator.shuffling else iterator.stop_shuffle)()
        for name, replica in inventory.declared.items():
            if name.startswith("replicas/") and isinstance(replica, chainer.Link):
                replica.copyparams(inventory.optimizers["main"].target)  # Format 1 has none.
        return afresh


def _ours(inventory: Inventory) -> dict[str, Any]:
    """The core's iterators that are ours, by the key that they are saved under."""
    return {
        f"updater/iterator:{name}/": unwrap(iterator)
        for name, iterator in inventory.iterators.items()
        if ordering_kind(iterator)
    }


def _batch_size(inventory: Inventory) -> object:
    return getattr(unwrap(inventory.iterators.get("main")), "batch_size", None)


def _links(inventory: Inventory, parts: list[Part]) -> dict[str, Any]:
    return _models.all_links(inventory, {part.identity.key: part.value for part in parts})


def _fitted(inventory: Inventory, data: CheckpointData, restarted: set[str]) -> Entries:
    """The entries, with the epochs of some iterators `restarted`."""
    entries: ChainMap[str, Array] = ChainMap({}, data.arrays)  # type: ignore[arg-type]
    for path, iterator in _ours(inventory).items():
        if f"{path}chainer_ext_sampled" in entries:
            # The sampler may have been edited to give orders of another length.
            entries[f"{path}chainer_ext_sampled"] = numpy.asarray(False)
            if path in restarted:
                restart_epoch(entries, path, iterator)
    return entries


def _load_core(inventory: Inventory, saved: Entries) -> list[str]:
    """Returns the keys that are new in the script."""
    _models.prepare_lazy_links(_models.all_links(inventory, {}), saved)
    _models.prepare_rules(inventory, saved)
    rules = [(rule, rule.enabled) for _, _, rule in inventory.rules()]
    fresh = Saver()
    inventory.core.serialize(fresh)
    restorer = Restorer(saved, on_host(fresh.target))
    try:
        for rule, _ in rules:
            rule.enabled = False  # Chainer then accepts a rule that has never run or been saved.
        inventory.core.serialize(restorer)
    except KeyError as error:
        raise ValueError(f"the checkpoint lacks {error}, which the updater loads") from error
    finally:
        for rule, enabled in rules:
            rule.enabled = enabled
    return restorer.new_keys


def _matches(parts: list[Part], data: CheckpointData) -> dict[Identity, Identity]:
    current = [part.identity for part in parts]
    if "parts" in data.header:
        return match([Identity(*saved) for saved in data.header["parts"]], current)
    # Format 1 has no record of its parts, so they go by name.
    prefixes = {key[:end] for key in data.arrays for end in range(len(key)) if key[end] == "/"}
    return {x: x for x in current if x.key in prefixes or x.own_key in prefixes}


def _restore_parts(inventory: Inventory, parts: list[Part], data: CheckpointData) -> list[str]:
    matches = _matches(parts, data)
    if data.header["format"] == 1:
        # A part that the checkpoint does not list was loaded by the part that holds it.
        parts = [part for part in parts if part.identity in matches or not part.identity.path]
    progress = inventory.progress
    before = getattr(progress, "previous_epoch_detail", None) or 0.0
    before_answer = Moment(progress.iteration - 1, before, None)
    return _parts.restore(parts, matches, data.arrays, _now(inventory), before_answer)


def _now(inventory: Inventory) -> Moment:
    progress = inventory.progress
    detail = getattr(progress, "epoch_detail", 0.0)
    return Moment(progress.iteration, detail, inventory.core.elapsed_time)
