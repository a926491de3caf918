"""Packs into a draft beside the folder, which takes the folder's place once it is whole."""

from __future__ import annotations

import errno
import os
import re
import struct
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy

from chainer_ext.data.packed import _format
from chainer_ext.data.packed._dataset import PackedDataset
from chainer_ext.data.packed._format import Record
from chainer_ext.systems import replace, system
from chainer_ext.tools.pack._packer import HEADER, Packer, Written

_BUFFER = 1 << 16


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
        self.scratch = _new_draft_name(path)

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
        old = _new_draft_name(self._path)
        replace(self._path, old)
        replace(self.scratch, self._path)
        for path in list(old.iterdir()):
            if not _format.is_own_file(path.name):  # Such as a vocabulary that the user keeps here.
                replace(path, self._path / path.name)
        _remove(old)

    def _refuse_if_in_use(self) -> None:
        if any(map(system.is_in_use, self._path.glob("*.npy"))):
            raise PermissionError(
                errno.EACCES,
                "the pack is to be replaced, but this system cannot do so while it is open: end "
                "the programs that use it, delete this program's PackedDataset of it, or give "
                "another path",
                str(self._path),
            )


def remove_drafts(folder: Path) -> None:
    """Those that killed jobs have left. The caller must hold the folder's lock."""
    for name in os.listdir(folder.parent):
        if re.fullmatch(re.escape(f".{folder.name}.") + "[0-9a-f]{32}", name):
            _remove(folder.with_name(name))


def _new_draft_name(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.{uuid.uuid4().hex}")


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
