"""All that decides how a run goes on: Chainer's snapshot, and what that leaves out.

A checkpoint has four kinds of content, which are restored in this order:

1. The *settings* that the run has changed, since a batch size decides how an iterator loads.
2. The *core*: counters, iterators, optimizers and models, under the keys of Chainer's snapshot.
3. The *parts*: extensions, triggers and declared state. The script may have been edited, so each
   is loaded from the saved part that matches it, or else starts afresh.
4. What Chainer forgets of links and optimizers, and last of all the global generators.

Under a Trainer that happens twice. `preview` comes before the extensions are initialized, so that
they see the resumed run. An initializer may yet create its state or set the dataset, so `begin`
then loads it all again.
"""

from __future__ import annotations

import warnings
from contextlib import suppress
from typing import Any

import chainer
import numpy

from chainer_ext import messages
from chainer_ext.iterators import ordering_kind, restart_epoch, unwrap
from chainer_ext.training.checkpoint import _models, _parts
from chainer_ext.training.checkpoint._attributes import Numbers
from chainer_ext.training.checkpoint._finding import HELD_LINK, PartFinder
from chainer_ext.training.checkpoint._format import CheckpointData
from chainer_ext.training.checkpoint._inventory import Inventory
from chainer_ext.training.checkpoint._known_types import Moment, known
from chainer_ext.training.checkpoint._matching import Identity, match
from chainer_ext.training.checkpoint._parts import Part, StateCopy
from chainer_ext.training.checkpoint._serializers import Entries, Restorer, Saver, on_host
from chainer_ext.training.checkpoint._settings import Settings
from chainer_ext.user_code import randomness

_SHOWN = 20


class RunState:
    """Made before any extension is initialized."""

    def __init__(self, inventory: Inventory) -> None:
        self.settings = Settings(inventory)
        self._numbers: dict[int, Numbers] = {}
        self._orderings: dict[str, str | None] = {}

    def parts(self, inventory: Inventory) -> list[Part]:
        return PartFinder(inventory, self._numbers).parts()

    def capture(
        self, inventory: Inventory, stop_trigger: StateCopy, summing: set[str]
    ) -> tuple[CheckpointData, dict[str, Any]]:
        """The checkpoint and the run's links. The optimizers in `summing` have gradients."""
        serializer = Saver()
        parts = self.parts(inventory)
        links = _links(inventory, parts)
        inventory.core.serialize(serializer)
        copied = {part.identity for part in stop_trigger.parts}
        for part in parts:
            if part.identity not in copied:
                part.serialize(serializer)
        header = {
            **_models.save(inventory, links, summing, serializer),
            **self.settings.save(inventory, serializer.target),
            "parts": [part.identity for part in parts],
            "twins": _twins(inventory, parts),
            "orderings": self._orderings,
            "batch_size": _batch_size(inventory),
        }
        data = CheckpointData(on_host({**serializer.target, **stop_trigger.values}), header)
        randomness.save_globals(data.header, data.arrays)
        return data, links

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
            parts = PartFinder(inventory, {}).parts()  # Numbers count from the initializers on.
            matches = _matches(parts, data)
            for part in parts:
                is_wanted = part.identity.is_extension and not known(part.value).is_schedule
                if is_wanted and part.identity in matches:
                    with suppress(Exception):
                        _parts.load(part, matches[part.identity], data.arrays)

    def begin(self, inventory: Inventory, data: CheckpointData | None) -> dict[str, Any]:
        """Resumes from `data`, if there is any. Returns the run's links."""
        self._orderings = {path: ordering_kind(x) for path, x in _ours(inventory).items()}
        self.settings.note_arrays(inventory)
        self.settings.begin(inventory, data.header if data else {})
        if data is None:
            return _links(inventory, self.parts(inventory))
        was = {**self._orderings, **data.header.get("orderings", {})}
        restarted = {path for path in self._orderings if was[path] != self._orderings[path]}
        afresh = self._restore_core(inventory, data, restarted)
        afresh += _add_twins(inventory, data)
        parts = self.parts(inventory)
        links = _links(inventory, parts)
        _models.prepare_lazy_links(links, data.arrays)
        afresh += _restore_parts(inventory, parts, data)

        states = data.header.get("recurrent", {}).values()
        if data.header.get("batch_size") == _batch_size(inventory) and not restarted:
            _models.restore_recurrent(links, data)
        elif any(any(state.values()) for state in states):
            afresh.append("the state of recurrent links, as the batch size is new")
        _models.move_persistents(links)
        _models.restore_optimizers(inventory, data)
        if afresh:
            more = f"; and {len(afresh) - _SHOWN} more" if len(afresh) > _SHOWN else ""
            messages.warn(
                "the checkpoint has nothing that fits the following, so each starts afresh: "
                f"{'; '.join(afresh[:_SHOWN])}{more}"
            )
        return links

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
    entries = dict(data.arrays)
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
    rules = [(rule, rule.enabled) for _, _, rule in inventory.rules()]
    fresh = Saver()
    inventory.core.serialize(fresh)
    restorer = Restorer(saved, on_host(fresh.target))
    try:
        for rule, _ in rules:
            rule.enabled = False  # Only then may a rule that has never run lack its state.
        inventory.core.serialize(restorer)
    except KeyError as error:
        raise ValueError(f"the checkpoint lacks {error}, which the updater loads") from error
    finally:
        for rule, enabled in rules:
            rule.enabled = enabled
    is_incomplete = _models.complete_rule_states(inventory, saved)
    return _load_core(inventory, saved) if is_incomplete else restorer.new_keys


