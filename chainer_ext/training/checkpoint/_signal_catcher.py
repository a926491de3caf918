"""Holds a signal back until the run has been saved."""

from __future__ import annotations

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import FrameType
from typing import Any

from chainer_ext import messages

#: Seconds within which a second signal is taken for the same one. Launchers deliver one twice.
_ECHO = 5.0


class SignalCatcher:
    def __init__(self, signals: Iterable[int]) -> None:
        self._signals = set(map(signal.Signals, [signals] if isinstance(signals, int) else signals))
        if {number.name for number in self._signals} & {"SIGKILL", "SIGSTOP"}:
            raise ValueError("signals cannot include SIGKILL or SIGSTOP, which nobody can catch")
        self._handlers: dict[int, Any] = {}
        #: The signal that has come, or 0.
        self.caught = 0
        self._caught_at = 0.0

    def begin(self) -> None:
        self._pid = os.getpid()
        if threading.current_thread() is threading.main_thread():
            self._handlers = {n: signal.signal(n, self._catch) for n in self._signals}
        elif self._signals:
            message = "Checkpoint cannot catch signals outside the main thread: pass signals=()"
            messages.warn(message)

    def _catch(self, number: int, frame: FrameType | None) -> None:
        # A forked child has nothing to save. A second Ctrl-C, or a later signal, does not wait.
        is_second = self.caught and (
            number == self.caught == signal.SIGINT or time.monotonic() - self._caught_at >= _ECHO
        )
        if os.getpid() != self._pid or is_second:
            self.deliver(number, lambda: None)
        elif not self.caught:
            self._caught_at = time.monotonic()
        self.caught = number

    def is_fatal(self, number: int) -> bool:
        handler = self._handlers.get(number)
        return not callable(handler) and handler is not signal.SIG_IGN

    def deliver(self, number: int, clean_up: Callable[[], None]) -> None:
        """Does what the signal would have done. If that is to end the process, cleans up first."""
        handler = self._handlers.get(number)
        if self.is_fatal(number):
            clean_up()  # The signal still counts as caught, so a later one can cut this short.
            for stream in (sys.stdout, sys.stderr):
                with suppress(Exception):
                    stream.flush()
            self.caught = 0
            self.end()
            signal.raise_signal(number)
            sys.exit(128 + number)  # The first process of a container survives the signal.
        self.caught = 0
        if callable(handler):
            handler(number, None)

    def end(self) -> None:
        """Puts the handlers back. A signal that came too late to save for acts now."""
        handlers, self._handlers = self._handlers, {}
        for number, handler in handlers.items():
            if signal.getsignal(number) == self._catch:
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
        number, self.caught = self.caught, 0
        if number and sys.exc_info()[0] is None:
            signal.raise_signal(number)
