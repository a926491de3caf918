"""Puts off the script's signal handlers while a worker is forked.

``os.fork`` runs the hooks that libraries have registered, and discards what they raise. A Ctrl-C
that landed in one would be lost, and would leave the hook half done: logging's lock stays held,
and filelock refuses every later fork. Masking the signals is not enough, as any other thread then
takes them, and Python runs the handlers in the main thread all the same.
"""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any

from chainer_ext.systems import system

_Handler = Callable[[int, "FrameType | None"], Any]


class SignalHold:
    """Stands in for every Python handler, from `begin` to `end`."""

    def __init__(self) -> None:
        self._handlers: dict[int, _Handler] = {}
        self._caught: dict[int, FrameType | None] = {}
        # A thread's id and no flag, so that a process forked by another thread holds nothing.
        self._holder: int | None = None

    def begin(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            return  # Handlers never run here.
        self._holder = threading.get_ident()
        for number in range(1, signal.NSIG):
            if callable(handler := signal.getsignal(number)):
                self._handlers[number] = handler
                system.swap_handler(number, self._catch)

    def _catch(self, number: int, frame: FrameType | None) -> None:
        # A repeated signal goes through, or a hook that is stuck could not be interrupted.
        if self._holder == threading.get_ident() and number not in self._caught:
            self._caught[number] = frame
        else:
            self._handlers[number](number, frame)

    def end(self) -> None:
        """Puts the handlers back, and runs each whose signal came, even if another raises."""
        self._holder = None  # First: if this method is interrupted, `_catch` only forwards.
        with ExitStack() as pending:
            while self._caught:
                number, frame = self._caught.popitem()
                pending.callback(self._handlers[number], number, frame)
            for number, handler in self._handlers.items():
                if signal.getsignal(number) == self._catch:
                    system.swap_handler(number, handler)

    def end_in_child(self) -> None:
        self._caught.clear()  # The trainer answers those.
        self.end()
