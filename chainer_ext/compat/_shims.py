"""What repaired Chainer modules call in place of things that have gone or changed."""

from __future__ import annotations

import copy
import sys
import warnings
from contextlib import nullcontext
from typing import Any

import numpy
from numpy.typing import NDArray

own = copy.deepcopy

#: For a CUDA kernel that uses ``float16`` without an argument of that type. CuPy 13 needs none.
FLOAT16_HEADER = """
#if __has_include(<cupy/float16.cuh>)
#include <cupy/float16.cuh>
#endif
"""

SCALAR_TYPES = {
    "int": [numpy.int8, numpy.int16, numpy.int32, numpy.int64],
    "float": [numpy.float16, numpy.float32, numpy.float64, numpy.longdouble],
}


class Requirements:
    """The corner of ``pkg_resources`` that ``chainer.testing`` uses."""

    class ResolutionError(Exception):
        pass

    class WorkingSet:
        def require(self, *requirements: str) -> None:
            from importlib import metadata

            from packaging.requirements import Requirement

            for wanted in map(Requirement, requirements):
                try:
                    version = metadata.version(wanted.name)
                except metadata.PackageNotFoundError:
                    raise Requirements.ResolutionError(wanted) from None
                if not wanted.specifier.contains(version, prereleases=True):
                    raise Requirements.ResolutionError(wanted)


def widen(value: Any) -> Any:
    """A scalar of NumPy or CuPy in 64 bits, as NumPy 1 made it when it met a Python number."""
    is_cupys = type(value).__module__.startswith("cupy")
    if (is_cupys or isinstance(value, (numpy.generic, numpy.ndarray))) and value.ndim == 0:
        with value.device if is_cupys else nullcontext():
            return value.astype(numpy.promote_types(value.dtype, numpy.int64))[()]
    return value


def wrap(value: Any, dtype: numpy.dtype[Any]) -> Any:
    """A Python integer as an integer dtype holds it: -1 is 255 in uint8."""
    is_integer = isinstance(value, int) and dtype.kind in "iu"
    return numpy.array(value).astype(dtype).item() if is_integer else value


def cast(like: Any, array: NDArray[Any]) -> Any:
    is_number = type(like) in (int, float, complex) and array.size == 1
    return type(like)(array.reshape(()) if is_number else array)


def copy_into(target: NDArray[Any], source: NDArray[Any]) -> None:
    """``numpy.copyto``, which also puts a signed scalar from 0 up into an unsigned array."""
    if source.ndim == 0 and source.dtype.kind == "i" and target.dtype.kind == "u" and source >= 0:
        source = source.astype(numpy.uint64)
    numpy.copyto(target, source)


def encode_text(array: NDArray[Any]) -> NDArray[Any]:
    return numpy.char.encode(array, "utf-8") if array.dtype.kind == "U" else array


def decode_text(stored: object) -> str:
    return stored.decode() if isinstance(stored, bytes) else str(stored)


class MissingGroup(KeyError, ValueError):
    """A ValueError as before, and a KeyError as for any other missing entry."""


def set_device(updater: Any, device: object) -> None:
    """Later batches go to `device`, which reads back as it was given. The model stays."""
    updater._device = device
    updater._input_device = None if device is None else sys.modules["chainer"].get_device(device)


def concat_ours(batch: object, device: object, padding: object) -> object:
    """A batch can be one of ours only once that module has been imported."""
    concat = getattr(sys.modules.get("chainer_ext.data.batches"), "concat_for_chainer", None)
    return NotImplemented if concat is None else concat(batch, device, padding)


def import_nccl() -> object:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"\s*nccl library could not be loaded")
        from cupy.cuda import nccl
    return nccl


class ModuleComplete(Exception):
    """Skips the rest of a module."""


def build_messages(module: dict[str, Any], serialized_pb: bytes, **others: object) -> object:
    from google import protobuf

    if protobuf.__version__.startswith("3."):  # The module works as it is.
        return module["_descriptor"].FileDescriptor(serialized_pb=serialized_pb, **others)
    from google.protobuf import descriptor_pool
    from google.protobuf.internal import builder

    # In a pool of its own, since another package may bring another caffe.proto.
    schema = module["DESCRIPTOR"] = descriptor_pool.DescriptorPool().AddSerializedFile(
        serialized_pb
    )
    builder.BuildMessageAndEnumDescriptors(schema, module)
    builder.BuildTopDescriptorsAndMessages(schema, module["__name__"], module)
    raise ModuleComplete
