"""Memory that stands for a file, in the forms that need nothing of a particular system."""

from __future__ import annotations

import io
import mmap
import os


class MappedFile(mmap.mmap):
    """A read-only mapping that knows its file, so that another process can map that too."""

    path: str
    status: os.stat_result

    def is_at_its_path(self) -> bool:
        """Not so if the file has been deleted or replaced since it was mapped."""
        return os.path.exists(self.path) and os.path.samestat(self.status, os.stat(self.path))


class MemoryFile(io.BytesIO):
    """Memory that is written once, as a file is, and then only read."""

    def freeze(self) -> bytes:
        return self.getvalue()  # It makes no copy.
