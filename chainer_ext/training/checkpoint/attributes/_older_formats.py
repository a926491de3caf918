"""Restores what checkpoints of formats 1 to 3 hold of users' objects.

Those had a part for each holder's changed numbers, for each link and generator in its attributes,
and for each value in ``extra``. The state of recurrent links was listed in the header. Once it is
restored, all of that differs from the baseline, and so the next save stores it in today's format.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any

import chainer
import numpy

from chainer_ext.data.batches import send
from chainer_ext.protocols import Array
from chainer_ext.training.checkpoint import _models
from chainer_ext.training.checkpoint._format import CheckpointData
from chainer_ext.training.checkpoint._inventory import Inventory
from chainer_ext.training.checkpoint._matching import ATTRIBUTES, Identity, match
from chainer_ext.training.checkpoint._serializers import Restorer, below
from chainer_ext.training.checkpoint.attributes._holder import Holder
from chainer_ext.training.checkpoint.attributes._plain import Kind, set_contents
from chainer_ext.user_code import inspection, randomness
from chainer_ext.user_code.inspection import nests

_NUMBERS = "/<numbers>"


def restore_older(
    inventory: Inventory,
    data: CheckpointData,
    holders: list[Holder],
    parts: list[Identity],
    are_batches_new: bool,
) -> list[str]:
    """`parts` are those of the present run. Returns what starts afresh."""
    saved = [Identity(*each) for each in data.header.get("parts", ())]
    renamed = {_as_holder(each): each for each in saved if each.path.endswith(_NUMBERS)}
    matches = match([*saved, *renamed], [*parts, *(holder.identity for holder in holders)])
    links = _models.all_links(inventory, inventory.declared)
    afresh = []
    for identity, value in holders:
        try:
            if identity.role == "declared":
                _restore_declared(value, below(data.arrays, identity.key))
            elif identity in matches:
                numbers = renamed[matches[identity]]
                links.update(_restore_held(value, numbers, saved, data, links))
                for name, number in (_load(below(data.arrays, numbers.key)) or {}).items():
                    old = inspection.attributes_of(value).get(name)
                    object.__setattr__(value, name, _fill(old, number, set()))
        except (ValueError, LookupError) as error:
            afresh.append(f"{identity} ({error})")

    recurrent = data.header.get("recurrent", {})
    if not are_batches_new:
        _restore_recurrent(recurrent, links, data)
    elif any(any(states.values()) for states in recurrent.values()):
        afresh.append("the state of recurrent links, as the batch size is new")
    return afresh


def _as_holder(numbers: Identity) -> Identity:
    path = numbers.path.removesuffix(_NUMBERS) + ATTRIBUTES
    return numbers._replace(path=path, kind=numbers.kind.replace("numbers", "attributes", 1))


def _restore_declared(value: Any, entries: Mapping[str, Array]) -> None:
    if "array" in entries and isinstance(value, chainer.get_array_types()):
        Restorer(entries, {})("array", value)
        return
    saved = _load(entries)
    if saved is None or not isinstance(value, type(saved)):
        raise ValueError("it is new")
    if isinstance(value, dict):  # A key that is new in the script stays.
        known = {*saved, *_load(below(entries, "first_keys"))}
        saved.update({key: item for key, item in value.items() if key not in known})
    _fill(value, saved, set())


def _restore_held(
    holder: Any,
    numbers: Identity,
    saved: list[Identity],
    data: CheckpointData,
    models: Mapping[str, Any],
) -> Iterator[tuple[str, Any]]:
    """Loads a holder's links and generators, and yields each link within them with its key."""
    originals = {Identity(*identity): key for identity, key in data.header.get("twins", ())}
    prefix = numbers.path.removesuffix(_NUMBERS) + "/"
    for part in saved:
        is_its_own = part[:2] == numbers[:2] and part.path.startswith(prefix)
        if not (is_its_own and part.kind in ("link", "generator")):
            continue
        name, _, key = part.path.removeprefix(prefix).partition("/")
        value = getattr(holder, name, None)
        if key:
            items = value.items() if isinstance(value, dict) else enumerate(_as_list(value))
            value = {str(each): item for each, item in items}.get(key)
        elif value is None and originals.get(part) in models:  # The run had copied a model.
            value = models[originals[part]].copy("copy")
            setattr(holder, name, value)
        entries = below(data.arrays, part.key)
        if isinstance(value, chainer.Link):
            if problem := _models.misfit(value, entries):
                raise ValueError(f"{name}: {problem}")
            _models.load_link(value, entries)
            yield from ((part.key + path.rstrip("/"), link) for path, link in value.namedlinks())
        elif randomness.is_generator(value):
            randomness.SavedGenerator(value).serialize(Restorer(entries, {}))


