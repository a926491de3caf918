"""Stand-ins that time an iterator, a converter or an extension, and otherwise change nothing."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import chainer

from chainer_ext.protocols import Converter
from chainer_ext.training._protocols import Trainer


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


def time_extension(trainer: Trainer, name: str, call: Callable[[Any, Trainer], object]) -> None:
    """Makes the present ``Trainer.run`` pass an extension to `call`, in place of calling it.

    ``run`` has listed the trainer's entries before it initializes extensions, and uses only that
    list. So its entry gets a stand-in. The trainer gets a plain entry with the same attributes,
    in which a snapshot or ``get_extension`` finds the extension itself.
    """
    runs_entry = trainer._extensions[name]
    kind = type(runs_entry)
    plain_entry = trainer._extensions[name] = object.__new__(kind)
    plain_entry.__dict__ = runs_entry.__dict__
    stand_in = property(lambda _: _TimedExtension(plain_entry.extension, call))
    runs_entry.__class__ = type(kind.__name__, (kind,), {"extension": stand_in})


class _TimedExtension:
    def __init__(self, extension: object, call: Callable[[Any, Trainer], object]) -> None:
        self._extension = extension
        self._call = call

    def __call__(self, trainer: Trainer) -> object:
        return self._call(self._extension, trainer)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._extension, name)
