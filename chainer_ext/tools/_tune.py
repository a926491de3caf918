"""Finds the quickest iterator for a dataset."""

from __future__ import annotations

import copy
import functools
import inspect
import math
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from chainer_ext import checks
from chainer_ext.data.batches import concat_examples
from chainer_ext.data.columns import as_dataset
from chainer_ext.iterators import MultiprocessIterator, MultithreadIterator, Options, SerialIterator
from chainer_ext.loading import HeldObjects
from chainer_ext.loading.reading import Summary, summaries_differ, summarize
from chainer_ext.messages import progress_bar
from chainer_ext.systems import system
from chainer_ext.user_code.randomness import globals_kept

if TYPE_CHECKING:
    from typing_extensions import Unpack

_COMPARED = 3  # Batches.


@dataclass
class _Candidate:
    kind: type
    workers: dict[str, int]
    examples: int = 0
    seconds: float = 0.0
    #: Why it does not count.
    fault: str = ""

    @property
    def speed(self) -> float:
        return self.examples / self.seconds if self.seconds and not self.fault else 0.0

    @property
    def arguments(self) -> list[str]:
        return [f"{name}={count}" for name, count in self.workers.items()]


class _Pick(functools.partial[Any]):
    """Takes a dataset as `tune` does, so a tuple holds columns."""

    def __call__(self, /, dataset: Any, *arguments: Any, **keywords: Any) -> Any:
        return super().__call__(as_dataset("dataset", dataset), *arguments, **keywords)


class Tuning:
    """What `tune` has found. Print it.

    Attributes:
        best: A ``functools.partial`` of the best class, with its worker arguments. Call it as you
            called `tune`.
    """

    def __init__(
        self,
        candidates: list[_Candidate],
        batch_size: int | None,
        options: dict[str, Any],
        is_columns: bool,
    ) -> None:
        top = max(each.speed for each in candidates)
        # The candidates are listed simplest first. A simpler class wins within 10%, and fewer
        # workers of that class win within 5%.
        kind = next(each.kind for each in candidates if each.speed >= 0.9 * top)
        same = [each for each in candidates if each.kind is kind]
        enough = max(0.9 * top, 0.95 * max(each.speed for each in same))
        best = next(each for each in same if each.speed >= enough)
        self.best = _Pick(best.kind, **best.workers)

        lines = [f"{'':<38}{'examples/s':>12}{'x serial':>10}"]
        for each in candidates:
            name = " ".join([each.kind.__name__, *each.arguments])
            figures = f"{each.speed:>12,.0f}{each.speed / candidates[0].speed:>10.2f}"
            lines.append(
                f"{name:<38}{figures if each.speed else each.fault or 'no time to try it'}"
            )
        given = [f"{name}=..." for name in _accepted(kind, options)]
        sizes = [str(batch_size)] if batch_size else []
        arguments = ", ".join([*sizes, *best.arguments, *given])
        line = f"chainer_ext.{kind.__name__}(dataset, {arguments})"
        if is_columns:  # To the classes, a tuple holds examples.
            line = f"train, _ = chainer_ext.make_iterators(dataset, None, {arguments})"
        lines += ["", line]
        if kind is MultithreadIterator:
            lines.append("The dataset must be safe to read from several threads at once.")
        self._text = "\n".join(lines)

    def __repr__(self) -> str:
        return self._text


