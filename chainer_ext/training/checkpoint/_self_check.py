"""Notices when a resumed run departs from what the interrupted one did.

In the updates 1, 2, 4, 8, ... iterations after a save, a run notes a few numbers of its gradients,
and its hyperparameters. A run that resumes from that save passes the same updates, and compares.
"""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import chainer
import numpy

from chainer_ext import messages
from chainer_ext.training.checkpoint._inventory import Inventory
from chainer_ext.training.checkpoint._settings import hyperparameters

_GROUPS = 8  # The parameters are dealt into so many groups, each of which gives two numbers.
_HOOK = "chainer_ext_self_check"

#: For each optimizer that has updated: the relative error of rounding, and then its numbers.
_Gradients = dict[str, list[float]]


class _Note(NamedTuple):
    gradients: _Gradients
    #: None in the notes of format 2.
    hyperparameters: dict[str, object] | None = None


class SelfCheck:
    """Keeps the notes of the checkpoint of `iteration` in `path`, a line of JSON for each.

    Args:
        compares: False if the script is known to be edited, so that a departure is no news.

    Attributes:
        on_noted: Called within an update, as soon as its note is written.
    """

    def __init__(self, path: Path, iteration: int, inventory: Inventory, compares: bool) -> None:
        self._path, self._saved_at = path, iteration
        self._inventory = inventory
        self._optimizers = inventory.actual_optimizers
        self.on_noted: Callable[[], None] | None = None
        #: The optimizers whose next update is to be noted. Not all update in every iteration.
        self._due: set[str] = set()
        #: Those that have our hook just now, and the note that the hooks are filling.
        self._hooked: list[str] = []
        self._note = _Note({})
        self._iteration = iteration
        #: The file stays as it is for as long as this run agrees with it.
        self._unwritten: list[str] = []
        self._mode = "w"
        self._expected: dict[int, _Note] = {}
        with suppress(OSError, ValueError, TypeError):  # There are none, or a kill has cut them.
            for line in path.read_text().splitlines() if compares else ():
                noted_at, *note = json.loads(line)
                self._expected[noted_at] = _Note(*note)

    def before_update(self, iteration: int) -> None:
        """`iteration` is the one that the update leads to."""
        distance = iteration - self._saved_at
        is_power_of_two = distance & (distance - 1) == 0
        if is_power_of_two:
            self._due = set(self._optimizers)
        if not self._due:
            return
        self._iteration = iteration
        self._note = _Note({})
        for name in self._due:  # A hook sees the gradients before the updater can clear them.
            hook = functools.partial(self._take_note, name)
            self._optimizers[name].add_hook(hook, _HOOK + name, "pre")
            self._hooked.append(name)

    def _take_note(self, name: str, optimizer: Any) -> None:
        if name in self._note.gradients:  # An iteration may have several updates. The first counts.
            return
        gradients = {**self._note.gradients, name: _numbers(optimizer.target)}
        self._note = _Note(gradients, hyperparameters(self._inventory))
        if self.on_noted and self._due <= set(gradients):
            self._record()
            self.on_noted()

    def after_update(self) -> None:
        if self._hooked:
            self.cancel()
            self._due -= set(self._note.gradients)
            if self._note.gradients or self._iteration in self._expected:
                self._record()

    def cancel(self) -> None:
        """Takes our hooks off."""
        while self._hooked:
            name = self._hooked.pop()
            with suppress(KeyError):  # A new call of `setup` has dropped it.
                self._optimizers[name].remove_hook(_HOOK + name)

    def _record(self) -> None:
        note, expected = self._note, self._expected.get(self._iteration)
        self._unwritten.append(f"{json.dumps([self._iteration, *note])}\n")
        edited = "" if expected is None else _other_hyperparameter(expected, note)
        if expected and not edited and _as_text(expected.gradients) == _as_text(note.gradients):
            return
        with suppress(OSError), self._path.open(self._mode) as file:  # A save reports a full disk.
            file.writelines(self._unwritten)
        # The check ends at any difference, since even rounding grows until it is large.
        self._expected = {}
        self._unwritten = []
        self._mode = "a"
        if expected and (edited or _is_beyond_rounding(expected.gradients, note.gradients)):
            messages.warn(
                f"the resumed run departs from the interrupted one by iteration {self._iteration}"
                f"{edited}: the script has been edited, or it holds state that belongs in extra="
            )


def _as_text(value: object) -> str:
    """So that NaN equals itself."""
    return json.dumps(value, sort_keys=True)


def _other_hyperparameter(then: _Note, now: _Note) -> str:
    """They are compared exactly: a schedule that starts over has only a tiny effect at first."""
    for key, was in (then.hyperparameters or {}).items():
        value = (now.hyperparameters or {}).get(key, was)
        if value != was and _as_text(value) != _as_text(was):
            return f", where {key} is {value} and was {was}"
    return ""


def _numbers(link: Any) -> list[float]:
    sums, rounding = numpy.zeros((_GROUPS, 2)), 0.0
    for number, (_, parameter) in enumerate(sorted(link.namedparams(False))):
        if (gradient := parameter.grad) is not None and gradient.size:
            rounding = max(rounding, float(numpy.finfo(gradient.dtype).eps) ** 0.5)
            with chainer.using_device(parameter.device), numpy.errstate(all="ignore"):
                wide = gradient.astype(numpy.promote_types(gradient.dtype, "f"), copy=False)
                total, square = float(wide.sum()), float((wide * wide).sum())
                sums[number % _GROUPS] += total / gradient.size**0.5, square**0.5
    return [rounding, *sums.ravel().tolist()]


def _is_beyond_rounding(then: _Gradients, now: _Gradients) -> bool:
    """A difference is judged against the whole gradient, as some parameters get only noise."""
    for name in {*then, *now}:
        if name not in then or name not in now:
            return True
        (rounding, *old), (_, *new) = (_finite(note[name]) for note in (then, now))
        if numpy.linalg.norm(numpy.subtract(old, new)) > rounding * numpy.linalg.norm(old):
            return True
    return False


def _finite(numbers: list[float]) -> list[float]:
    """NaN and the infinities as one huge number, so that they equal each other and no other."""
    return [number if math.isfinite(number) else 1e99 for number in numbers]
