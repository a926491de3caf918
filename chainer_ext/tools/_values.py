"""What `describe` notes of each value of an example. Workers do this part."""

from __future__ import annotations

import functools
import math
from collections.abc import Container, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy

from chainer_ext.data.batches import to_host
from chainer_ext.data.columns import Null
from chainer_ext.protocols import Array, Example
from chainer_ext.user_code.inspection import nests

_MOST_FIELDS = 32  # A longer tuple, list or record holds data, and not fields.
_dtype_name = functools.lru_cache(str)

#: A type, a dtype and a shape. For text and lists, the shape is their length.
Form = tuple[str, str, tuple[int, ...]]


class Value(NamedTuple):
    name: str
    form: Form
    #: Of its finite numbers: the least, the greatest, their sum and their count.
    numbers: tuple[float, float, float, int] = (math.inf, -math.inf, 0.0, 0)
    flaw: str = ""
    label: int | str | None = None
    #: Whether its length is free by nature, as that of a text or of a list of annotations is.
    is_sequence: bool = False
    #: For a picture, three rows with a column for each channel: the count, the sum, and the sum of
    #: squares.
    channels: Array | None = None
    thumbnail: Array | None = None


class Arity(NamedTuple):
    """The length and depth of a tuple or list of tokens that was split into fields, else None."""

    name: str
    size: tuple[int, int] | None


def values_of(
    example: Example, name: str, keeps_picture: bool, sequences: Container[str]
) -> Iterator[Value | Arity]:
    """`sequences` names the fields that are known to hold tokens or trees of any size."""
    if name in sequences:
        items = example if isinstance(example, (tuple, list)) else [example]
        found = Value(name or "example", ("sequence", "", (len(items),)), is_sequence=True)
        yield _with_numbers(found, _numbers_in(items))
        return
    fields = _fields(example, is_whole_example=not name)
    if isinstance(example, (tuple, list)) and _holds_tokens(example):
        # A whole example may hold a tree beside its label, so its own depth says nothing.
        yield Arity(name, (len(example), _depth(example) if name else 0) if fields else None)
    if fields is None:
        yield _value(name or "example", to_host(example), keeps_picture)
        return
    for key, item in fields.items():
        yield from values_of(item, f"{name}[{key!r}]", keeps_picture, sequences)


def _depth(value: object) -> int:
    return 1 + max(map(_depth, value), default=0) if isinstance(value, tuple) else 0


def _holds_tokens(items: tuple[Any, ...] | list[Any]) -> bool:
    kinds = set(map(type, items))
    return all(issubclass(kind, (str, int, float, numpy.generic, tuple, list)) for kind in kinds)


def _fields(value: Example, is_whole_example: bool) -> Mapping[Any, Example] | None:
    """None for a single value. A list of like things, such as words or boxes, is one."""
    if isinstance(value, Mapping):
        return value
    names = value.dtype.names if isinstance(value, (numpy.void, numpy.ndarray)) else None
    if names:
        return {name: value[name] for name in names}
    if not isinstance(value, (tuple, list)) or len(value) > _MOST_FIELDS:
        return None
    types = set(map(type, value))
    if isinstance(value, tuple):
        is_single = not is_whole_example and type(value) is tuple and types <= {str}
    else:
        is_uniform = len(types) == 1 and types != {numpy.ndarray}
        is_single = not is_whole_example or is_uniform or nests.is_number_list(value)
    return None if is_single else dict(enumerate(value))