def tune(
    dataset: Any, batch_size: int | None = None, *, seconds: float = 10, **options: Unpack[Options]
) -> Tuning:
    """Times the three iterator classes on a dataset, with several numbers of workers.

    A candidate counts only if its batches equal the serial class's. Within 10% of the quickest,
    the simpler class wins: serial, then threads, then processes.

    Args:
        dataset: Whatever `make_iterators` takes.
        batch_size: The iterator's.
        seconds: About how long it may take. It is longer if a few batches take that long.
        options: The iterator's other arguments, such as ``converter``.

    Returns:
        A table to print. Its ``best`` is a ``functools.partial`` of the class and its workers.
    """
    end = time.perf_counter() + checks.above("seconds", seconds)
    if names := {"n_processes", "n_threads"} & set(options):
        raise TypeError(
            f"tune() takes the iterators' arguments but for their workers, not {min(names)}"
        )
    checks.refuse_unknown("tune", options, Options.__annotations__)
    cpus = system.usable_cpus()
    processes = sorted({1, max(cpus // 4, 1), max(cpus // 2, 1), cpus, min(max(2 * cpus, 8), 32)})
    candidates = [
        _Candidate(SerialIterator, {}),
        *(_Candidate(MultithreadIterator, {"n_threads": n}) for n in (1, 2, 4, 8, 16, 32)),
        *(_Candidate(MultiprocessIterator, {"n_processes": n}) for n in processes),
    ]
    rows = as_dataset("dataset", dataset)
    trial = _Trial(rows, batch_size, {"seed": 0, **options, "repeat": True})
    with globals_kept(), progress_bar("tune", len(candidates), "iterator", delay=2) as bar:
        # These are tried however slow a batch is, since that is where workers gain the most.
        likely = [{}, {"n_processes": cpus}, {"n_threads": 32}]
        for each in sorted(candidates, key=lambda x: x.workers not in likely):
            if each.workers in likely or time.perf_counter() < end:
                trial.run(each, seconds * 0.4 / len(candidates))
            bar.update()
        # One short turn is noisy, so the best of each class and its nearest rivals go on in turns.
        while (left := end - time.perf_counter()) > seconds / 20:
            ranking = sorted(candidates, key=lambda x: -x.speed)
            rivals = [x for x in ranking if x.speed > 0.7 * ranking[0].speed][:5]
            if len(rivals) < 2:
                break
            for each in rivals:
                if time.perf_counter() < end:
                    trial.run(each, min(left / len(rivals), seconds / 40))
    return Tuning(candidates, batch_size, dict(options), isinstance(dataset, tuple))


def _accepted(kind: type, options: dict[str, Any]) -> dict[str, Any]:
    return {name: x for name, x in options.items() if name in inspect.signature(kind).parameters}


class _Trial:
    def __init__(self, dataset: Any, batch_size: int | None, options: dict[str, Any]) -> None:
        self._dataset, self._batch_size, self._options = dataset, batch_size, options
        #: The first batches of the serial class.
        self._expected: list[list[Summary]] = []
        #: The examples and the seconds of the quickest of them.
        self._quickest = 0, math.inf
        self._stacks = True

    def run(self, candidate: _Candidate, seconds: float) -> None:
        options = _accepted(candidate.kind, self._options)
        for name in {"order_sampler", "batch_sampler"} & set(options):
            with suppress(Exception):  # It may have state. Most that cannot be copied have none.
                options[name] = copy.deepcopy(options[name])
        held = HeldObjects(dataset=self._dataset, converter=options.get("converter")).generators
        states = held.save()
        try:
            with candidate.kind(
                self._dataset, self._batch_size, **options, **candidate.workers
            ) as iterator:
                if candidate.kind is SerialIterator:  # Workers are compared with its batches.
                    iterator._seeds_held = True
                iterator.set_epoch(0)  # So that it ends no epoch of the dataset.
                self._time(candidate, iterator, seconds)
        except Exception as error:
            if candidate.kind is SerialIterator:
                raise
            candidate.fault = f"raises {type(error).__name__}: {error}"[:200]
        finally:
            held.restore(states)

    def _time(self, candidate: _Candidate, iterator: Any, seconds: float) -> None:
        if not candidate.seconds and not self._agrees(candidate, iterator, seconds):
            candidate.fault = "its batches differ from the serial class's"
            if candidate.kind is MultithreadIterator:
                candidate.fault += ". If the dataset draws from numpy.random, use current_rng()"
            return
        if candidate.kind is SerialIterator and self._quickest[1] > 2 * seconds > 0.1:
            # The serial class loads nothing ahead, so the slow batches read so far give its speed.
            candidate.examples, candidate.seconds = self._quickest
            return
        self._next(iterator)
        for duration in (seconds / 4, seconds):  # The first uses up what was loaded ahead.
            began = time.perf_counter()
            examples = 0
            while time.perf_counter() - began < duration:
                examples += self._next(iterator)
        candidate.examples += examples
        candidate.seconds += time.perf_counter() - began

    def _next(self, iterator: Any) -> int:
        """Workers stack as they load, so the serial class's time must include stacking too."""
        batch = iterator.next()
        if self._stacks:
            try:
                concat_examples(batch)
            except Exception:  # The user has a converter of their own, which we do not know.
                self._stacks = False
        return len(batch)

    def _agrees(self, candidate: _Candidate, iterator: Any, seconds: float) -> bool:
        end = time.perf_counter() + seconds
        for number in range(len(self._expected) or _COMPARED):
            began = time.perf_counter()
            batch = iterator.next()
            taken = time.perf_counter() - began
            found = summarize([batch.arrays] if hasattr(batch, "arrays") else batch)
            if candidate.kind is not SerialIterator:
                if summaries_differ(found, self._expected[number]):
                    return False
                continue
            self._expected.append(found)
            if taken < self._quickest[1]:
                self._quickest = len(batch), taken
            if number and time.perf_counter() > end:  # The first may include opening files.
                break
        return True
