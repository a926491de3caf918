"""Notices when a resumed run departs from what the interrupted one did.

In the updates 1, 2, 4, 8, ... iterations after a save, a run notes a few numbers of its gradients.
A run that resumes from that save passes the same updates, and compares.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import chainer
import numpy

from chainer_ext.core import checks

_GROUPS = 8  # The parameters are dealt into so many groups, each of which gives two numbers.
_HOOK = "chainer_ext_self_check"

#: For each optimizer that has updated: the relative error of rounding, and then its numbers.
_Note = dict[str, list[float]]


class SelfCheck:
    """Keeps the notes of the checkpoint of `iteration` in `path`, a line of JSON for each."""

    def __init__(self, path: Path, iteration: int) -> None:
        self._path, self._saved_at = path, iteration
        #: The optimizers whose next update is to be noted. Not all update in every iteration.
        self._due: set[str] = set()
        #: The file stays as it is for as long as this run agrees with it.
        self._unwritten: list[str] = []
        self._mode = "w"
        self._expected: dict[int, _Note] = {}
        with suppress(OSError, ValueError, TypeError):  # There are none, or a kill has cut them.
            for line in path.read_text().splitlines():
                self._expected.update([json.loads(line)])

    def watch(self, update: Callable[[], None], iteration: int, optimizers: dict[str, Any]) -> None:
        """Runs `update`, which leads to `iteration`."""
        distance = iteration - self._saved_at
        if distance & (distance - 1) == 0:
            self._due = set(optimizers)
        if not self._due:
            return update()
        note: _Note = {}
        with ExitStack() as hooks:  # A hook sees the gradients before the updater can clear them.
            for name in self._due:

                def take_note(optimizer: Any, name: str = name) -> None:
                    note[name] = _numbers(optimizer.target)

                optimizers[name].add_hook(take_note, _HOOK + name, "pre")
                hooks.callback(optimizers[name].remove_hook, _HOOK + name)
            update()
        self._due -= set(note)
        if note or iteration in self._expected:
            self._record(iteration, note)

    def _record(self, iteration: int, note: _Note) -> None:
        expected = self._expected.get(iteration)
        self._unwritten.append(f"{json.dumps([iteration, note])}\n")
        if json.dumps(expected, sort_keys=True) == json.dumps(note, sort_keys=True):
            return
        is_departure = expected is not None and _is_beyond_rounding(expected, note)
        with suppress(OSError), self._path.open(self._mode) as file:  # A save reports a full disk.
            file.writelines(self._unwritten)
        # The check ends at any difference, since even rounding grows until it is large.
        self._expected, self._unwritten, self._mode = {}, [], "a"
        if is_departure:
            checks.warn(
                f"the resumed run departs from the interrupted one by iteration {iteration}: the "
                "script has been edited, or it holds state that belongs in Checkpoint(extra=)"
            )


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


def _is_beyond_rounding(then: _Note, now: _Note) -> bool:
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
