"""The trainer's settings, carried to user code that runs in another thread or process."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Mapping
from contextlib import suppress
from operator import is_

import chainer
import numpy

from chainer_ext.core import _seeding

_last: tuple[list[object], bytes] = ([], b"")


def local_config() -> dict[str, object]:
    """What ``chainer.using_config`` has set in this thread."""
    return chainer.config._local.__dict__  # type: ignore[no-any-return]


def capture() -> bytes:
    """``chainer.config`` and the kind of NumPy's global bit generator."""
    global _last
    shared, local = vars(chainer.global_config), local_config()
    kind = type(_seeding.bit_generator())
    now = [kind, *shared.values(), *local, *local.values()]
    then, data = _last
    if len(now) != len(then) or not all(map(is_, now, then)):
        data = pickle.dumps([_pickle_each(each) for each in (shared, local, {"bits": kind})])
        _last = now, data
    return data


def _pickle_each(values: Mapping[str, object]) -> dict[str, bytes]:
    pickled = dict.fromkeys(values, b"")  # A value that cannot be pickled does not travel.
    for name, value in values.items():
        with suppress(Exception):
            pickled[name] = pickle.dumps(value)
    return pickled


@functools.lru_cache(maxsize=8)
def _unpickle(data: bytes) -> list[dict[str, object]]:
    return [{k: pickle.loads(v) for k, v in each.items() if v} for each in pickle.loads(data)]


def apply_to_thread(data: bytes) -> None:
    local = local_config()
    local.clear()
    local.update(_unpickle(data)[1])


@functools.lru_cache(maxsize=1)  # They stay in force until others come.
def apply_to_process(data: bytes) -> None:
    apply_to_thread(data)
    shared, _, generator = _unpickle(data)
    vars(chainer.global_config).update(shared)
    kind = generator.get("bits")
    if isinstance(kind, type) and type(_seeding.bit_generator()) is not kind:
        numpy.random.set_bit_generator(kind())  # type: ignore[attr-defined]
