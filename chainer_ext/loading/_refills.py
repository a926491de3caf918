"""Notices a dataset that refills its memory, whose examples must be copied as they are read.

A batch holds the dataset's own objects, as in Chainer. That goes wrong if the dataset returns one
buffer again and again, or rows of a block that it later overwrites. So some examples of each batch
serve as witnesses: if one has changed by the time the batch is read, the dataset refills. The
batch is then read again, and from there on each example is copied.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import numpy
import xxhash

from chainer_ext.data.batches import is_gpu_array
from chainer_ext.protocols import Example
from chainer_ext.user_code.inspection import IMMUTABLE, copy_array, is_tensor, owner_of

#: Of a larger array only evenly spaced values are compared. It may be a table that all examples
#: share, which must not be read in full for each batch.
_MOST_BYTES = 8 << 20
_SAMPLE = 1 << 14


class Refills:
    """What an iterator has learned of its dataset."""

    def __init__(self) -> None:
        self.are_seen = False
        self.is_first_batch = True

    def new_witnesses(self) -> Witnesses:
        witnesses = Witnesses(is_thorough=self.is_first_batch)
        self.is_first_batch = False
        return witnesses


class Witnesses:
    """Examples, with the state in which the dataset has returned each.

    Args:
        is_thorough: Whether to take all examples, and to wait for arrays on a GPU. Otherwise it
            takes the first example of the batch.
    """

    def __init__(self, is_thorough: bool) -> None:
        self.is_thorough = is_thorough
        #: The fields are held, so that no other object gets their ids.
        self._seen: list[tuple[Example, Sequence[Any], list[object]]] = []
        self._has_changed = False

    @property
    def wants_more(self) -> bool:
        return self.is_thorough or not self._seen

    def add(self, example: Example) -> None:
        self._seen.append((example, _fields(example), self._state(example)))

    def any_has_changed(self) -> bool:
        if not self._has_changed:
            self._has_changed = any(self._state(x) != then for x, _, then in self._seen)
        return self._has_changed

    def renewed(self) -> Witnesses:
        """New witnesses that check every example, and begin with these as they are now."""
        witnesses = Witnesses(is_thorough=True)
        for example, _, _ in self._seen:
            witnesses.add(example)
        return witnesses

    def _state(self, example: Example) -> list[object]:
        fields = _fields(example)
        if IMMUTABLE.issuperset(map(type, fields)):  # Such as a long list of tokens.
            return list(map(id, fields))
        return [self._field_state(field) for field in fields]

    def _field_state(self, field: Any) -> object:
        if isinstance(field, (numpy.ndarray, numpy.void)):
            return _checksum(numpy.asarray(field))
        if is_gpu_array(field) and self.is_thorough:
            return _checksum(field.get())
        if is_tensor(field) and field.is_cpu and not field.is_sparse:
            return _checksum(field.detach().double().numpy())  # NumPy lacks some of its dtypes.
        return id(field)


def _checksum(array: Any) -> int:
    if array.nbytes > _MOST_BYTES:
        array = array.flat[:: array.size // _SAMPLE + 1]
    if array.dtype.hasobject:
        return xxhash.xxh3_64_intdigest(array.tobytes())  # The addresses of its items.
    return xxhash.xxh3_64_intdigest(array.ravel("K").view("u1"))


def _fields(example: Example) -> Sequence[Any]:
    if isinstance(example, dict):
        return list(example.values())
    return list(example) if isinstance(example, (tuple, list)) else [example]


def copy_fields(example: Example) -> Example:
    """Copies the example's own tuple, list or dict, and the arrays that stand directly in it."""
    kind = type(example)
    if kind is tuple or kind is list:
        return kind(map(_copy_field, example))
    if isinstance(example, tuple) and hasattr(kind, "_make"):
        return kind._make(map(_copy_field, example))
    if isinstance(example, dict):
        result = copy.copy(example)
        for key, field in example.items():
            result[key] = _copy_field(field)
        return result
    return _copy_field(example)


def _copy_field(field: Any) -> Any:
    """An array that is read-only, and no view of other memory, cannot be refilled."""
    if isinstance(field, numpy.ndarray):
        owner = owner_of(field)
        if owner.base is None and not owner.flags.writeable:
            return field
    return copy_array(field)
