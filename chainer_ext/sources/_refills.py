"""Protects batches from a dataset that returns one buffer, refilled, each time.

Worker processes copy every example anyway. Elsewhere that would slow everybody down, so examples
are copied only if the first two reads of a thread gave the same memory.
"""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Iterator

import numpy

from chainer_ext.batching import detach, leaves
from chainer_ext.core import Example, Scope


class RefillGuard(threading.local):
    def __init__(self, copies: bool | None) -> None:
        self._copies = copies  # None until it is known.
        self._first: list[Example] = []

    def collect(
        self, examples: Iterator[Example], scope: Scope, offsets: list[int] | None = None
    ) -> list[Example]:
        """Draws all `examples`, and notes the offset of each in `offsets`."""
        if offsets is not None:
            examples = _noting(examples, scope, offsets)
        batch = self._probe(examples, scope) if self._copies is None else []
        batch += map(detach, examples) if self._copies else examples
        return batch

    def _probe(self, examples: Iterator[Example], scope: Scope) -> list[Example]:
        batch: list[Example] = []
        for example in examples:
            if batch and scope.offset is None:  # Of the same call of `__getitems__`.
                batch.append(detach(example))
            elif not self._first:
                self._first = [example]
                batch.append(detach(example))
            else:
                first = self._first.pop()
                self._copies = _overlap(first, example)
                if self._copies:
                    return [*batch, detach(example)]
                return [first, example] if batch else [example]  # The dataset's own objects.
        return batch


def _noting(examples: Iterator[Example], scope: Scope, offsets: list[int]) -> Iterator[Example]:
    for example in examples:
        offsets.append(scope.offset or 0)
        yield example


def _overlap(first: Example, second: Example) -> bool:
    if first is second and isinstance(first, (list, dict)):
        return True
    return not _addresses(first).isdisjoint(_addresses(second))


def _addresses(example: Example, depth: int = 2) -> set[int]:
    found = set()
    for leaf in leaves(example):
        if isinstance(leaf, numpy.ndarray):
            found |= {leaf.ctypes.data} if leaf.size else set()
        elif isinstance(leaf, bytearray):
            found.add(id(leaf))
        elif hasattr(type(leaf), "data_ptr"):  # PyTorch's tensors.
            found.add(leaf.data_ptr())
        elif depth and dataclasses.is_dataclass(leaf):
            fields = [getattr(leaf, field.name, None) for field in dataclasses.fields(leaf)]
            found |= _addresses(fields, depth - 1)
    return found
