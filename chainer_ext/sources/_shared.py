"""A task as threads load it."""

from __future__ import annotations

from collections.abc import Callable
from operator import length_hint
from typing import TYPE_CHECKING

from chainer_ext.core import BadExample, Example, Scope, Task, call_user_code

if TYPE_CHECKING:
    from chainer_ext.sources._loader import Loader


class WholeTask:
    """Read at once, so by one thread."""

    width = 1

    def __init__(self, loader: Loader, task: Task) -> None:
        self._loader, self._task = loader, task

    def work(self) -> None:
        pass

    cancel = work

    def finish(self) -> object:
        return _unseeded(self._loader.load, self._task)


class SplitTask:
    """Each thread claims the next example that nobody has claimed."""

    def __init__(self, loader: Loader, task: Task) -> None:
        self._loader, self._task = loader, task
        self.width = sum(len(span.indices) for span in task.spans)
        # A list's iterator ends, for all threads at once, when the list is cleared.
        self._indices = [list(span.indices.flat) for span in task.spans]
        self._unclaimed = list(map(iter, self._indices))
        self._claims = list(map(enumerate, self._unclaimed))
        self._examples: list[dict[int, Example]] = [{} for _ in task.spans]
        self._bad: list[BadExample] = []
        self._errors: dict[tuple[int, int], BaseException] = {}

    def work(self) -> None:
        loader = self._loader
        for number, span in enumerate(self._task.spans):
            if not length_hint(self._unclaimed[number]):
                continue
            scope = loader.scope("examples", span)
            scope.seeds_globals = False
            examples = loader.source.examples(span, self._claims[number], scope, self._bad)
            offsets: list[int] = []
            try:
                loaded = call_user_code(scope, loader.guard.collect, examples, scope, offsets)
            except BaseException as error:
                self._errors[number, scope.offset or 0] = error
                return
            self._examples[number].update(zip(offsets, loaded))

    def cancel(self) -> None:
        for indices in self._indices:
            indices.clear()

    def finish(self) -> object:
        if self._errors:  # All before the first were claimed, so it is the serial class's error.
            raise self._errors.pop(min(self._errors))
        batch = [slots[offset] for slots in self._examples for offset in sorted(slots)]
        self._bad.sort(key=lambda bad: (bad.key, bad.position))
        return _unseeded(self._loader.finish, batch, self._task, self._bad)


def _unseeded(function: Callable[..., object], *arguments: object) -> object:
    """Loader threads share the global generators with the trainer, so they must not touch them."""
    scope = Scope("thread", (), None, 0)
    scope.seeds_globals = False
    return call_user_code(scope, function, *arguments)
