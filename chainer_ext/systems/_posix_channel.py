"""Messages, and file descriptors beside them, over a Unix socket.

The trainer's end never blocks, even on half a message, so the two ends cannot both wait to send
and a frozen worker cannot freeze the trainer.
"""

from __future__ import annotations

import sys

assert sys.platform != "win32"  # Tells mypy to pass over this file there.

import errno
import os
import pickle
import select
import socket
import struct
import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

_LENGTH = struct.Struct("=Q")
_CHUNK = 1 << 16


class Channel:
    """A sender keeps a file open until it has an answer. macOS may lose one closed in flight."""

    pair = staticmethod(socket.socketpair)

    def __init__(self, end: socket.socket, blocking: bool) -> None:
        end.setblocking(blocking)
        self.socket = end
        self.descriptors: deque[int] = deque()
        self.unsent = bytearray()
        self._received = bytearray()

    def send(self, message: tuple[Any, ...], descriptor: int | None = None) -> None:
        body = pickle.dumps(message, 5)
        self.unsent += _LENGTH.pack(len(body))
        if descriptor is not None:
            with suppress(ConnectionError):  # `flush` meets it again.
                self._send_with(descriptor)
        self.unsent += body
        self.flush()

    def _send_with(self, descriptor: int) -> None:
        """Only workers do. With a full buffer macOS refuses a descriptor, where Linux waits."""
        while True:
            try:
                del self.unsent[: socket.send_fds(self.socket, [self.unsent], [descriptor])]
                return
            except OSError as error:
                if error.errno != errno.EMSGSIZE:
                    raise
            time.sleep(0.001)

    def flush(self) -> None:
        try:
            while self.unsent:
                del self.unsent[: self.socket.send(self.unsent)]
        except BlockingIOError:
            pass
        except ConnectionError:
            if self.socket.getblocking():  # In a worker, which must begin no other task.
                raise EOFError from None
            self.unsent.clear()  # The worker is dead, which `receive` will report.

    def receive(self) -> list[tuple[Any, ...]]:
        """Reads once and returns the messages that are now whole. Raises EOFError at the end."""
        try:
            data, descriptors, flags, _ = socket.recv_fds(self.socket, _CHUNK, 1)
        except ConnectionError:
            raise EOFError from None
        if not data:
            raise EOFError
        if flags & socket.MSG_CTRUNC.value:
            raise OSError("too many open files to receive shared memory: raise `ulimit -n`")
        self.descriptors += descriptors
        self._received += data
        messages = []
        while len(self._received) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(self._received)[0]
            if len(self._received) < end:
                break
            messages.append(pickle.loads(self._received[_LENGTH.size : end]))
            del self._received[:end]
        return messages

    def hang_up(self) -> bool:
        """Makes all that the other end tries next fail. Returns whether it has said anything."""
        has_spoken = self._has_unread()  # macOS drops what is unread at the shutdown.
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        return has_spoken or self._has_unread()

    def _has_unread(self) -> bool:
        with suppress(OSError):
            return bool(self.socket.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT))
        return False

    def close(self) -> None:
        self.socket.close()
        while self.descriptors:
            os.close(self.descriptors.pop())


def readable(channels: Iterable[Channel], timeout: float) -> list[Channel]:
    """Waits for something to read, and meanwhile sends what is unsent."""
    poller = select.poll()
    waiting = {channel.socket.fileno(): channel for channel in channels}
    for descriptor, channel in waiting.items():
        poller.register(descriptor, select.POLLIN | (select.POLLOUT if channel.unsent else 0))
    ready = []
    for descriptor, events in poller.poll(timeout * 1000):
        if events & select.POLLOUT:
            waiting[descriptor].flush()
        if events != select.POLLOUT:
            ready.append(waiting[descriptor])
    return ready
