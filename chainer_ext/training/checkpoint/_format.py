"""The file of a checkpoint: Chainer's npz snapshot of a trainer, with our entries beside it."""

from __future__ import annotations

import io
import json
import re
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import chainer
import numpy

from chainer_ext.protocols import Array
from chainer_ext.systems import system

FORMAT = 3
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
    arrays: dict[str, Array]
    #: What is no array, as JSON.
    header: dict[str, Any]


def list_checkpoints(folder: Path) -> list[CheckpointName]:
    matches = (_NAME.fullmatch(path.name) for path in folder.glob("checkpoint-*"))
    names = [CheckpointName(int(m[1]), int(m[2] or 0), int(m[3] or 1)) for m in matches if m]
    return sorted(name for name in names if (folder / str(name)).exists())


def write_checkpoint(path: Path, data: CheckpointData) -> None:
    """The file is on the disk when this returns."""
    # Chainer pickles None. It stays so for `load_npz`, and is listed so that we need not read it.
    nones = [key for key, array in data.arrays.items() if array.dtype.hasobject]
    for key in nones:
        if data.arrays[key].shape or data.arrays[key][()] is not None:
            raise TypeError(f"a checkpoint holds numbers, text and arrays of them, but not {key}")
    header = {**data.header, "format": FORMAT, "nones": nones, "entries": len(data.arrays)}
    text = json.dumps(header, default=lambda array: array.tolist()).encode()
    arrays = {**data.arrays, _HEADER: numpy.frombuffer(text, "u1")}
    with path.open("wb") as file:
        chainer.serializers.save_npz(file, arrays, compression=False)
        file.flush()
        system.flush_file(file.fileno())


def read_checkpoint(content: bytes) -> CheckpointData | None:
    """None if the file is damaged."""
    try:
        with numpy.load(io.BytesIO(content), allow_pickle=False) as file:
            if file.zip.testzip() is not None:
                return None
            header = json.loads(file[_HEADER].tobytes())
            if header["format"] in (1, 2, FORMAT):
                keys = set(file.files) - {_HEADER, *header["nones"]}
                arrays = {key: file[key] for key in keys}
                arrays.update(dict.fromkeys(header["nones"], numpy.asarray(None)))
                return CheckpointData(arrays, header) if len(arrays) == header["entries"] else None
    except MemoryError:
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
