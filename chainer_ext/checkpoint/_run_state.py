"""All that decides how a run goes on: Chainer's snapshot, and what that leaves out."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy
from chainer.serializers import npz

from chainer_ext.checkpoint import _generators, _models, _parts
from chainer_ext.checkpoint._format import CheckpointData
from chainer_ext.checkpoint._known_types import Moment, known
from chainer_ext.checkpoint._matching import Identity, match
from chainer_ext.checkpoint._serializers import Entries, Loader, on_host
from chainer_ext.checkpoint._settings import WEIGHTS, Settings, rules_of, sampler_of
from chainer_ext.core import Array, checks
from chainer_ext.iterators import ToggleableShuffling, restart_epoch
from chainer_ext.ordering import WeightedOrderSampler
from chainer_ext.training import Trainer, iterators_of, scalar, unwrap


class RunState:
    """Made before any other extension is initialized. `extension` is the `Checkpoint`."""

    def __init__(self, trainer: Trainer, extra: Mapping[str, object], extension: object) -> None:
        self._trainer, self._extra, self._extension = trainer, extra, extension
        self._settings = Settings(trainer)

    def _declared(self) -> dict[str, object]:
        extra = {f"extra/{name}": value for name, value in self._extra.items()}
        return {**_models.other_links(self._trainer), **extra}

    def links(self) -> dict[str, Any]:
        return _models.all_links(self._trainer, self._declared())

    def parts(self) -> list[_parts.Part]:
        samplers = map(sampler_of, iterators_of(self._trainer).values())
        others = [self._extension, *self._extra.values(), *samplers]
        return _parts.find_parts(self._trainer, self._declared(), others)

    def _iterators(self) -> dict[str, ToggleableShuffling]:
        """The updater's iterators that are ours, by the key that they are saved under."""
        found = getattr(self._trainer.updater, "_iterators", {}).items()
        return {
            f"updater/iterator:{name}/": unwrap(iterator)
            for name, iterator in found
            if isinstance(unwrap(iterator), ToggleableShuffling)
        }

    def _weights(self) -> dict[str, tuple[WeightedOrderSampler, Array]]:
        samplers = {name: sampler_of(x) for name, x in iterators_of(self._trainer).items()}
        return {
            f"sampler:{name}{WEIGHTS}": (sampler, sampler.weights)
            for name, sampler in samplers.items()
            if isinstance(sampler, WeightedOrderSampler)
        }

    def _batch_size(self) -> object:
        return getattr(unwrap(iterators_of(self._trainer).get("main")), "batch_size", None)

    def capture(self, stop_trigger: dict[str, object], summing: set[str]) -> CheckpointData:
        """`stop_trigger` is the state of that trigger's parts before it answered."""
        trainer, serializer, parts = self._trainer, npz.DictionarySerializer(), self.parts()
        self._serialize_core(serializer)
        for part in parts:
            if part.identity.role != "stop_trigger":
                part.serialize(serializer)
        header = {
            **_models.save(trainer, self.links(), summing, serializer),
            **self._settings.save(trainer),
            "parts": [part.identity for part in parts],
            "orderings": self._orderings,
            "batch_size": self._batch_size(),
            "observation": {
                k: x for k, value in trainer.observation.items() if (x := scalar(value))
            },
        }
        data = CheckpointData(on_host({**serializer.target, **stop_trigger}), header)
        _generators.save(data)
        return data

    def _serialize_core(self, serializer: Any) -> None:
        """The trainer without its extensions and its stop trigger."""
        trainer: Any = self._trainer
        held = trainer._extensions, trainer.stop_trigger
        try:
            trainer._extensions, trainer.stop_trigger = {}, None
            trainer.serialize(serializer)
        finally:
            trainer._extensions, trainer.stop_trigger = held

    def _load_core(self, saved: Entries) -> list[str]:
        """Returns the keys that are new in the script."""
        rules = [(rule, rule.enabled) for _, _, rule in rules_of(self._trainer)]
        self._serialize_core(fresh := npz.DictionarySerializer())
        try:
            for rule, _ in rules:
                rule.enabled = False  # Only then may a rule that has never run lack its state.
            self._serialize_core(loader := Loader(saved, on_host(fresh.target)))
        except KeyError as error:
            raise ValueError(f"the checkpoint lacks {error}, which the updater loads") from error
        finally:
            for rule, enabled in rules:
                rule.enabled = enabled
        is_incomplete = _models.complete_rule_states(self._trainer, saved)
        return self._load_core(saved) if is_incomplete else loader.new_keys

    def _matches(self, parts: list[_parts.Part], data: CheckpointData) -> dict[Identity, Identity]:
        current = [part.identity for part in parts]
        if "parts" in data.header:
            return match([Identity(*saved) for saved in data.header["parts"]], current)
        # Format 1 has no record of its parts, so they go by name.
        prefixes = {key[:end] for key in data.arrays for end in range(len(key)) if key[end] == "/"}
        return {x: x for x in current if x.key in prefixes or x.own_key in prefixes}

    def preview(self, data: CheckpointData, where: object) -> None:
        """Loads what it can before the extensions are initialized, so that they see it.

        An initializer may yet create its state or set the dataset, so `begin` loads it all again.
        """
        _models.prepare_lazy_links(self.links(), data.arrays)
        _models.check_signature(self._trainer, data, where)
        scripts = self._weights().values()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                self._load_core(data.arrays)
            except Exception:
                with suppress(Exception):
                    self._load_core(self._fitted(data, set(self._iterators())))
            for sampler, weights in scripts:
                sampler.weights = weights
            matches = self._matches(parts := self.parts(), data)
            for part in parts:
                is_wanted = part.identity.is_extension and not known(part.value).is_schedule
                if is_wanted and part.identity in matches:
                    with suppress(Exception):
                        _parts.load(part, matches[part.identity], data.arrays)

    def _fitted(self, data: CheckpointData, restarted: set[str]) -> Entries:
        """The entries, with the epochs of some iterators `restarted`."""
        entries = dict(data.arrays)
        for path, iterator in self._iterators().items():
            if f"{path}chainer_ext_sampled" in entries:
                # The sampler may have been edited to give orders of another length.
                entries[f"{path}chainer_ext_sampled"] = numpy.asarray(False)
                if path in restarted:
                    restart_epoch(entries, path, len(iterator.dataset))
        return entries

    def begin(self, data: CheckpointData | None) -> None:
        """Called once all extensions are initialized. Resumes from `data`, if there is any."""
        trainer, iterators = self._trainer, self._iterators()
        self._orderings = {k: x._planner.ordering.describe() for k, x in iterators.items()}
        if data is None:
            return self._settings.begin(trainer, {})
        header, scripts_weights = data.header, self._weights()
        self._settings.begin(trainer, header)
        was = {**self._orderings, **header.get("orderings", {})}
        restarted = {path for path in iterators if was[path] != self._orderings[path]}
        afresh = [
            f"the epoch of {path[8:-1]}, whose sampler is new"
            for path in restarted
            if data.arrays[f"{path}current_position"]
        ]
        afresh += self._load_core(self._fitted(data, restarted))
        for iterator in map(iterators.__getitem__, restarted):
            (iterator.start_shuffle if iterator.shuffling else iterator.stop_shuffle)()
        for name, replica in _models.other_links(trainer).items():
            if name.startswith("replicas/"):  # Format 1 has none.
                replica.copyparams(trainer.updater.get_all_optimizers()["main"].target)

        parts, updater = self.parts(), trainer.updater
        matches = self._matches(parts, data)
        if header["format"] == 1:  # What it has not listed was loaded by the part that holds it.
            parts = [part for part in parts if part.identity in matches or not part.identity.path]
        detail = getattr(updater, "epoch_detail", 0.0)
        before = getattr(updater, "previous_epoch_detail", None) or 0.0
        moments = {
            "": Moment(updater.iteration, detail, trainer.elapsed_time),
            "stop_trigger": Moment(updater.iteration - 1, before, None),
        }
        afresh += _parts.restore(parts, matches, data.arrays, moments)
        for key, (sampler, weights) in scripts_weights.items():
            if key not in header["settings"] and header["format"] > 1:
                sampler.weights = weights

        links, states = self.links(), header.get("recurrent", {}).values()
        if header.get("batch_size") == self._batch_size() and not restarted:
            _models.restore_recurrent(links, data)
        elif any(any(state.values()) for state in states):
            afresh.append("the state of recurrent links, as the batch size is new")
        _models.move_persistents(links)
        _models.restore_optimizers(trainer, data)
        observation = header["observation"].items()
        trainer.observation = {key: tuple(x) if len(x) > 1 else x[0] for key, x in observation}
        if afresh:
            more = f"; and {len(afresh) - 20} more" if len(afresh) > 20 else ""
            checks.warn(
                "the checkpoint has nothing that fits the following, so each starts afresh: "
                f"{'; '.join(afresh[:20])}{more}"
            )
