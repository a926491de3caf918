"""Packs into a hidden draft, whose files go into the folder once they are whole.

A folder that exists is never moved: it may be a mount point, or hold files of the user's.
"""

from __future__ import annotations

import errno
import os
import re
import struct
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy

from chainer_ext.data.packed import PackedDataset, _format
from chainer_ext.data.packed._format import Record
from chainer_ext.systems import replace, system
from chainer_ext.tools.pack._packer import HEADER, Packer, Written

_BUFFER = 1 << 16
#: This file is in a folder while its pack is being replaced, which takes less than so long.
_INCOMPLETE = ".incomplete"
_SWAP_SECONDS = 30


class _DraftFile:
    """A file that is open only while it is used, since an example may have a thousand fields."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._pending = bytearray()
        self._position = 0

    def write(self, data: Any) -> None:
        self._position += len(data)
        if len(self._pending) + len(data) < _BUFFER:
            self._pending += data
        else:
            self.flush(data)

    def flush(self, more: Any = b"") -> None:
        with open(self.path, "ab") as file:
            file.write(self._pending)
            file.write(more)
        self._pending.clear()

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        """Only for reading."""
        self.flush()
        self._position = position

    def read(self, size: int) -> bytes:
        with open(self.path, "rb") as file:
            file.seek(self._position)
            self._position += size
            return file.read(size)


class FolderPacker(Packer):
    """Use it in a ``with`` block. It replaces a pack that is at `path`."""

    scratch: Path

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path
        self._files: list[_DraftFile] = []
        self._refuse_if_in_use()
        self.scratch = (path if path.exists() else path.parent) / f".{path.name}.{uuid.uuid4().hex}"

    def __enter__(self) -> FolderPacker:
        self.scratch.mkdir()
        return self

    def __exit__(self, *exception: object) -> None:
        _remove(self.scratch)

    def _new_file(self) -> _DraftFile:
        self._files.append(_DraftFile(self.scratch / f"{len(self._files)}.part"))
        return self._files[-1]

    def finish(self, record: Record) -> PackedDataset:
        entries = []
        for number, writer in enumerate(self._writers):
            arrays = writer.finish(self.length)
            for written, name in zip(arrays, _format.file_names(number)):
                _complete(written, self.scratch / name)
            _, dtype, shape = arrays[0]
            entries.append(_format.entry_for(writer.kind, dtype, shape, len(arrays)))
        for unused in self._files:
            unused.path.unlink(missing_ok=True)
        description = _format.description_for(self._structure, entries, self.length, record)
        _format.write_description(self.scratch / _format.DESCRIPTION, description)
        system.flush_folder(self.scratch)
        if self._path.exists():
            self._swap()
        else:
            replace(self.scratch, self._path)
            system.flush_folder(self._path.parent)
        return PackedDataset(self._path)

    def _swap(self) -> None:
        """Jobs that have the old files mapped go on with them."""
        self._refuse_if_in_use()
        folder, description = self._path, _format.DESCRIPTION
        _claim(folder / _INCOMPLETE)
        # Without its description no reader takes the folder for a pack, so that goes first.
        (folder / description).unlink(missing_ok=True)
        system.flush_folder(folder)
        for name in filter(_format.is_own_file, os.listdir(folder)):
            (folder / name).unlink()
        for name in os.listdir(self.scratch):
            if name != description:
                replace(self.scratch / name, folder / name)
        system.flush_folder(folder)
        replace(self.scratch / description, folder / description)
        (folder / _INCOMPLETE).unlink(missing_ok=True)
        system.flush_folder(folder)

    def _refuse_if_in_use(self) -> None:
        if any(map(system.is_in_use, self._path.glob("*.npy"))):
            raise PermissionError(
                errno.EACCES,
                "the pack is to be replaced, but this system cannot do so while it is open: end "
                "the programs that use it, delete this program's PackedDataset of it, or give "
                "another path",
                str(self._path),
            )


def _claim(marker: Path) -> None:
    """Without file locks, two jobs may get here at once. An old marker is a dead job's."""
    while True:
        with suppress(FileExistsError):
            return marker.touch(exist_ok=False)
        with suppress(FileNotFoundError):
            if abs(time.time() - marker.stat().st_mtime) > _SWAP_SECONDS:
                marker.unlink()
        time.sleep(0.01)


def lock_path(folder: Path) -> Path:
    """What is above a mount point may be read-only, or private to each container."""
    return (folder if os.path.ismount(folder) else folder.parent) / f".{folder.name}.lock"


def holds_no_pack(folder: Path) -> bool:
    """Whether it is as good as empty, or a job was killed while it replaced the pack."""
    names = set(os.listdir(folder))
    if _INCOMPLETE in names:
        return _format.DESCRIPTION not in names
    others = names - {"lost+found", lock_path(folder).name}
    return all(_is_draft(folder, name) for name in others)


def remove_drafts(folder: Path) -> None:
    """Those that killed jobs have left. The caller must hold the folder's lock."""
    for place in filter(Path.is_dir, (folder.parent, folder)):
        for name in os.listdir(place):
            if _is_draft(folder, name):
                _remove(place / name)
    with suppress(OSError):  # So that `_claim` need not wait for it.
        os.utime(folder / _INCOMPLETE, (0, 0))


def _is_draft(folder: Path, name: str) -> bool:
    return bool(re.fullmatch(re.escape(f".{folder.name}.") + "[0-9a-f]{32}", name))


def _remove(draft: Path) -> None:
    """Leaves what is not ours. What cannot be removed now is left to the next pack."""
    with suppress(OSError):
        for name in filter(_format.is_own_file, os.listdir(draft)):
            (draft / name).unlink()
        draft.rmdir()


def _complete(written: Written, path: Path) -> None:
    """Makes a .npy file of it, on the disk."""
    written.file.flush()
    with open(written.file.path, "r+b") as file:
        file.write(_header(written.dtype, written.shape))
        file.flush()
        system.flush_file(file.fileno())
    replace(written.file.path, path)


def _header(dtype: numpy.dtype[Any], shape: tuple[int, ...]) -> bytes:
    fields = {
        "descr": numpy.lib.format.dtype_to_descr(dtype),
        "fortran_order": False,
        "shape": shape,
    }
    text = ascii(fields).ljust(HEADER - 11).encode() + b"\n"
    if len(text) > HEADER - 10:
        raise TypeError("an array's dtype has too many fields to be packed")
    return numpy.lib.format.magic(1, 0) + struct.pack("<H", len(text)) + text
