"""Carries a job to a worker that is not forked, so that it behaves as it would in a forked one."""

from __future__ import annotations

import functools
import io
import mmap
import os
import pickle
import tempfile
import weakref
from collections import ChainMap
from multiprocessing import reduction
from types import FunctionType
from typing import IO, Any, ClassVar

import cloudpickle
import numpy

from chainer_ext import messages
from chainer_ext.data.columns import is_hdf5, reduce_hdf5
from chainer_ext.protocols import Array
from chainer_ext.systems import MappedFile, system
from chainer_ext.user_code import randomness
from chainer_ext.user_code.calling import Config

# cloudpickle copies lambdas and the classes of the main script. When a result refers to such a
# copy, it is sent as a token and arrives as the original.
_originals: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # By token.
_copies: dict[int, Any] = {}  # In a worker, by token.
_tokens: dict[int, int] = {}  # In a worker, by the id of the copy.
_shared: dict[int, IO[bytes]] = {}  # By the id of the array.
_MOST_SHARED = 64  # The fork server takes 256 descriptors in all.


def _global_generator(name: str) -> object:
    return getattr(randomness, name)


class _FunctionPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        # After `from numpy.random import rand`, a copy would be a generator that nobody seeds.
        for name in ("NUMPY_GLOBAL", "PYTHON_GLOBAL"):
            if value is _global_generator(name):
                return _global_generator, (name,)
        return super().reducer_override(value)


def pickle_config(config: Config) -> bytes:
    try:
        _FunctionPickler(stream := io.BytesIO(), 5).dump(config)
    except Exception:
        stream, configs = io.BytesIO(), [dict(filter(_can_send, x.items())) for x in config[:2]]
        _FunctionPickler(stream, 5).dump(Config(configs[0], configs[1], config.bit_generator))
    return stream.getvalue()


def _can_send(setting: tuple[str, object]) -> bool:
    try:
        _FunctionPickler(io.BytesIO(), 5).dump(setting)
    except Exception as error:
        message = f"chainer.config.{setting[0]} cannot be sent to worker processes: {error}"
        messages.warn(message)
        return False
    return True


class _JobPickler(_FunctionPickler):
    # With multiprocessing's reducers, a dataset may hold its shared arrays, locks and queues.
    dispatch_table: ClassVar[Any] = ChainMap(
        reduction.ForkingPickler._extra_reducers,  # type: ignore[attr-defined]
        cloudpickle.Pickler.dispatch_table,
    )

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, 5)
        self.copied: dict[int, Any] = {}

    @functools.cached_property
    def _mapped_paths(self) -> system.MappedPaths:
        return system.MappedPaths()

    def reducer_override(self, value: Any) -> Any:
        if is_hdf5(value):
            return reduce_hdf5(value)
        if _is_our_mapping(value) and value.base.is_at_its_path():
            return _map_again, (value.base.path, value.base.status)
        if path := self._mapped_file(value):
            order = "F" if value.flags.fnc else "C"
            mode = "r" if value.mode == "r" else "r+"
            arguments = path, value.dtype, mode, value.offset, value.shape, order
            return numpy.memmap, arguments
        is_array = type(value) in (numpy.ndarray, numpy.memmap)
        if is_array and (whole := self._mapping_under(value)) is not None:
            offset = value.ctypes.data - whole.ctypes.data
            view = value.shape, value.dtype, offset, value.strides, value.flags.writeable
            return _view, (whole, type(value), *view)
        if _is_large_and_immutable(value) and (id(value) in _shared or len(_shared) < _MOST_SHARED):
            return _open_shared, (system.PassedFile(_share(value)), value.shape, value.dtype)
        reduced = super().reducer_override(value)
        if reduced is not NotImplemented and isinstance(value, (type, FunctionType)):
            self.copied[id(value)] = _originals[id(value)] = value
        return reduced

    def _mapped_file(self, value: Any) -> str | None:
        """Where the file of a whole memmap is now. Its ``filename`` may name a newer file."""
        is_whole = type(value) is numpy.memmap and isinstance(value.base, mmap.mmap)
        return self._mapped_paths.find(value) if is_whole and value.mode != "c" else None

    def _mapping_under(self, view: Any) -> Any:
        array = view.base
        # `as_strided` puts an object that is no array between a view and its base.
        while hasattr(array, "__array_interface__") and hasattr(array, "base"):
            if _is_our_mapping(array) or self._mapped_file(array):
                return array
            array = array.base
        return None


