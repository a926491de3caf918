"""The types of what users hand us. Chainer has no annotations, so protocols stand in for it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import numpy
from numpy.typing import NDArray

T = TypeVar("T")

#: Whatever a dataset returns, and whatever a converter makes of it.
Example = Any
Array = NDArray[Any]
Indices = NDArray[numpy.intp]
Converter = Callable[..., Example]


class Dataset(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: Any, /) -> Example: ...


class Serializer(Protocol):
    def __call__(self, key: str, value: T) -> T: ...
    def __getitem__(self, key: str) -> Serializer: ...


class Communicator(Protocol):
    """ChainerMN's."""

    rank: int
    size: int

    def allreduce_obj(self, obj: T) -> T: ...


def from_all_ranks(communicator: Communicator | None, value: T) -> list[T]:
    """The `value` of every rank. All ranks must call this together."""
    return [value] if communicator is None else communicator.allreduce_obj([value])