def _matches(parts: list[Part], data: CheckpointData) -> dict[Identity, Identity]:
    current = [part.identity for part in parts]
    if "parts" in data.header:
        return match([Identity(*saved) for saved in data.header["parts"]], current)
    # Format 1 has no record of its parts, so they go by name.
    prefixes = {key[:end] for key in data.arrays for end in range(len(key)) if key[end] == "/"}
    return {x: x for x in current if x.key in prefixes or x.own_key in prefixes}


def _restore_parts(inventory: Inventory, parts: list[Part], data: CheckpointData) -> list[str]:
    matches = _matches(parts, data)
    if data.header["format"] == 1:  # What it has not listed was loaded by the part that holds it.
        parts = [part for part in parts if part.identity in matches or not part.identity.path]
    progress = inventory.progress
    detail = getattr(progress, "epoch_detail", 0.0)
    before = getattr(progress, "previous_epoch_detail", None) or 0.0
    moments = {
        "": Moment(progress.iteration, detail, inventory.core.elapsed_time),
        "stop_trigger": Moment(progress.iteration - 1, before, None),
    }
    return _parts.restore(parts, matches, data.arrays, moments)


def _twins(inventory: Inventory, parts: list[Part]) -> list[list[object]]:
    """For each link in an attribute, its identity and the key of a model's link that is like it.

    The run may have made it, as in ``self.best = model.copy("copy")``, and a resume must do so too.
    """

    def build(link: Any) -> object:
        return type(link), sorted((path, p.shape) for path, p in link.namedparams(False))

    models = _models.all_links(inventory, {})
    found: list[list[object]] = []
    for part in parts:
        if part.identity.kind == HELD_LINK:
            alike = [key for key, link in models.items() if type(link) is type(part.value)]
            twin = next((key for key in alike if build(models[key]) == build(part.value)), None)
            found.append([part.identity, twin])
    return found


def _add_twins(inventory: Inventory, data: CheckpointData) -> list[str]:
    """Makes the links that the saved run had put into attributes. Returns those it cannot make."""
    holders = {(root.role, root.owner): root.value for root in inventory.roots}
    present = {part.identity for part in PartFinder(inventory, {}).parts()}
    models = _models.all_links(inventory, {})
    lost = []
    for saved, twin in data.header.get("twins", ()):
        identity = Identity(*saved)
        holder = holders.get((identity.role, identity.owner))
        holder = getattr(holder, "__self__", holder)
        name, *within = identity.path[1:].split("/")
        if holder is None or identity in present:
            continue
        if twin in models and not within and getattr(holder, name, None) is None:
            setattr(holder, name, models[twin].copy("copy"))
        elif within and hasattr(holder, name):
            lost.append(str(identity))
    return lost
