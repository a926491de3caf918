"""The files that a forked process inherits, whose offsets it shares with its parent."""

from __future__ import annotations

import sys

assert sys.platform != "win32"  # Tells mypy to pass over this file there.

import fcntl
import os
import stat
from collections.abc import Iterator
from contextlib import suppress

#: The identity of a file and the offset in it, by descriptor.
Offsets = dict[int, tuple[tuple[int, int], int]]


def open_files() -> Iterator[tuple[int, os.stat_result]]:
    """The descriptors of regular files."""
    with suppress(FileNotFoundError):
        for descriptor in map(int, os.listdir("/dev/fd")):
            with suppress(OSError):  # Closed meanwhile.
                status = os.fstat(descriptor)
                if stat.S_ISREG(status.st_mode):
                    yield descriptor, status


def file_offsets() -> Offsets:
    """Those of the files that are open for reading."""
    found = {}
    for descriptor, status in open_files():
        with suppress(OSError):  # Closed meanwhile, or not seekable.
            mode = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
            if mode != os.O_WRONLY or descriptor in (1, 2):
                offset = os.lseek(descriptor, 0, os.SEEK_CUR)
                found[descriptor] = (status.st_dev, status.st_ino), offset
    # Output to a file needs the shared offset, or the processes would overwrite each other.
    outputs = {found[descriptor][0] for descriptor in (1, 2) if descriptor in found}
    return {descriptor: file for descriptor, file in found.items() if file[0] not in outputs}


def reopen_from(path: str, descriptor: int, offset: int, kept_flags: int = 0) -> None:
    """Opens the file anew under the same number, so that it has an offset of its own."""
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND | kept_flags)
    own = os.open(path, flags)
    try:
        if not os.path.sameopenfile(own, descriptor):
            raise FileNotFoundError(f"{path} is another file by now")
        os.lseek(own, offset, os.SEEK_SET)
        os.dup2(own, descriptor, os.get_inheritable(descriptor))
    finally:
        os.close(own)
