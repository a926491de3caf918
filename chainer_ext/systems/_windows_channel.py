"""Messages, and files beside them, over a named pipe.

The trainer's end never blocks: the system queues its writes, and it reads only what has arrived.
"""

from __future__ import annotations

import sys

assert sys.platform == "win32"  # Tells mypy to pass over this file elsewhere.

import _winapi
import msvcrt
import multiprocessing
import os
import pickle
import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from multiprocessing import connection, reduction
from typing import Any

_CHUNK = 1 << 16
_MOST_WAITED = 60  # Before Python 3.13, one wait takes no more handles.


class Channel:
    pair = staticmethod(multiprocessing.Pipe)

    def __init__(self, end: Any, blocking: bool) -> None:
        self.end = end
        self.descriptors: deque[int] = deque()
        self._is_blocking = blocking
        #: Writes that may be under way. Dropping one would cancel it.
        self._writes: deque[Any] = deque()
        self._received = bytearray()

    def send(self, message: tuple[Any, ...], descriptor: int | None = None) -> None:
        try:
            handle = None if descriptor is None else _put_into_trainer(descriptor)
            body = pickle.dumps((message, handle), 5)
            if self._is_blocking:
                self.end.send_bytes(body)
                return
            while self._writes and _winapi.WaitForSingleObject(self._writes[0].event, 0) == 0:
                # Until its result is collected, Python takes a write for pending, and leaks it.
                self._writes.popleft().GetOverlappedResult(True)
            self._writes.append(_winapi.WriteFile(self.end.fileno(), body, True)[0])
        except OSError:
            # A worker must begin no other task. The trainer hears of a death from `receive`.
            if self._is_blocking:
                raise EOFError from None

    def receive(self) -> list[tuple[Any, ...]]:
        """Reads once and returns the messages that are now whole. Raises EOFError at the end."""
        try:
            read = _winapi.ReadFile(self.end.fileno(), _CHUNK, True)[0]
            status = read.GetOverlappedResult(True)[1]
        except OSError:
            raise EOFError from None
        self._received += read.getbuffer() or b""
        if status == _winapi.ERROR_MORE_DATA:
            return []
        message, handle = pickle.loads(self._received)
        self._received.clear()
        if handle is not None:
            self.descriptors.append(msvcrt.open_osfhandle(handle, 0))
        return [message]

    def hang_up(self) -> bool:
        """Makes all that the other end tries next fail. Returns whether it has said anything."""
        has_spoken = False
        with suppress(OSError, EOFError, pickle.UnpicklingError):
            while self.end.poll():  # Unread messages hold handles of ours.
                has_spoken = True
                self.receive()
        self._writes.clear()
        self.end.close()
        return has_spoken

    def close(self) -> None:
        self.hang_up()
        while self.descriptors:
            os.close(self.descriptors.pop())


def _put_into_trainer(descriptor: int) -> int:
    """A handle in the trainer's process, which outlives this worker."""
    trainer: Any = multiprocessing.parent_process()
    return int(reduction.duplicate(msvcrt.get_osfhandle(descriptor), trainer.sentinel))


def readable(channels: Iterable[Channel], timeout: float) -> list[Channel]:
    """Waits for something to read."""
    waiting = {channel.end: channel for channel in channels}
    ends = list(waiting)
    if not ends:
        time.sleep(timeout)
    if len(ends) > _MOST_WAITED:  # The groups must take turns.
        timeout = min(timeout, 0.002)
    ready = []
    for start in range(0, len(ends), _MOST_WAITED):
        ready += connection.wait(ends[start : start + _MOST_WAITED], timeout)
    return [waiting[end] for end in ready]
