"""The trainer's side of ``on_error``: it counts bad examples, and says when enough is enough."""

from __future__ import annotations

import warnings
from collections import Counter
from typing import NamedTuple

import numpy

from chainer_ext.core import BadExample, Failure, Indices, Span, add_note


class ErrorLog(NamedTuple):
    on_error: str
    max_errors: int
    failed: frozenset[int] = frozenset()

    def excess(self, bad: list[BadExample]) -> Failure | None:
        """The first failure beyond `max_errors`."""
        failed = set(self.failed)
        for example in bad:
            failed.add(example.dataset_index)
            if len(failed) > self.max_errors:
                return give_up(example, f"more than max_errors={self.max_errors} examples")
        return None

    def record(self, bad: list[BadExample]) -> ErrorLog:
        """Warns of each index that is new, up to `max_errors`."""
        failed = set(self.failed)
        for _, _, index, (error,) in bad:
            if index not in failed and len(failed) < self.max_errors:
                failed.add(index)
                verb = "skipped" if self.on_error == "skip" else "replaced"
                message = f"example {index} is {verb}: {type(error).__name__}: {error}"
                warnings.warn(message, RuntimeWarning, stacklevel=1)
        return self._replace(failed=frozenset(failed))


def give_up(example: BadExample, how_many: str) -> Failure:
    add_note(example.failure.error, f"{how_many} have failed")
    return example.failure


def served_indices(spans: list[Span], bad: list[BadExample]) -> Indices:
    """Those of `spans`, with a spare or nothing in place of each example that failed."""
    failures = Counter((example.key, example.position) for example in bad)
    served = []
    for key, position, indices, _, spares in spans:
        for offset, index in enumerate(indices.tolist()):
            if not (count := failures[key, position + offset]):
                served.append(index)
            elif spares is not None and count <= spares.shape[1]:
                served.append(spares[offset, count - 1])
    return numpy.array(served, numpy.intp)
