"""What checkpoints and packed folders need of the file system."""

from __future__ import annotations

import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_UNSUPPORTED = (errno.EINVAL, errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


def flush_folder(folder: Path) -> None:
    """Puts a folder's entries on the disk if it can, so that a rename outlasts a power cut."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
    finally:
        os.close(descriptor)


@contextmanager
def locked(path: Path, flags: int = 0) -> Iterator[None]:
    """Holds a lock file, which ends with this process and is not inherited by a fork.

    With ``fcntl.LOCK_NB`` it raises ``BlockingIOError`` in place of waiting. On a file system that
    cannot lock, it only makes the file.
    """
    while True:
        with open(path, "ab") as file:
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | flags)
            except OSError as error:
                if error.errno in (errno.EAGAIN, errno.EACCES):
                    raise BlockingIOError(errno.EAGAIN, "locked", str(path)) from None
                if error.errno not in _UNSUPPORTED:
                    raise
            # The last holder may have deleted the file that we have waited for.
            if _is_at(file.fileno(), path):
                try:
                    yield
                    return
                finally:
                    path.unlink(missing_ok=True)


def _is_at(descriptor: int, path: Path) -> bool:
    with suppress(FileNotFoundError):
        return os.path.samestat(os.fstat(descriptor), path.stat())
    return False
