"""Gives a worker its own offset in each file that it has inherited.

Forked processes share an open file's offset, so one that seeks and reads would get another's bytes.
"""

from __future__ import annotations

import fcntl
import glob
import os
import stat
from contextlib import suppress

from chainer_ext.core import checks

#: The identity of a file and the offset in it, by descriptor.
Offsets = dict[int, tuple[tuple[int, int], int]]


def offsets() -> Offsets:
    """Those of the regular files that are open for reading."""
    found = {}
    for path in glob.glob("/proc/self/fd/*"):
        with suppress(OSError):  # Closed meanwhile, or not seekable.
            descriptor = int(os.path.basename(path))
            status = os.fstat(descriptor)
            mode = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
            if stat.S_ISREG(status.st_mode) and (mode != os.O_WRONLY or descriptor in (1, 2)):
                offset = os.lseek(descriptor, 0, os.SEEK_CUR)
                found[descriptor] = (status.st_dev, status.st_ino), offset
    # Output to a file needs the shared offset, or the processes would overwrite each other.
    outputs = {found[descriptor][0] for descriptor in (1, 2) if descriptor in found}
    return {descriptor: file for descriptor, file in found.items() if file[0] not in outputs}


def reopen(at_fork: Offsets) -> None:
    """`at_fork` is what `offsets` gave in the trainer, which may have read on since."""
    for descriptor, (identity, offset) in offsets().items():
        if descriptor in at_fork and at_fork[descriptor][0] == identity:
            offset = at_fork[descriptor][1]
        path = f"/proc/self/fd/{descriptor}"
        flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND | os.O_DIRECT)
        try:
            own = os.open(path, flags)
        except OSError as error:
            checks.warn(
                f"workers share one offset in {os.readlink(path)}, which cannot be opened again "
                f"({error.strerror}): open it in worker_init, if the dataset reads it"
            )
            continue
        os.lseek(own, offset, os.SEEK_SET)
        os.dup2(own, descriptor, os.get_inheritable(descriptor))
        os.close(own)
