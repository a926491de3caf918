"""The trainer's side of ``on_error``: it counts bad examples, and says when enough is enough."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy

from chainer_ext import messages
from chainer_ext.loading import BadExample, Failure, Span
from chainer_ext.protocols import Indices


class ErrorLog(NamedTuple):
    on_error: str
    max_errors: int
    failed: set[int]

    def excess(self, bad: Sequence[BadExample]) -> Failure | None:
        """The first failure beyond `max_errors`."""
        new = set()
        for example in bad:
            if example.dataset_index not in self.failed:
                new.add(example.dataset_index)
            if len(self.failed) + len(new) > self.max_errors:
                return give_up(example, f"more than max_errors={self.max_errors} examples")
        return None

    def record(self, bad: Sequence[BadExample]) -> None:
        """Warns of each index that is new, up to `max_errors`."""
        for _, _, index, (error,) in bad:
            if index not in self.failed and len(self.failed) < self.max_errors:
                verb = "skipped" if self.on_error == "skip" else "replaced"
                message = f"example {index} is {verb}: {type(error).__name__}: {error}"
                messages.warn(message)
                self.failed.add(index)


def give_up(example: BadExample, how_many: str) -> Failure:
    messages.add_note(example.failure.error, f"{how_many} have failed")
    return example.failure


def served_indices(spans: list[Span], bad: Sequence[BadExample]) -> Indices:
    """Those of `spans`, with a substitute or nothing in place of each example that failed."""
    failures = Counter((example.key, example.position) for example in bad)
    served = []
    for key, position, indices, _, substitutes in spans:
        for offset, index in enumerate(indices.tolist()):
            if not (count := failures[key, position + offset]):
                served.append(index)
            elif substitutes is not None and count <= substitutes.shape[1]:
                served.append(substitutes[offset, count - 1])
    return numpy.array(served, numpy.intp)