def _as_list(value: object) -> list[Any]:
    return list(value) if isinstance(value, (list, tuple)) else []


def _restore_recurrent(saved: Any, links: Mapping[str, Any], data: CheckpointData) -> None:
    for key in saved.keys() & links.keys():
        link = links[key]
        for name, state in saved[key].items():
            if state is not None:
                is_tuple, keys = state
                arrays = nests.map_leaves(data.arrays.__getitem__, keys)
                nest = nests.map_leaves(chainer.Variable, send(arrays, link.device))
                setattr(link, name, tuple(nest) if is_tuple else nest)
            elif set(map(type, nests.leaves(getattr(link, name, None)))) == {chainer.Variable}:
                setattr(link, name, None)


def _load(entries: Mapping[str, Array]) -> Any:
    """A nest that was stored as JSON, with its arrays beside it. None if there is none."""
    if "values" not in entries:
        return None
    return _decode(json.loads(entries["values"].tobytes()), entries)


def _decode(encoded: Any, entries: Mapping[str, Array]) -> Any:
    """A list stands for itself. Anything else that JSON lacks is ``{kind: contents}``."""
    if isinstance(encoded, list):
        return [_decode(item, entries) for item in encoded]
    if not isinstance(encoded, dict):
        return encoded
    ((kind, contents),) = encoded.items()
    if kind == "array":
        return entries[f"array{contents}"]
    if kind in ("scalar", "array0"):
        array = numpy.ndarray((), contents[0], bytearray.fromhex(contents[1]))
        return array[()] if kind == "scalar" else array
    decoded = _decode(contents, entries)
    if kind == "gpu":
        number, array = decoded
        has_gpu = chainer.backends.cuda.available
        return chainer.backends.cuda.to_gpu(array, number) if has_gpu else array
    return {"tuple": tuple, "dict": dict, "variable": chainer.Variable}[kind](decoded)


def _fill(target: Any, saved: Any, filled: set[int]) -> Any:
    """Puts `saved` into `target` where it fits, since the script may hold on to any part of it."""
    if id(target) in filled:  # It stands in several places, as in `[numpy.zeros(3)] * 2`.
        return saved
    if isinstance(target, dict) and isinstance(saved, dict):
        items = {key: _fill(target.get(key), value, filled) for key, value in saved.items()}
        set_contents(target, Kind.DICT, items)
    elif isinstance(target, list) and isinstance(saved, list):
        start = [_fill(old, new, filled) for old, new in zip(target, saved)]
        target[:] = start + saved[len(start) :]
    elif _fits(target, saved):
        target[...] = saved
    else:
        return saved
    filled.add(id(target))
    return target


def _fits(target: Any, saved: Any) -> bool:
    """A number is replaced and not filled, since several names may share the first one."""
    is_array = isinstance(target, chainer.get_array_types()) and type(saved) is type(target)
    if not (is_array and target.ndim and getattr(target.flags, "writeable", True)):
        return False
    return (target.shape, target.dtype) == (saved.shape, saved.dtype)
