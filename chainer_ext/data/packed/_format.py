"""The fields of packed examples, and the folder that holds them. docs/formats.md describes it."""

from __future__ import annotations

import errno
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypedDict, Union

import numpy
from numpy.lib import format as npy

from chainer_ext.data.batches import Column, Ragged, is_plain
from chainer_ext.protocols import Array, Example, Indices
from chainer_ext.systems import system
from chainer_ext.user_code.inspection import Layout, nests

FORMAT = 3
DESCRIPTION = "description.json"
#: The kinds of field that come back as Python's numbers, and how they are stored.
NUMBERS = {"bool": "?", "int": "<i8", "float": "<f8", "complex": "<c16"}
KINDS = {"array", "scalar", "str", "bytes", *NUMBERS}
_OWN_FILE = re.compile(r"\d+\.((values|offsets|shapes)\.npy|part|spool)")

Version = Union[int, float, str]


class Field(NamedTuple):
    kind: str
    values: Array
    #: Where each example begins in `values`, and where the last one ends, if their sizes vary.
    offsets: Indices | None = None
    #: The shape of each example, if more than the first axis varies. `values` is then flat.
    shapes: Indices | None = None

    def outline(self) -> str:
        """As in ``float32 (?, 80)``, where the first axis varies."""
        kind, values, offsets, shapes = self
        if kind not in ("array", "scalar"):
            return kind
        axes = ["?"] * (offsets is not None) + list(map(str, values.shape[1:]))
        axes = axes if shapes is None else ["?"] * shapes.shape[1]
        return f"{values.dtype} ({', '.join(axes)})" if axes else str(values.dtype)

    def get(self, index: int) -> Example:
        kind, values, offsets, shapes = self
        if offsets is None and kind == "array":
            return values[index, ...].copy()
        if offsets is None:
            return values[index] if kind == "scalar" else values[index].item()
        part = values[offsets[index] : offsets[index + 1]]
        if kind == "array":
            return (part if shapes is None else part.reshape(shapes[index])).copy()
        return part.tobytes() if kind == "bytes" else str(part.data, "utf-8", "surrogatepass")

    def stack(self, rows: Indices) -> Column:
        kind, values, offsets, shapes = self
        if offsets is not None and shapes is None and kind == "array" and is_plain(values.dtype):
            starts = offsets.take(rows)
            return Ragged(values, starts, offsets.take(rows + 1) - starts)
        if offsets is None and kind in NUMBERS:
            return list(values.take(rows).tolist())
        if offsets is None and is_plain(values.dtype) and (kind == "scalar" or values.ndim > 1):
            return values.take(rows, 0)
        return list(map(self.get, rows.tolist()))


class Origin(TypedDict):
    """What can be told of a source without reading it all."""

    #: The dataset's length, or a digest of the names, sizes and times of its files.
    name: str
    #: The outline and the summary of a few examples. None stands for one that raised.
    examples: list[Any]


class Record(NamedTuple):
    """How a pack was made. Folders of formats 1 and 2 have these defaults."""

    seed: int = 0
    version: Version | None = None
    #: The indices of the examples that ``on_error="skip"`` has left out. None if unknown.
    skipped: list[int] | None = None
    origin: Origin | None = None


class Contents(NamedTuple):
    #: An example with the number of each field in place of its value.
    structure: Example
    fields: list[Field]
    length: int
    record: Record


def file_names(number: int) -> list[str]:
    return [f"{number}.{name}.npy" for name in ("values", "offsets", "shapes")]


def is_own_file(name: str) -> bool:
    """Whether `pack` may have written a file of this name, in a folder or in its draft."""
    return name == DESCRIPTION or bool(_OWN_FILE.fullmatch(name))


def stored_dtype(dtype: numpy.dtype[Any]) -> str:
    """As it will be read: the header of a file keeps neither alignment nor a record's class."""
    return str(npy.descr_to_dtype(npy.dtype_to_descr(dtype)))


def entry_for(kind: str, dtype: numpy.dtype[Any], shape: tuple[int, ...], n_files: int) -> object:
    """What the description says of a field, whose values have this dtype and shape."""
    return {
        "kind": kind,
        "dtype": stored_dtype(dtype),
        "shape": shape,
        "has_offsets": n_files > 1,
        "has_shapes": n_files > 2,
    }


