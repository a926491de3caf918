"""The fields of packed examples, and the folder that holds them. docs/formats.md describes it."""

from __future__ import annotations

import errno
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import numpy
from numpy.lib import format as npy

from chainer_ext.batching import Column, Ragged, is_plain
from chainer_ext.core import Array, Example, Indices, Layout, nests

FORMAT = 2
DESCRIPTION = "description.json"
#: The kinds of field that come back as Python's numbers, and how they are stored.
NUMBERS = {"bool": "?", "int": "<i8", "float": "<f8", "complex": "<c16"}
KINDS = {"array", "scalar", "str", "bytes", *NUMBERS}


class Field(NamedTuple):
    kind: str
    values: Array
    #: Where each example begins in `values`, and where the last one ends, if their sizes vary.
    offsets: Indices | None = None
    #: The shape of each example, if more than the first axis varies. `values` is then flat.
    shapes: Indices | None = None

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
    """What a folder was packed from, so that a stale one can be told."""

    #: The dataset's length, or a digest of the names and sizes of its files.
    name: str
    #: The summaries of a few examples. None stands for one that raised.
    examples: list[list[float] | None]


class Contents(NamedTuple):
    #: An example with the number of each field in place of its value.
    structure: Example
    fields: list[Field]
    length: int
    origin: Origin | None = None


def file_names(number: int) -> list[str]:
    return [f"{number}.{name}.npy" for name in ("values", "offsets", "shapes")]


def describe(
    structure: Example,
    fields: Sequence[tuple[str, numpy.dtype[Any], tuple[int, ...], int]],
    length: int,
    origin: Origin | None,
) -> str:
    """A field is its kind, the dtype and shape of its values, and its number of files."""
    entries = [
        {
            "kind": kind,
            # As it will be read: the header of a file keeps neither alignment nor a record's class.
            "dtype": str(npy.descr_to_dtype(npy.dtype_to_descr(dtype))),
            "shape": shape,
            "has_offsets": files > 1,
            "has_shapes": files > 2,
        }
        for kind, dtype, shape, files in fields
    ]
    description = {"format": FORMAT, "length": length, "structure": _encode(structure)}
    return json.dumps({**description, "fields": entries, "origin": origin}, indent=1)


def open_folder(folder: Path) -> Contents:
    """Checks every size, but reads no values, so it takes as long for any number of examples."""
    if not folder.exists():
        raise FileNotFoundError(errno.ENOENT, "there is no packed dataset", str(folder))
    try:
        description = json.loads((folder / DESCRIPTION).read_text())
        if (version := description["format"]) in (1, FORMAT):
            structure, length = _decode(description["structure"]), description["length"]
            fields = [_open(folder, n, x, length) for n, x in enumerate(description["fields"])]
            if list(nests.leaves(structure)) != list(range(len(fields))):
                raise ValueError("the structure does not match the fields")
            return Contents(structure, fields, length, description.get("origin"))
    except (PermissionError, MemoryError):
        raise
    except Exception as error:
        raise ValueError(f"{folder} is damaged, or no packed dataset: {error!r:.200}") from error
    raise ValueError(
        f"{folder} has format {version!r:.20}, but this chainer_ext reads formats up to {FORMAT}: "
        "upgrade chainer_ext"
    )


def _open(folder: Path, number: int, entry: dict[str, Any], length: int) -> Field:
    def load(name: str) -> Array:
        if 0 in entry["shape"] and name == names[0]:  # NumPy 1 cannot map an empty array.
            return numpy.asarray(numpy.load(folder / name, allow_pickle=False))
        return numpy.asarray(npy.open_memmap(folder / name, "r"))

    names = file_names(number)[: 1 + entry["has_offsets"] + entry.get("has_shapes", False)]
    kind, values, offsets, shapes = field = Field(entry["kind"], *map(load, names))
    is_as_described = str(values.dtype) == entry["dtype"] and list(values.shape) == entry["shape"]
    if kind not in KINDS or not is_as_described:
        raise ValueError(f"{names[0]} does not match its description")
    ends = (0, length) if offsets is None else offsets[[0, -1]].tolist()
    is_whole = offsets is None or (offsets.shape, offsets.dtype.str) == ((length + 1,), "<i8")
    is_whole &= shapes is None or (shapes.shape[:-1], shapes.dtype.str) == ((length,), "<i8")
    if not is_whole or list(ends) != [0, len(values)]:
        raise ValueError(f"{names[0]} does not hold {length} examples")
    return field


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
