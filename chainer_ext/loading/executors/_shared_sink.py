"""One batch, as several threads read it."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from contextlib import suppress

from chainer_ext.data.batches import Batch
from chainer_ext.loading import Claims, Loader, Sink, Span, Task
from chainer_ext.protocols import Example
from chainer_ext.user_code.calling import Scope

#: The key of a span's scope and an offset in that span. Places sort in the order of the batch.
_Place = tuple[tuple[int, ...], int]


class SharedSink(Sink):
    """Each thread claims the next example that nobody has claimed."""

    def __init__(self, loader: Loader, task: Task) -> None:
        super().__init__(task, loader.copy, loader.new_witnesses())
        # A deque gives each item to one thread, also where Python has no GIL.
        self._unclaimed = {id(span): deque(enumerate(span.indices.flat)) for span in task.spans}
        self._examples: dict[_Place, Example] = {}
        self._errors: dict[_Place, BaseException] = {}

    def claim(self, span: Span) -> Claims | None:
        def claims() -> Claims:
            with suppress(IndexError):
                while True:
                    yield unclaimed.popleft()

        unclaimed = self._unclaimed[id(span)]
        return claims() if unclaimed else None

    def cancel(self) -> None:
        for unclaimed in self._unclaimed.values():
            unclaimed.clear()

    def add_examples(self, examples: Iterator[Example], scope: Scope) -> None:
        try:
            for example in examples:
                if self.witnesses is not None and self.witnesses.wants_more:
                    self.witnesses.add(example)
                kept = example if self._copy is None else self._copy(example)
                self._examples[scope.key, scope.offset or 0] = kept
        except BaseException as error:
            self._errors[scope.key, scope.offset or 0] = error

    def contents(self) -> list[Example]:
        if self._errors:  # All examples before the first error were read, as in the serial class.
            raise self._errors.pop(min(self._errors))
        self.bad_examples.sort(key=lambda bad: (bad.key, bad.position))
        return Batch(self._examples[place] for place in sorted(self._examples))
