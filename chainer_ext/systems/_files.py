"""What checkpoints and packed folders need of the file system."""

from __future__ import annotations

import errno
import os
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from chainer_ext.systems import system
from chainer_ext.systems._locks import new_lock

_RETRIES = (0.01, 0.05, 0.2, 0.5)  # Seconds. A virus scanner holds a new file for a moment.
#: A file's lock belongs to the whole process, so threads take one of these first.
_thread_locks: weakref.WeakValueDictionary[Path, Any] = weakref.WeakValueDictionary()
_thread_locks_lock = new_lock()


@contextmanager
def locked(path: Path, waits: bool = True) -> Iterator[bool]:
    """Holds a lock file, which ends with this process and is not inherited by a fork.

    Unless it `waits`, it raises ``BlockingIOError`` if the lock is taken. It gives False on a file
    system that cannot lock, where it only makes the file.
    """
    with _thread_locks_lock:
        thread_lock = _thread_locks.setdefault(path.absolute(), new_lock())
    if not thread_lock.acquire(waits):
        raise BlockingIOError(errno.EAGAIN, "locked", str(path))
    try:
        file, is_locked = _take(path, waits)
        try:
            yield is_locked
        finally:
            system.delete_lock_file(file, path)
    finally:
        with suppress(RuntimeError):  # Another thread is cleaning up.
            thread_lock.release()


def _take(path: Path, waits: bool) -> tuple[IO[bytes], bool]:
    """The last holder deletes the file that we have waited for, and then we try again."""
    while True:
        file = open(path, "ab")  # noqa: SIM115
        try:
            is_locked = system.lock_file(file.fileno(), waits)
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                return file, is_locked
        except BaseException as error:
            # NFS calls a deleted file stale.
            if getattr(error, "errno", None) not in (errno.ENOENT, errno.ESTALE):
                file.close()
                raise
        with suppress(OSError):
            file.close()


def replace(source: Path, target: Path) -> None:
    """Renames. Windows refuses that while somebody has either open, so it is tried a few times."""
    for pause in _RETRIES:
        with suppress(PermissionError):
            return os.replace(source, target)
        time.sleep(pause)
    os.replace(source, target)
