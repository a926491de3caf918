"""The protocol by which a sampler says what its settings are. Every part of it is optional.

``setting_names``
    The attributes that decide its order, and that may be assigned during a run.
``revise(batches)``
    For a batch sampler: the batches that the epoch has left, cut anew to suit the settings.
``check_size(size)``
    Raises if the sampler is not made for a dataset of this size.
"""

from __future__ import annotations

import zlib

import numpy


def setting_names(sampler: object) -> tuple[str, ...]:
    return tuple(getattr(sampler, "setting_names", ()))


def comparable(value: object) -> object:
    """A setting as it is now. An array may be edited in place, so it counts by its checksum."""
    if isinstance(value, (numpy.ndarray, list)):
        return zlib.crc32(numpy.ascontiguousarray(value).data)
    return value


def stamp(sampler: object, names: tuple[str, ...]) -> list[object]:
    return [comparable(getattr(sampler, name)) for name in names]
