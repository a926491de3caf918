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

    def bcast_obj(self, obj: T | None) -> T: ...
    def allreduce_obj(self, obj: T) -> T: ...