def _value(name: str, value: Example, keeps_picture: bool) -> Value:
    kind = "ndarray" if isinstance(value, numpy.ndarray) else type(value).__name__
    if isinstance(value, Null):
        return Value(name, ("null", "", ()), flaw="a null")
    if isinstance(value, (str, bytes)):
        word = value if isinstance(value, str) and len(value) < 40 else None
        return Value(name, (kind, "", (len(value),)), label=word, is_sequence=True)
    if isinstance(value, numpy.generic) and value.dtype.kind in "iuf" and math.isfinite(value):
        # A table has millions of these, and the way below takes ten times as long.
        number = float(value) if value.dtype.kind == "f" else int(value)
        label = number if isinstance(number, int) else None
        form = "scalar", _dtype_name(value.dtype), ()
        return Value(name, form, (number, number, number, 1), label=label)
    if isinstance(value, (list, tuple)):
        is_numbers = nests.is_number_list(list(value))
        data = _as_array(value) if is_numbers else _numbers_in(value)
        is_matrix = is_numbers or _as_array(value).dtype.kind in "biuf"
        found = Value(name, (kind, "", (len(value),)), is_sequence=not is_matrix)
        return _with_numbers(found, data)
    data = _as_array(value)
    has_dtype = hasattr(value, "dtype") or hasattr(type(value), "__array_interface__")  # As PIL's.
    dtype = _dtype_name(data.dtype) if has_dtype and data.dtype.kind not in "SU" else ""
    kind = "scalar" if isinstance(value, numpy.generic) else kind
    found = _with_numbers(Value(name, (kind, dtype, data.shape)), data)
    picture = _as_picture(data) if data.dtype.kind in "biuf" else None
    if picture is None:
        return found
    return found._replace(
        channels=None if found.flaw else _channel_sums(picture),
        thumbnail=_thumbnail(picture) if keeps_picture else None,
    )


def _as_array(value: Example) -> Array:
    if isinstance(value, numpy.ma.MaskedArray) and numpy.ma.is_masked(value):
        value = value if value.dtype.kind == "f" else value.astype(float)
        return numpy.asarray(value.filled(numpy.nan))
    with suppress(Exception):
        return numpy.asarray(value)
    return numpy.asarray(None)


def _numbers_in(nest: Example) -> Array:
    """All its numbers, however nested, without the words that stand between them."""
    parts = []
    for leaf in nests.leaves(nest, nests.is_number_list):
        if isinstance(leaf, Mapping):
            parts.append(_numbers_in(list(leaf.values())))
        elif not isinstance(leaf, (str, bytes)):
            parts.append(_as_array(to_host(leaf)).ravel())
    parts = [part for part in parts if part.size and part.dtype.kind in "biufc"]
    return numpy.concatenate(parts) if parts else numpy.empty(0)


def _with_numbers(value: Value, data: Array) -> Value:
    if data.dtype.kind not in "biuf" or not data.size:
        is_flawed = data.dtype.kind in "cO" and any(
            isinstance(x, (float, complex)) and not numpy.isfinite(x) for x in data.flat
        )
        return value._replace(flaw="a NaN or an infinity") if is_flawed else value
    low, high = data.min(), data.max()
    if not (math.isfinite(low) and math.isfinite(high)):
        value = value._replace(flaw="a NaN" if math.isnan(low) else "an infinity")
        data = data[numpy.isfinite(data)]
        low, high = data.min(initial=math.inf), data.max(initial=-math.inf)
    numbers = low.item(), high.item(), float(data.sum(dtype=float)), data.size
    label = int(data) if not data.ndim and data.dtype.kind != "f" else None
    return value._replace(numbers=numbers, label=label)


def _as_picture(data: Array) -> Array | None:
    """A view with three axes, the channels last, if this looks like a picture."""
    if data.ndim == 3 and data.shape[0] in (1, 3, 4):
        data = data.transpose(1, 2, 0)
    side = math.isqrt(data.size)
    if data.ndim == 1 and side in (28, 32, 64) and side * side == data.size:  # As MNIST is served.
        data = data.reshape(side, side)
    if data.ndim < 2 or data.shape[2:] not in ((), (1,), (3,), (4,)) or min(data.shape[:2]) < 8:
        return None
    return numpy.atleast_3d(data)


def _channel_sums(picture: Array) -> Array:
    sums = numpy.empty((3, picture.shape[2]))
    for channel in range(picture.shape[2]):
        pixels = picture[:, :, channel].astype(float).ravel()
        sums[:, channel] = len(pixels), pixels.sum(), numpy.einsum("i,i", pixels, pixels)
    return sums


def _thumbnail(picture: Array) -> Array:
    step = max(picture.shape) // 256 + 1
    return picture[::step, ::step].astype(numpy.float32)