def _is_our_mapping(value: Any) -> bool:
    """Whether this is the array of all the bytes of a packed file."""
    return type(value) is numpy.ndarray and isinstance(value.base, MappedFile)


def _map_again(path: str, status: os.stat_result) -> Array:
    memory = system.map_file(path)
    if not os.path.samestat(memory.status, status):
        raise FileNotFoundError(f"{path} was replaced while a worker was starting")
    return numpy.ndarray(len(memory), numpy.uint8, memory)


def _view(
    whole: Array,
    kind: type[Array],
    shape: tuple[int, ...],
    dtype: numpy.dtype[Any],
    offset: int,
    strides: tuple[int, ...],
    writeable: bool,
) -> Array:
    view = numpy.ndarray(shape, dtype, whole.ravel("K"), offset, strides).view(kind)
    view.flags.writeable = writeable
    return view


def _is_large_and_immutable(value: Any) -> bool:
    base = getattr(value, "base", None) if type(value) is numpy.ndarray else None
    is_frozen = isinstance(base, (bytes, mmap.mmap)) and not value.flags.writeable
    return is_frozen and value.nbytes >= 1 << 20 and value.flags.c_contiguous


def _share(array: Array) -> int:
    """Writes an array once, for all workers to map, as they would share it after a fork."""
    if (key := id(array)) not in _shared:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        file.write(array.reshape(-1).view(numpy.uint8).data)
        file.flush()
        _shared[key] = file
        weakref.finalize(array, lambda: _shared.pop(key).close())
    return _shared[key].fileno()


def _open_shared(descriptor: Any, shape: tuple[int, ...], dtype: numpy.dtype[Any]) -> Array:
    with open(descriptor.detach(), "rb") as file:
        return numpy.ndarray(shape, dtype, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


class JobFile:
    """An argument of ``Process`` that holds a job. Unless forked, the job travels in a file.

    Not in multiprocessing's own pipe: a large write to it never ends if the child dies early.
    """

    def __init__(self, job: Any, descriptor: Any = None) -> None:
        self._job = job
        self._descriptor = descriptor
        self._file: IO[bytes] | None = None
        self.is_inherited = descriptor is None

    def __reduce__(self) -> tuple[Any, ...]:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        pickler = _JobPickler(self._file)
        try:
            pickler.dump(self._job)
        except (TypeError, pickle.PicklingError) as error:
            raise TypeError(
                f"the dataset, converter or worker_init cannot be sent to a worker: {error}. "
                f"Open handles in worker_init{or_fork()}"
            ) from error
        pickler.dump(dict(pickler.copied))
        self._file.seek(0)
        return JobFile, (None, system.PassedFile(self._file.fileno()))

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def open(self) -> Any:
        if self._descriptor is None:
            return self._job
        with open(self._descriptor.detach(), "rb") as file:
            unpickler = pickle.Unpickler(file)
            job = unpickler.load()
            _copies.update(unpickler.load())
        _tokens.update({id(copy): token for token, copy in _copies.items()})
        return job


def or_fork() -> str:
    """The end of a piece of advice. Forking is advised only where it is safe."""
    return ', or pass start_method="fork"' if system.IS_FORK_SAFE else ""


def _look_up(token: int) -> Any:
    return _copies[token] if token in _copies else _originals[token]


def reduce_shipped(value: Any) -> Any:
    """The ``reducer_override`` for whatever a worker sends back."""
    token = _tokens.get(id(value))
    return NotImplemented if token is None else (_look_up, (token,))


class _ReplyPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        return reduce_shipped(value)


def round_trip(value: Any) -> tuple[bytes, Any]:
    """Pickles `value` for the trainer, and shows what will arrive."""
    stream = io.BytesIO()
    _ReplyPickler(stream, 5).dump(value)
    return stream.getvalue(), pickle.loads(stream.getvalue())
