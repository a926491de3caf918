"""The file of a checkpoint: Chainer's npz snapshot of a trainer, with our entries beside it."""

from __future__ import annotations

import json
import os
import re
import shutil
import weakref
import zipfile
from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

import chainer
import numpy

from chainer_ext.protocols import Array
from chainer_ext.serializing import as_bytes
from chainer_ext.systems import system
from chainer_ext.training.checkpoint._serializers import Renamed

FORMAT = 4
_HEADER = "chainer_ext_checkpoint"
_NAME = re.compile(r"checkpoint-iter(\d+)(?:-rank(\d+)of(\d+))?\.npz")


class CheckpointName(NamedTuple):
    iteration: int
    rank: int
    n_ranks: int

    def __str__(self) -> str:
        rank = f"-rank{self.rank}of{self.n_ranks}" if self.n_ranks > 1 else ""
        return f"checkpoint-iter{self.iteration}{rank}.npz"

    @property
    def notes(self) -> str:
        """The name of the file in which the run notes how it went on from this checkpoint."""
        return str(self).replace("checkpoint", ".notes").replace(".npz", ".jsonl")


class CheckpointData(NamedTuple):
    arrays: Mapping[str, Array]
    #: What is no array, as JSON.
    header: dict[str, Any]

    def close(self) -> None:
        """Lets go of the file that it was read from. Windows cannot delete one that is open."""
        if isinstance(self.arrays, FileEntries):
            self.arrays.close()


class FileEntries(Renamed):
    """The arrays of an npz file, each read when it is asked for.

    A resume thus never holds the whole checkpoint in memory beside the model.
    """

    def __init__(self, source: Path | IO[bytes]) -> None:
        stream = source.open("rb") if isinstance(source, Path) else source
        self.close = weakref.finalize(self, stream.close)
        self._file = numpy.load(stream, allow_pickle=False)
        super().__init__(self._file, {key: key for key in self._file.files})
        #: The keys whose value is None. Chainer pickles that, so we never read them.
        self.nones: set[str] = set()

    def is_damaged(self) -> bool:
        return self._file.zip.testzip() is not None

    def find_nones(self) -> None:
        """For a file of Chainer's own, which has no list of them."""
        for key in self._keys:
            with self._file.zip.open(f"{key}.npy") as entry:
                numpy.lib.format.read_magic(entry)
                if numpy.lib.format.read_array_header_1_0(entry)[2].hasobject:
                    self.nones.add(key)

    def take_header(self) -> dict[str, Any]:
        header: dict[str, Any] = json.loads(self[_HEADER].tobytes())
        del self._keys[_HEADER]
        return header

    def __getitem__(self, key: str) -> Array:
        return numpy.asarray(None) if key in self.nones else self._file[key]


def name_of(file_name: str) -> CheckpointName | None:
    found = _NAME.fullmatch(file_name)
    return CheckpointName(int(found[1]), int(found[2] or 0), int(found[3] or 1)) if found else None


def list_checkpoints(folder: Path) -> list[CheckpointName]:
    """Oldest first. It goes by the names alone, so a user's file may be among them."""
    with suppress(FileNotFoundError):
        return sorted(filter(None, map(name_of, os.listdir(folder))))
    return []


def write_checkpoint(path: Path, data: CheckpointData) -> None:
    """The file is on the disk when this returns."""
    # Chainer pickles None. It stays so for `load_npz`, and is listed so that we need not read it.
    nones = [key for key, array in data.arrays.items() if array.dtype.hasobject]
    for key in nones:
        if data.arrays[key].shape or data.arrays[key][()] is not None:
            raise TypeError(f"a checkpoint holds numbers, text and arrays of them, but not {key}")
    header = {**data.header, "format": FORMAT, "nones": nones, "entries": len(data.arrays)}
    arrays = {**data.arrays, _HEADER: as_bytes(header)}
    with path.open("wb") as file:
        chainer.serializers.save_npz(file, arrays, compression=False)
        file.flush()
        system.flush_file(file.fileno())


def copy_as_final(source: Path, path: Path) -> None:
    """Copies a checkpoint byte for byte, but for its header, which then calls it a run's end."""
    header = {**read_header(source), "final": True}
    with path.open("wb") as file:
        with zipfile.ZipFile(source) as old, zipfile.ZipFile(file, "w") as new:
            for name in old.namelist():
                with new.open(name, "w", force_zip64=True) as target, old.open(name) as entry:
                    if name == f"{_HEADER}.npy":
                        numpy.lib.format.write_array(target, as_bytes(header))
                    else:
                        shutil.copyfileobj(entry, target)
        file.flush()
        system.flush_file(file.fileno())


def read_header(path: Path) -> dict[str, Any]:
    """Empty if the file is no checkpoint. The arrays are not checked."""
    with suppress(Exception), closing(FileEntries(path)) as entries:  # As in `read_checkpoint`.
        return entries.take_header()
    return {}


def read_checkpoint(source: Path | IO[bytes]) -> CheckpointData | None:
    """None if the file is damaged or missing. Otherwise the caller closes the result."""
    try:
        arrays = FileEntries(source)
        if arrays.is_damaged():
            return None
        header = arrays.take_header()
        if header["format"] in range(1, FORMAT + 1):
            arrays.nones.update(header["nones"])
            return CheckpointData(arrays, header) if len(arrays) == header["entries"] else None
    except (MemoryError, PermissionError):
        raise
    except Exception:  # Damage shows as any of a dozen errors of zipfile, NumPy and json.
        return None
    raise ValueError(
        f"the checkpoint has format {header['format']}, but this chainer_ext reads formats up to "
        f"{FORMAT}: upgrade chainer_ext"
    )


def is_checkpoint(path: Path) -> bool:
    with suppress(Exception), zipfile.ZipFile(path) as file:
        return f"{_HEADER}.npy" in file.namelist()
    return False
