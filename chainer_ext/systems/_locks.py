"""Keeps a fork or a signal handler from leaving a lock held for ever."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from itertools import islice
from typing import Any

from chainer_ext.protocols import T
from chainer_ext.systems import system

_locks: weakref.WeakSet[Any] = weakref.WeakSet()


def call_locked(lock: Any, function: Callable[..., T], *arguments: object) -> T:
    """Calls `function` while holding `lock`, and releases it wherever a signal handler raises.

    A ``with`` block does not: in some Pythons, a handler can run just before the block's exit, and
    a Ctrl-C there would leave NumPy's generator locked for good. Handlers run only between Python's
    instructions. So a step that must not be cut in two is left to ``map``, which runs in C.
    tests/loading/executors/test_signals.py interrupts this at every instruction.
    """
    acquired: list[bool] = []
    # Drawing from this releases the lock. It has one item, so a second draw does nothing.
    release = map(type(lock).release, [lock])
    try:
        try:
            acquired += map(lock.acquire, [True])  # Takes the lock and notes that, in one step.
            return function(*arguments)
        finally:
            # This is `if acquired: next(release)`. Python 3.14 leaves an instruction of an `if`
            # outside the enclosing `try`.
            list(islice(release, len(acquired)))
    except BaseException:  # The handler may have raised within the `finally` block.
        list(islice(release, len(acquired)))
        raise


def new_lock() -> threading.RLock:
    """A lock that is free in a forked child, unless the thread that forked holds it."""
    lock = threading.RLock()
    _locks.add(lock)
    return lock


def _free_locks() -> None:
    for lock in _locks:
        if not lock._is_owned():
            lock._at_fork_reinit()


system.on_fork(after_in_child=_free_locks)