def description_for(structure: Example, entries: list[object], length: int, record: Record) -> Any:
    return {
        "format": FORMAT,
        "length": length,
        "structure": _encode(structure),
        "fields": entries,
        **record._asdict(),
    }


def write_description(path: Path, description: dict[str, Any]) -> None:
    with open(path, "wb") as file:
        file.write(json.dumps(description, indent=1).encode())
        file.flush()
        system.flush_file(file.fileno())


def read_description(folder: Path) -> dict[str, Any]:
    if not folder.exists():
        raise FileNotFoundError(errno.ENOENT, "there is no packed dataset", str(folder))
    with _damage_named(folder):
        description: dict[str, Any] = json.loads((folder / DESCRIPTION).read_bytes())
        number = description["format"]
    if number not in range(1, FORMAT + 1):
        raise ValueError(
            f"{folder} has format {number!r:.20}, but this chainer_ext reads formats up to "
            f"{FORMAT}: upgrade chainer_ext"
        )
    return description


def record_in(description: dict[str, Any]) -> Record:
    if description["format"] < 3:
        return Record()
    return Record(*[description[name] for name in Record._fields])


@contextmanager
def _damage_named(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        is_missing = isinstance(error, (FileNotFoundError, NotADirectoryError))
        if isinstance(error, (OSError, MemoryError)) and not is_missing:
            raise  # The fault is not the folder's.
        raise ValueError(f"{folder} is damaged, or no packed dataset: {error!r:.200}") from error


def open_folder(folder: Path) -> Contents:
    """Checks every size, but reads no values, so it takes as long for any number of examples."""
    while True:  # Another job may replace the folder while we open its files.
        before = _identity(folder)
        try:
            contents = _open_folder(folder)
            if _identity(folder) == before:
                return contents
        except (OSError, ValueError):
            if _identity(folder) == before:
                raise


def _identity(folder: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        status = (folder / DESCRIPTION).stat()
        return status.st_ino, status.st_mtime_ns
    return None


def _open_folder(folder: Path) -> Contents:
    description = read_description(folder)
    with _damage_named(folder):
        structure = _decode(description["structure"])
        length = description["length"]
        fields = [_open(folder, n, x, length) for n, x in enumerate(description["fields"])]
        if list(nests.leaves(structure)) != list(range(len(fields))):
            raise ValueError("the structure does not match the fields")
        return Contents(structure, fields, length, record_in(description))


def _open(folder: Path, number: int, entry: dict[str, Any], length: int) -> Field:
    names = file_names(number)[: 1 + entry["has_offsets"] + entry.get("has_shapes", False)]
    field = Field(entry["kind"], *[_map_array(folder / name) for name in names])
    kind, values, offsets, shapes = field
    is_as_described = str(values.dtype) == entry["dtype"] and list(values.shape) == entry["shape"]
    if kind not in KINDS or not is_as_described:
        raise ValueError(f"{names[0]} does not match its description")
    ends = (0, length) if offsets is None else offsets[[0, -1]].tolist()
    is_whole = offsets is None or (offsets.shape, offsets.dtype.str) == ((length + 1,), "<i8")
    is_whole &= shapes is None or (shapes.shape[:-1], shapes.dtype.str) == ((length,), "<i8")
    if not is_whole or list(ends) != [0, len(values)]:
        raise ValueError(f"{names[0]} does not hold {length} examples")
    return field


def _map_array(path: Path) -> Array:
    """Unlike ``numpy.load``, this holds no descriptor, of which a process has few."""
    with open(path, "rb") as file:
        npy.read_magic(file)
        shape, is_fortran, dtype = npy.read_array_header_1_0(file)
        start = file.tell()
    if dtype.hasobject or is_fortran:
        raise ValueError(f"{path.name} is not as pack writes it")
    memory = system.map_file(str(path))
    return numpy.ndarray(shape, dtype, numpy.ndarray(len(memory), numpy.uint8, memory), start)


def _decode(structure: Any) -> Example:
    if type(structure) is int:
        return structure
    layout = Layout(dict, tuple(structure["keys"])) if "keys" in structure else Layout(tuple)
    return layout.join(list(map(_decode, structure["items"])))


def _encode(structure: Example) -> object:
    """JSON has no tuples, and only strings as keys."""
    if (layout := Layout.of(structure)).kind is None:
        return structure
    keys = {"keys": layout.keys} if layout.kind is dict else {}
    return {**keys, "items": list(map(_encode, layout.split(structure)))}
