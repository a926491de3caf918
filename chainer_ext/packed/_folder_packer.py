"""Packs into a folder that appears whole or not at all."""

from __future__ import annotations

import errno
import os
import shutil
import struct
import tempfile
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy

from chainer_ext.files import flush_folder
from chainer_ext.packed._dataset import PackedDataset
from chainer_ext.packed._format import DESCRIPTION, Origin, describe, file_names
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

    def __exit__(self, *exception: object) -> None:
        super().__exit__()
        shutil.rmtree(self._draft, ignore_errors=True)

    def _refuse_existing(self) -> None:
        if os.path.lexists(self._path):
            message = "pack does not overwrite; open it with PackedDataset(path), or delete it"
            raise FileExistsError(errno.EEXIST, message, str(self._path))

    def _new_file(self) -> IO[bytes]:
        try:
            file = open(os.open(self._home, os.O_TMPFILE | os.O_RDWR, 0o666), "w+b")  # noqa: SIM115
        except OSError:  # A network file system has no nameless files.
            self._draft.mkdir(parents=True, exist_ok=True)
            file = open(self._draft / uuid.uuid4().hex, "w+b")  # noqa: SIM115
        return self._open_files.enter_context(file)

    def scratch_file(self) -> IO[bytes]:
        return self._open_files.enter_context(tempfile.TemporaryFile(dir=self._home))

    def finish(self, origin: Callable[[], Origin | None]) -> PackedDataset:
        written = [(writer.kind, writer.finish(self.length)) for writer in self._writers]
        fields = [(kind, arrays[0].dtype, arrays[0].shape, len(arrays)) for kind, arrays in written]
        description = describe(self._structure, fields, self.length, origin())
        self._draft.mkdir(parents=True, exist_ok=True)
        for number, (_, arrays) in enumerate(written):
            for (file, dtype, shape), name in zip(arrays, file_names(number)):
                file.seek(0)
                file.write(_header(dtype, shape))
                _flush(file)
                if isinstance(file.name, int):
                    os.link(f"/proc/self/fd/{file.name}", self._draft / name, src_dir_fd=file.name)
                else:
                    os.rename(file.name, self._draft / name)
        self._open_files.close()
        for unused in self._draft.glob("[0-9a-f]" * 32):
            unused.unlink()
        with open(self._draft / DESCRIPTION, "wb") as file:
            file.write(description.encode())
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
