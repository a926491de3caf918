"""Windows. Nothing forks here, and a file that is open can be neither replaced nor deleted."""

from __future__ import annotations

import sys

assert sys.platform == "win32"  # Tells mypy to pass over this file elsewhere.

import _winapi
import errno
import mmap
import msvcrt
import os
import signal
import tempfile
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import context
from pathlib import Path
from typing import IO, Any

from chainer_ext.systems._memory import MappedFile, MemoryFile
from chainer_ext.systems._windows_channel import Channel, readable
from chainer_ext.systems._windows_lifeline import Lifeline, hold_lifeline

#: Another process can only kill with SIGTERM here, which runs no handler. Ctrl-Break can be caught.
ENDING_SIGNALS = (signal.SIGTERM, signal.SIGBREAK)
IS_FORK_SAFE = False
FULL_MEMORY_ADVICE = "Free some space in the folder for temporary files (TEMP)"
flush_file = os.fsync
swap_handler = signal.signal

_ERROR_SHARING_VIOLATION = 32


def usable_cpus() -> int:
    return os.cpu_count() or 1


def flush_folder(folder: Path) -> None:
    """A folder cannot be opened for that, and NTFS keeps a journal of its entries."""


def lock_file(descriptor: int, waits: bool) -> bool:
    """False if the file system cannot lock. It polls, since the system's wait gives up."""
    while True:
        try:
            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
            return True
        except PermissionError:
            if not waits:
                raise BlockingIOError(errno.EAGAIN, "the file is locked") from None
        except OSError:
            return False
        time.sleep(0.05)


def delete_lock_file(file: IO[bytes], path: Path) -> None:
    """It stays if another process has it open, which then deletes it in its turn."""
    with file, suppress(OSError):
        msvcrt.locking(file.fileno(), msvcrt.LK_UNLCK, 1)
    with suppress(OSError):
        path.unlink()


def is_in_use(path: Path) -> bool:
    """Whether the file cannot be replaced because somebody has it open."""
    try:
        handle = _winapi.CreateFile(
            str(path), _winapi.GENERIC_READ, 0, _winapi.NULL, _winapi.OPEN_EXISTING, 0, _winapi.NULL
        )
    except OSError as error:
        return error.winerror == _ERROR_SHARING_VIOLATION
    _winapi.CloseHandle(handle)
    return False


def map_file(path: str) -> MappedFile:
    with open(path, "rb") as file:
        memory = MappedFile(file.fileno(), 0, access=mmap.ACCESS_READ)
        memory.path, memory.status = path, os.stat(path)
    return memory


def release_pages(memory: MappedFile) -> None:
    """The system trims a process's mapped pages by itself."""


def path_of(descriptor: int, name: str) -> str:
    """Where an open file is now. It was opened by `name`, and cannot have moved since."""
    return os.path.abspath(name)


class MappedPaths:
    """Where the files that are mapped into this process are now."""

    def find(self, memmap: Any) -> str | None:
        with suppress(OSError, TypeError):  # A temporary file cannot be opened a second time.
            with open(memmap.filename, "rb"):
                return str(memmap.filename)
        return None


def new_shared_file() -> IO[bytes]:
    """A file that stays in memory if it can, and is deleted when its last handle closes."""
    path = os.path.join(tempfile.gettempdir(), f"chainer_ext-{uuid.uuid4().hex}")
    flags = os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_BINARY | os.O_NOINHERIT
    return open(os.open(path, flags | os.O_TEMPORARY | os.O_SHORT_LIVED), "r+b", buffering=0)


class Mapping:
    """The trainer's view of a worker's buffer. Without forks, it never has to be retired."""

    is_retired = False

    def __init__(self, descriptor: int) -> None:
        try:
            self.memory = mmap.mmap(descriptor, 0)
        finally:
            os.close(descriptor)

    def retire(self) -> None:
        pass


class PassedFile:
    """Hands a descriptor to a process that is being started."""

    def __init__(self, descriptor: int) -> None:
        popen: Any = context.get_spawning_popen()
        self._handle = popen.duplicate_for_child(msvcrt.get_osfhandle(descriptor))

    def detach(self) -> int:
        return msvcrt.open_osfhandle(self._handle, 0)


def allow_many_files() -> None:
    """Handles have no low limit."""


def keep_freed_memory() -> None:
    """This system's allocator has no setting for that."""


def on_fork(**hooks: Callable[[], object]) -> None:
    """There is none."""


def file_offsets() -> dict[int, tuple[tuple[int, int], int]]:
    """A worker inherits no files."""
    return {}


def reopen(descriptor: int, offset: int) -> None:
    raise OSError("a worker inherits no files on Windows")
