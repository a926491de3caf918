"""Protects the serial iterator from a dataset that returns one buffer, refilled, each time.

Workers copy every example anyway. Here that would slow everybody down, so examples are copied only
if the first two that were ever loaded lie in the same place.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain, islice

import numpy

from chainer_ext.batching import detach, leaves
from chainer_ext.core import Example


class RefillGuard:
    def __init__(self) -> None:
        self._first: list[Example] = []
        self._refills: bool | None = None

    def collect(self, examples: Iterator[Example]) -> list[Example]:
        batch = []
        if self._refills is None:
            if not self._first:
                self._first = [next(examples)]
                batch = [detach(self._first[0])]
            second = list(islice(examples, 1))
            if not second:
                return batch
            self._refills = _overlap(self._first[0], second[0])
            if batch and not self._refills:
                batch = self._first
            self._first = []
            examples = chain(second, examples)
        batch += map(detach, examples) if self._refills else examples
        return batch


def _overlap(first: Example, second: Example) -> bool:
    if first is second and isinstance(first, (list, dict)):
        return True
    return any(
        isinstance(a, numpy.ndarray)
        and isinstance(b, numpy.ndarray)
        and a.ctypes.data == b.ctypes.data
        for a, b in zip(leaves(first), leaves(second))
    )
