"""Packs into a folder that appears whole or not at all."""

from __future__ import annotations

import errno
import os
import shutil
import struct
import uuid
from pathlib import Path
from typing import IO, Any

import numpy

from chainer_ext.files import flush_folder
from chainer_ext.packed._dataset import PackedDataset
from chainer_ext.packed._format import DESCRIPTION, describe, file_names
from chainer_ext.packed._packer import HEADER, Packer


class FolderPacker(Packer):
    """The files have no names until the end, so even a process that is killed leaves nothing."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path
        self._refuse_existing()
        self._draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
        #: The nearest folder that exists. Those below it are made at the end.
        self._home = next(folder for folder in path.parents if folder.exists())
        self._open_files.callback(shutil.rmtree, self._draft, ignore_errors=True)

    def _refuse_existing(self) -> None:
        if os.path.lexists(self._path):
            message = "pack does not overwrite; open it with PackedDataset(path), or delete it"
            raise FileExistsError(errno.EEXIST, message, str(self._path))

    def _new_file(self) -> IO[bytes]:
        try:
            file = open(os.open(self._home, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")  # noqa: SIM115
        except OSError:  # A network file system has no nameless files.
            self._draft.mkdir(parents=True, exist_ok=True)
            file = open(self._draft / uuid.uuid4().hex, "wb")  # noqa: SIM115
        return self._open_files.enter_context(file)

    def finish(self) -> PackedDataset:
        self._draft.mkdir(parents=True, exist_ok=True)
        entries = []
        for number, writer in enumerate(self._writers):
            forms = writer.forms(self._length)
            entries.append((writer.kind, *forms[0], len(forms) == 2))
            for file, name, form in zip(writer.files, file_names(number), forms):
                file.seek(0)
                file.write(_header(*form))
                _flush(file)
                os.link(
                    f"/proc/self/fd/{file.fileno()}", self._draft / name, src_dir_fd=file.fileno()
                )
        for named in self._draft.glob("[0-9a-f]" * 32):
            named.unlink()
        with open(self._draft / DESCRIPTION, "wb") as file:
            file.write(describe(self._structure, entries, self._length).encode())
            _flush(file)
        flush_folder(self._draft)
        self._refuse_existing()
        self._draft.rename(self._path)
        flush_folder(self._path.parent)
        return PackedDataset(self._path)


def _flush(file: IO[bytes]) -> None:
    file.flush()
    os.fsync(file.fileno())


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
