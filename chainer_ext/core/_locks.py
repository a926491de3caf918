"""Keeps a fork or a signal handler from leaving a lock held for ever."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from itertools import islice
from typing import Any

from chainer_ext.core._types import T

_locks: weakref.WeakSet[Any] = weakref.WeakSet()


def call_locked(lock: Any, function: Callable[..., T], *arguments: object) -> T:
    """Calls `function` while holding `lock`, and releases it wherever a signal handler raises.

    A ``with`` block does not: in some Pythons, a handler can run just before the block's exit.
    No handler runs within ``map``, so that takes the lock and notes the fact in one step.
    """
    acquired: list[bool] = []
    release = map(type(lock).release, [lock])  # It runs once, however often it is drawn from.
    try:
        try:
            acquired += map(lock.acquire, [True])
            return function(*arguments)
        finally:
            list(islice(release, len(acquired)))
    except BaseException:
        list(islice(release, len(acquired)))
        raise


def new_lock() -> threading.RLock:
    """A lock that is free in a forked child, unless the thread that forked holds it."""
    _locks.add(lock := threading.RLock())
    return lock


def _free_locks() -> None:
    for lock in _locks:
        if not lock._is_owned():
            lock._at_fork_reinit()


os.register_at_fork(after_in_child=_free_locks)
