"""Protects batches from a dataset that returns one buffer, refilled, each time.

Worker processes copy every example anyway. Elsewhere that would slow everybody down, so examples
are copied only if the first two reads of a thread gave the same memory.
"""

from __future__ import annotations

import dataclasses
import threading
import warnings
from collections.abc import Iterator

import numpy

from chainer_ext.batching import detach, leaves, map_leaves
from chainer_ext.core import Example, Scope


class RefillGuard(threading.local):
    def __init__(self, copies: bool | None, refillers: dict[int, int]) -> None:
        self._refillers = refillers  # Shared by all threads: who refills the memory at an address.
        self._copies = copies  # None until it is known.
        self._copy = detach if copies else _copy_buffers
        self._first: list[Example] = []

    def collect(
        self, examples: Iterator[Example], scope: Scope, offsets: list[int] | None = None
    ) -> list[Example]:
        """Draws all `examples`, and notes the offset of each in `offsets`."""
        if offsets is not None:
            examples = _noting(examples, scope, offsets)
        batch = self._probe(examples, scope) if self._copies is None else []
        batch += map(self._copy, examples) if self._copies else examples
        return batch

    def _probe(self, examples: Iterator[Example], scope: Scope) -> list[Example]:
        batch: list[Example] = []
        for example in examples:
            if batch and scope.offset is None:  # Of the same call of `__getitems__`.
                batch.append(self._copy(example))
            elif not self._first:
                batch.append(self._copy(example))
                self._first = [example, _contents(example)]
            else:
                (first, contents), self._first = self._first, []
                self._copies = _overlap(first, example)
                if self._copies:
                    if _contents(first) != contents:
                        self._claim(_addresses(first) & _addresses(example))
                    return [*batch, self._copy(example)]
                return [first, example] if batch else [example]  # The dataset's own objects.
        return batch

    def _claim(self, addresses: set[int]) -> None:
        me = threading.get_ident()
        others = {self._refillers.setdefault(address, me) for address in addresses} - {me}
        if any(_is_loader(ident) for ident in others) and _is_loader(me):
            warnings.warn(
                "several threads refill one buffer of the dataset, so examples can be wrong: "
                "return a new array each time, or use n_threads=1 or worker processes",
                RuntimeWarning,
                stacklevel=1,
            )


def _copy_buffers(example: Example) -> Example:
    """Other objects keep their identity."""
    return map_leaves(lambda leaf: detach(leaf) if _addresses(leaf) else leaf, example)


def _is_loader(ident: int) -> bool:
    return any(t.ident == ident and t.name.startswith("chainer_ext") for t in threading.enumerate())


def _contents(example: Example) -> list[int]:
    arrays = [leaf for leaf in leaves(example) if isinstance(leaf, numpy.ndarray)]
    return [hash(array.tobytes()) for array in arrays]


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
