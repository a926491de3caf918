"""Whose run is in the folder? What tells one run from another, and the messages that say so."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from chainer_ext.iterators import fingerprint_of, ordering_kind, sampler_of
from chainer_ext.loading.reading import Fingerprint, difference
from chainer_ext.training.checkpoint._inventory import Inventory
from chainer_ext.training.checkpoint._settings import PRESENT, is_rate

_SHOWN = 12
_UNSET = "not set"


class Definition:
    """What the script has set up, before anything is loaded or trained. Checkpoints record it."""

    def __init__(self, inventory: Inventory, header: Mapping[str, Any]) -> None:
        """`header` is that of the checkpoint to compare with, or empty."""
        #: Whether the script has loaded a snapshot, or goes on with objects that have trained.
        self._has_state = bool(inventory.progress.iteration)
        self._samplers = {name: ordering_kind(x) for name, x in inventory.iterators.items()}
        self._stateful_samplers = tuple(
            f"sampler:{name}."
            for name, iterator in inventory.iterators.items()
            if hasattr(sampler_of(iterator), "serialize")
        )
        saved = _fingerprints(header)
        self._fingerprints = {
            name: fingerprint_of(iterator, saved.get(name))
            for name, iterator in inventory.iterators.items()
        }

    def record(self, settings: Mapping[str, object]) -> dict[str, object]:
        """Entries for a checkpoint's header."""
        return {
            "definition": dict(settings),
            "samplers": self._samplers,
            "fingerprints": self._fingerprints,
            "began_with_state": self._has_state,
        }

    def data_differences(self, header: Mapping[str, Any]) -> Iterator[str]:
        for name, then in _fingerprints(header).items():
            now = self._fingerprints.get(name)
            if then and now and (found := difference(then, now)):
                whose = "" if name == "main" else f" of the iterator {name!r}"
                yield f"the training data{whose} {found}"

    def setting_differences(
        self, header: Mapping[str, Any], settings: Mapping[str, object]
    ) -> Iterator[str]:
        for name, then in _samplers(header).items():
            now = self._samplers.get(name)
            if then and now and then != now:
                shown = [kind.replace("NoneType", "none") for kind in (then, now)]
                yield "the sampler of the iterator {!r} was {}, and is {} now".format(name, *shown)
        saved, changed = _settings(header, settings), header["settings"]
        may_be_loaded = self._has_state or header.get("began_with_state")
        for key in {**saved, **settings} if "definition" in header else saved:
            old, new = saved.get(key, _UNSET), settings.get(key, _UNSET)
            is_state = (may_be_loaded and key.startswith(self._stateful_samplers)) or (
                self._has_state and key in changed
            )
            # A hook or a sampler that has come or gone is named once, and not by each attribute.
            is_detail = _UNSET in (old, new) and not key.startswith("hyper") and PRESENT not in key
            if old != new and repr(old) != repr(new) and not is_state and not is_detail:
                yield _difference(key, old, new, changed.get(key), is_rate(key, settings))


def _fingerprints(header: Mapping[str, Any]) -> dict[str, Fingerprint | None]:
    return dict(header.get("fingerprints") or {"main": header.get("fingerprint")})


def _samplers(header: Mapping[str, Any]) -> dict[str, str | None]:
    """Format 2 has only those that were in use, which an initializer may have set."""
    in_use = header.get("orderings", {})
    older = {key.removeprefix("updater/iterator:")[:-1]: kind for key, kind in in_use.items()}
    return dict(header.get("samplers", older))


def _settings(header: Mapping[str, Any], current: Mapping[str, object]) -> dict[str, object]:
    """Format 2 has the batch size, and the script's value of each setting that the run changed."""
    if "definition" in header:
        return dict(header["definition"])
    found = {"iterator:main.batch_size": header["batch_size"]} if "batch_size" in header else {}
    found.update({key: value[1] for key, value in header.get("script", {}).items() if value})
    return {key: value for key, value in found.items() if key in current}


def _difference(
    key: str, then: object, now: object, runs_value: list[object] | None, is_scaled: bool
) -> str:
    kind, _, rest = key.partition(":")
    path, _, name = rest.rpartition(".")
    if key.endswith(PRESENT):
        owner, _, hook = path.rpartition("/")
        return f"the hook {hook} of {owner!r} has been {'added' if now is True else 'removed'}"
    kinds = {"hyperparameters": "optimizer", "optimizer": "update rule"}
    whose = f"of the {kinds.get(kind, kind)} {path!r}"
    if name.startswith("<"):
        text = f"{name.strip('<>')} {whose} had other values"
        return text + (" (those of the run are kept, as it has changed them)" if runs_value else "")
    text = f"{name} {whose} was {then}, and is {now} now"
    if runs_value and is_scaled:
        return f"{text} (the run has changed it to {runs_value[1]}, which is scaled alike)"
    return text + (f" (the run has changed it, so {runs_value[1]} is kept)" if runs_value else "")


def listed(differences: list[str]) -> str:
    lines = differences[:_SHOWN]
    if len(differences) > _SHOWN:
        lines.append(f"and {len(differences) - _SHOWN} more")
    return "".join(f"\n  - {line}" for line in lines)


def _ways_out(*ways: str) -> str:
    ways = (
        *ways,
        "to keep that run and begin another, give this one another `out`",
        "to begin afresh and set that run aside, pass resume=False",
    )
    return "\nNothing has been trained or changed. Ways out:" + listed(list(ways))


def other_model(path: Path, how: str) -> ValueError:
    return ValueError(f"{path} is a checkpoint of another model: {how}.{_ways_out()}")


def other_run(path: Path, differences: list[str]) -> ValueError:
    going_on = "to go on from that run's weights all the same, pass allow_edits=True"
    return ValueError(
        f"{path} is a checkpoint of a run with other settings or other training data:"
        f"{listed(differences)}{_ways_out(going_on)}"
    )


def diverged_run(path: Path, last_finite: Path | None) -> ValueError:
    ways = []
    if last_finite is not None:
        ways.append(
            "to go back to the last finite checkpoint, give another `out` and pass "
            f"resume={str(last_finite)!r}"
        )
    return ValueError(f"the weights in {path} hold a NaN or an infinity.{_ways_out(*ways)}")


def other_origin(origin: Path, out: Path) -> ValueError:
    return ValueError(
        f"resume names {origin}, but {out} holds a run that has not branched from there: give "
        "the branch an `out` of its own, or pass resume=True to go on with that run"
    )


def finished_run(path: Path, differences: list[str], way_on: str) -> ValueError:
    """`way_on` says how to train it further."""
    text = f"{path} is the end of a finished run, so this script would train nothing"
    if differences:
        longer = "to train on from that run's weights, raise the limit and pass allow_edits=True"
        return ValueError(f"{text}, and it differs:{listed(differences)}{_ways_out(longer)}")
    ways = (
        "if the script is unchanged and you want that run's result, pass skip_finished=True",
        f"to train it further, {way_on}",
    )
    return ValueError(f"{text}. If you have edited it, the edit would not count.{_ways_out(*ways)}")
