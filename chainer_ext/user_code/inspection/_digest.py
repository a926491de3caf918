"""A checksum of all that an object refers to, to tell later whether any of it has changed.

Pickle is the quickest way through lists, dicts, numbers and texts, so it serves as the walker, and
writes into a hash. It is never allowed to reduce an object, which would run the user's code.
Instead each object counts by its identity, and what it refers to is queued. The queue also keeps
a long chain of objects from overflowing the stack.

A digest means something only within one process.
"""

from __future__ import annotations

import array
import ctypes
import gc
import mmap
import pickle
import types
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any

import chainer
import numpy
import xxhash

from chainer_ext.protocols import Array
from chainer_ext.user_code.inspection import _code
from chainer_ext.user_code.inspection._copies import is_tensor, owner_of
from chainer_ext.user_code.inspection._walk import Predicate, is_in_library, parts_of

_DOWNLOAD = 1 << 22  # The values that come from a GPU at a time.

#: Pickle remembers every object that it has met, and beyond the processor's cache that takes two
#: thirds of its time. So a long list is taken in chunks, between which it forgets.
_CHUNK = 256
#: A larger chunk likely holds something that all items share, which must not be read for each.
_SMALL_CHUNK = 1 << 18


def digest(root: object, may_hold: Predicate, ignored: Collection[str] = ()) -> int | None:
    """None if it cannot be taken: lists are nested too deeply, or a thread changes them.

    Args:
        may_hold: Says which objects to look into. The others count by their identity alone.
        ignored: The names of attributes that do not count.
    """
    walker = _Walker(may_hold, ignored)
    walker.enqueue([root])
    try:
        while walker.queue or walker.long_lists:
            items, walker.queue = walker.queue, []
            walker.dump_items(items or walker.long_lists.pop())
    except RuntimeError:
        return None
    return walker.hash.intdigest()


class _Walker(pickle.Pickler):
    def __init__(self, may_hold: Predicate, ignored: Collection[str]) -> None:
        self.hash = xxhash.xxh3_64()
        super().__init__(types.SimpleNamespace(write=self._write), 5)
        self._may_hold, self._ignored = may_hold, ignored
        self.queue: list[object] = []
        self.long_lists: list[list[object]] = []
        #: The number of each object, by its id. It is held, so that no other object gets that.
        self._seen: dict[int, tuple[int, object]] = {}
        self._written = 0
        self._forgets = True

    def _write(self, data: bytes) -> None:
        self._written += len(data)
        self.hash.update(data)

    def dump_items(self, items: list[object]) -> None:
        for start in range(0, len(items), _CHUNK):
            self._written = 0
            self.dump(items[start : start + _CHUNK])
            self._forgets &= self._written < _SMALL_CHUNK
            if self._forgets:
                self.clear_memo()

    def enqueue(self, values: Iterable[object]) -> None:
        for value in values:
            if type(value) is tuple and len(value) < _CHUNK:  # Such as a dataset's columns.
                self.queue.append(tuple(map(self._set_aside, value)))
            else:
                self.queue.append(self._set_aside(value))

    def _set_aside(self, value: object) -> object:
        if type(value) is not list or len(value) <= _CHUNK:
            return value
        if id(value) not in self._seen:
            self._seen[id(value)] = len(self._seen), value
            self.long_lists.append(value)
        return "list", self._seen[id(value)][0]

    def reducer_override(self, value: Any) -> Any:
        """Pickle asks this for each object that is not of a built-in type."""
        if value is tuple:  # Pickle is asking about the stand-in that we have returned.
            return NotImplemented
        kind = type(value)
        if issubclass(kind, numpy.generic):
            return tuple, (kind.__name__, value.tobytes())
        if id(value) in self._seen:
            return tuple, (self._seen[id(value)][0],)
        self._seen[id(value)] = len(self._seen), value
        if issubclass(kind, numpy.ndarray):
            if kind is not numpy.ndarray:  # Such as the mask of a masked array.
                self.queue.append(getattr(value, "__dict__", None))
            return tuple, self._array(numpy.asarray(value), id(value))
        if kind is not types.ModuleType and self._may_hold(value):
            self.enqueue(self._parts(value))
        return tuple, (id(value),)

    def _array(self, values: Array, identity: int) -> tuple[object, ...]:
        form = values.shape, values.dtype.str
        owner = owner_of(values)
        if _is_mapped(owner) or not owner.flags.writeable:
            return form, identity, values.ctypes.data
        if values.dtype.hasobject:
            self.enqueue([values.tolist()])
        elif values.flags.forc or values is owner:
            self.hash.update(values.ravel("K").view("u1").data)
        else:  # A broadcast or a sliding window may be far larger than the memory below it.
            self.queue.append(owner)
            return form, values.strides, values.ctypes.data
        return form

    def _parts(self, value: Any) -> list[object]:
        kind = type(value)
        if kind is types.FunctionType or issubclass(kind, type):
            return _parts_of_code(value)
        if kind is array.array:
            return [value.tobytes()]
        if issubclass(kind, chainer.backends.cuda.ndarray):
            with value.device:
                flat = value.ravel()
                for start in range(0, flat.size, _DOWNLOAD):
                    self.hash.update(flat[start : start + _DOWNLOAD].get().view("u1"))
            return [value.shape]
        if is_tensor(value):
            with suppress(TypeError, RuntimeError):  # It is on a GPU, or NumPy lacks its dtype.
                return [value.detach().numpy()]
            return [value._version]  # PyTorch counts the writes.
        if not gc.is_tracked(value):
            # A range or a date, say. One that replaces it may get its address, but not its hash.
            with suppress(TypeError, ValueError):
                return [hash(value), *gc.get_referents(value)]
        attributes: dict[str, object] = {}
        with suppress(AttributeError):
            attributes = object.__getattribute__(value, "__dict__")
        keys = list(dict.keys(value)) if issubclass(kind, dict) else None
        others = [part for part in gc.get_referents(value) if part is not attributes]
        names = [name for name in attributes if name not in self._ignored]
        return [keys, others, names, *(attributes[name] for name in names)]


def _parts_of_code(value: Any) -> list[object]:
    """A library's globals and class attributes are its own caches, and no part of the data."""
    is_function = type(value) is types.FunctionType
    if is_in_library(value):
        return list(_code.captured(value)) if is_function else []
    return [*parts_of(value), id(value.__code__) if is_function else None]


def _is_mapped(owner: Array) -> bool:
    """Whether its memory is a file or shared memory, in which all processes see every write."""
    memory = owner.base.obj if isinstance(owner.base, memoryview) else owner.base
    return isinstance(memory, (mmap.mmap, ctypes.Array))
