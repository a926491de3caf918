"""Ends a worker when the trainer ends, however that happens."""

from __future__ import annotations

import sys

assert sys.platform == "win32"  # Tells mypy to pass over this file elsewhere.

import _winapi
import ctypes
import multiprocessing
import signal
import struct
import threading
import weakref
from contextlib import suppress
from multiprocessing.process import BaseProcess
from typing import Any

_HANDLE = ctypes.c_void_p
_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel.CreateJobObjectW.restype = _HANDLE
_EXTENDED_LIMIT_INFORMATION = 9
#: That structure, for 64 bits, with the flag JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE.
_KILL_ON_CLOSE = struct.pack("16xI124x", 0x2000)


class Lifeline:
    """A job object, whose processes the system kills when its last handle closes.

    The processes that a worker starts belong to its job too. A pipe beside it asks for unwinding.
    """

    def __init__(self) -> None:
        self.their_end, self._our_end = multiprocessing.Pipe(duplex=False)
        self._job = _kernel.CreateJobObjectW(None, None)
        self._close_job = weakref.finalize(self, _winapi.CloseHandle, self._job)
        self._close_job.atexit = False  # Workers are ended gently then.
        _kernel.SetInformationJobObject(
            _HANDLE(self._job), _EXTENDED_LIMIT_INFORMATION, _KILL_ON_CLOSE, len(_KILL_ON_CLOSE)
        )

    def attach(self, process: BaseProcess) -> None:
        _kernel.AssignProcessToJobObject(_HANDLE(self._job), _HANDLE(process.sentinel))

    def unwind(self) -> None:
        """Raises an exception in the worker, which releases the locks of its ``with`` blocks."""
        self._our_end.send(True)

    def close(self) -> None:
        self._our_end.close()
        self._close_job()


def hold_lifeline(end: Any) -> None:
    """Called in a new worker. SIGINT is the one signal that ends a sleep, so it unwinds.

    A Ctrl-C from the console is for the trainer to handle.
    """
    is_asked = threading.Event()

    def watch() -> None:
        with suppress(EOFError, OSError):  # The trainer has ended before it could make the job.
            end.recv()
        is_asked.set()
        signal.raise_signal(signal.SIGINT)

    def handle(*_: object) -> None:
        if is_asked.is_set():
            sys.exit(0)

    signal.signal(signal.SIGINT, handle)
    threading.Thread(target=watch, daemon=True).start()
