"""The fields of packed examples, and the folder that holds them. docs/formats.md describes it."""

from __future__ import annotations

import errno
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy

from chainer_ext.batching import Ragged, gather, is_plain
from chainer_ext.core import Array, Example, Indices, Layout, nests

FORMAT = 1
DESCRIPTION = "description.json"
#: The kinds of field that come back as Python's numbers, and how they are stored.
NUMBERS = {"bool": "?", "int": "<i8", "float": "<f8", "complex": "<c16"}
KINDS = {"array", "scalar", "str", "bytes", *NUMBERS}


class Field(NamedTuple):
    kind: str
    values: Array
    #: Where each example begins in `values`, and where the last one ends, if their sizes vary.
    offsets: Indices | None

    def get(self, index: int) -> Example:
        kind, values, offsets = self
        if offsets is None and kind == "array":
            return values[index, ...].copy()
        if offsets is None:
            return values[index] if kind == "scalar" else values[index].item()
        part = values[offsets[index] : offsets[index + 1]]
        if kind == "array":
            return part.copy()
        return part.tobytes() if kind == "bytes" else str(part.data, "utf-8", "surrogatepass")

    def stack(self, rows: Indices) -> Any:
        kind, values, offsets = self
        if offsets is not None and kind == "array" and is_plain(values.dtype):
            starts = offsets.take(rows)
            return Ragged(values, starts, offsets.take(rows + 1) - starts)
        if offsets is None and kind in NUMBERS:
            return values.take(rows).tolist()
        if offsets is None and is_plain(values.dtype) and (kind == "scalar" or values.ndim > 1):
            return gather(values, rows)
        return list(map(self.get, rows.tolist()))


def file_names(number: int) -> tuple[str, str]:
    return f"{number}.values.npy", f"{number}.offsets.npy"


def describe(
    structure: Any, fields: Sequence[tuple[str, object, tuple[int, ...], bool]], length: int
) -> str:
    entries = [
        {"kind": kind, "dtype": str(dtype), "shape": shape, "has_offsets": has_offsets}
        for kind, dtype, shape, has_offsets in fields
    ]
    description = {"format": FORMAT, "length": length, "structure": _encode(structure)}
    return json.dumps({**description, "fields": entries}, indent=1)


def open_folder(folder: Path) -> tuple[Any, list[Field], int]:
    """Checks every size, but reads no values, so it takes as long for any number of examples."""
    if not folder.exists():
        raise FileNotFoundError(errno.ENOENT, "there is no packed dataset", str(folder))
    try:
        description = json.loads((folder / DESCRIPTION).read_text())
        if (version := description["format"]) == FORMAT:
            structure, length = _decode(description["structure"]), description["length"]
            fields = [
                _open(folder, n, entry, length) for n, entry in enumerate(description["fields"])
            ]
            if list(nests.leaves(structure)) != list(range(len(fields))):
                raise ValueError("the structure does not match the fields")
            return structure, fields, length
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
        if 0 in entry["shape"] and name == values_name:  # NumPy 1 cannot map an empty array.
            return numpy.asarray(numpy.load(folder / name, allow_pickle=False))
        return numpy.asarray(numpy.lib.format.open_memmap(folder / name, "r"))

    values_name, offsets_name = file_names(number)
    values, offsets = load(values_name), load(offsets_name) if entry["has_offsets"] else None
    form = str(values.dtype), list(values.shape)
    if entry["kind"] not in KINDS or form != (entry["dtype"], entry["shape"]):
        raise ValueError(f"{values_name} does not match its description")
    ends = (0, length) if offsets is None else offsets[[0, -1]].tolist()
    is_whole = offsets is None or (offsets.shape, offsets.dtype.str) == ((length + 1,), "<i8")
    if not is_whole or list(ends) != [0, len(values)]:
        raise ValueError(f"{values_name} does not hold {length} examples")
    return Field(entry["kind"], values, offsets)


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
