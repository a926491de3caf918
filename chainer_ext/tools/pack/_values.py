"""What `pack` keeps of the values that users' code gives."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy

from chainer_ext.data.batches import to_host
from chainer_ext.data.columns import unmasked
from chainer_ext.protocols import Example
from chainer_ext.user_code.inspection import IMMUTABLE

_PLAIN = IMMUTABLE | {numpy.ndarray, tuple, dict, list}


def plain_copy(value: Example) -> Example:
    """A copy in which every mapping is a dict, and every picture or tensor an array."""
    kind = type(value)
    if kind in IMMUTABLE:
        return value
    if kind is list:
        return value.copy() if value and type(value[0]) is int else list(map(plain_copy, value))
    if kind is tuple:
        return tuple(map(plain_copy, value))
    if kind is dict or isinstance(value, Mapping):
        return {key: plain_copy(item) for key, item in value.items()}
    if isinstance(value, numpy.generic):
        return value.copy()
    value = unmasked("an example", to_host(value))
    if hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        return numpy.asarray(value).copy()
    return value


def plain_column(values: Sequence[Example]) -> Sequence[Example]:
    """Like `plain_copy` for each, without a copy if they are plain at their top level."""
    return values if _PLAIN.issuperset(map(type, values)) else list(map(plain_copy, values))
