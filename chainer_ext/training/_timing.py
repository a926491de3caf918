"""Stand-ins that time an iterator, a converter or an extension, and otherwise change nothing."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import chainer

from chainer_ext.protocols import Converter
from chainer_ext.training._protocols import Trainer

_RUN = chainer.training.Trainer.run.__code__


@contextmanager
def timed(trainer: Trainer, name: str) -> Iterator[None]:
    """Lets the trainer's reports count work that is no call of an extension."""
    began = time.perf_counter()
    yield
    for entry in trainer._extensions.values():
        if hasattr(type(entry.extension), "_count_seconds"):
            entry.extension._count_seconds(name, time.perf_counter() - began)


def timed_converter(converter: Converter, add: Callable[[float], None]) -> Converter:
    """A stand-in of the converter's kind, since that decides in which form it gets the device."""

    def call(_: object, *args: object, **kwargs: object) -> object:
        began = time.perf_counter()
        arrays = converter(*args, **kwargs)
        add(time.perf_counter() - began)
        return arrays

    kinds = [x for x in type(converter).__mro__ if x is getattr(chainer.dataset, "Converter", None)]
    members = {"__call__": call, "__getattr__": lambda _, name: getattr(converter, name)}
    return type("TimedConverter", tuple(kinds), members)()  # type: ignore[no-any-return]


def timed_class(kind: Any) -> type:
    """A subclass that counts as our iterators do. Python looks ``__next__`` up on the class."""

    def timed_next(self: Any) -> object:
        began = time.perf_counter()
        batch = kind.__next__(self)
        self.examples_served += len(batch)
        self.seconds_waited += time.perf_counter() - began
        return batch

    members = {"__next__": timed_next, "examples_served": 0, "seconds_waited": 0.0}
    if kind.next is kind.__next__:
        members["next"] = timed_next
    return type(kind.__name__, (kind,), members)


def timed_entry_class(kind: type, call: Callable[[Any, Trainer], object]) -> type:
    """A subclass for the entry in which a trainer keeps an extension.

    ``Trainer.run`` alone gets a stand-in, which passes the extension to `call`. Everybody else,
    such as a snapshot or ``get_extension``, sees the extension itself.
    """

    def get(entry: object) -> object:
        extension = vars(entry)["extension"]
        is_for_run = sys._getframe(1).f_code is _RUN
        return _TimedExtension(extension, call) if is_for_run else extension

    def assign(entry: object, extension: object) -> None:
        vars(entry)["extension"] = extension

    return type(kind.__name__, (kind,), {"extension": property(get, assign)})


class _TimedExtension:
    def __init__(self, extension: object, call: Callable[[Any, Trainer], object]) -> None:
        self._extension = extension
        self._call = call

    def __call__(self, trainer: Trainer) -> object:
        return self._call(self._extension, trainer)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._extension, name)
