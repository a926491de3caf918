"""Decorators for the members of the iterators' base."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Generic, TypeVar, cast

from chainer_ext.core import T

_Method = TypeVar("_Method", bound=Callable[..., object])


def locked(method: _Method) -> _Method:
    """Lets threads share an iterator."""

    @functools.wraps(method)
    def wrapper(self: Any, *args: object, **kwargs: object) -> object:
        with self._cursor_lock:
            return method(self, *args, **kwargs)

    return cast(_Method, wrapper)


class reading(Generic[T]):
    """A property that a subclass's own attribute of the same name may hide."""

    def __init__(self, getter: Callable[[Any], T]) -> None:
        self._getter, self.__doc__ = getter, getter.__doc__

    def __get__(self, owner: object, kind: type | None = None) -> T:
        return cast(T, self) if owner is None else self._getter(owner)
