"""Ends a worker when the trainer ends, however that happens."""

from __future__ import annotations

import sys

assert sys.platform != "win32"  # Tells mypy to pass over this file there.

import fcntl
import multiprocessing
import multiprocessing.util
import os
import select
import signal
import threading
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

from chainer_ext.systems._posix import libc

#: Makes a worker leave the user's code by an exception. Hardly anybody else uses this signal.
_UNWIND = signal.SIGURG


class Lifeline:
    """A pipe on which nothing is sent. The worker ends when the trainer's end closes."""

    def __init__(self) -> None:
        self.their_end, self._our_end = multiprocessing.Pipe(duplex=False)
        self._pid: int | None = None

    def attach(self, process: BaseProcess) -> None:
        self._pid = process.pid

    def unwind(self) -> None:
        """Raises an exception in the worker, which releases the locks of its ``with`` blocks."""
        if self._pid:
            os.kill(self._pid, _UNWIND)

    def close(self) -> None:
        self._our_end.close()


def hold_lifeline(end: Connection) -> None:
    """Called in a new worker. Ctrl-C is for the trainer to handle."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(_UNWIND, lambda *_: sys.exit(0))
    _die_with_parent(end.fileno())
    multiprocessing.util.register_after_fork(end, _pass_on)


def _die_with_parent(descriptor: int) -> None:
    """The kernel sends SIGIO, which acts even in C code that holds the GIL against a thread."""
    signal.signal(signal.SIGIO, signal.SIG_DFL)
    libc.signal(signal.SIGIO, libc._exit)  # The default on macOS is to discard it.
    fcntl.fcntl(descriptor, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_ASYNC)
    poller = select.poll()
    poller.register(descriptor, select.POLLIN)
    if poller.poll(0):  # It closed before we were listening.
        os._exit(0)


def _pass_on(end: Connection) -> None:
    """For a process that the dataset forks. An open pipe signals one owner, so it needs its own."""

    def watch() -> None:
        end.poll(None)
        os._exit(0)

    try:
        own = os.open(f"/proc/self/fd/{end.fileno()}", os.O_RDONLY | os.O_NONBLOCK)
    except FileNotFoundError:  # macOS cannot open a pipe again.
        threading.Thread(target=watch, daemon=True).start()
    else:
        _die_with_parent(own)
