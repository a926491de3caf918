"""What a dataset and a converter hold that loading must know of. One walk finds it all."""

from __future__ import annotations

import io
import operator
import socket
import types
from collections.abc import Iterator
from typing import Any

from chainer_ext.data.batches import is_gpu_array
from chainer_ext.data.epochs import BOOKKEEPING, EpochDataset, Prepared, is_lasting_part
from chainer_ext.user_code import inspection, randomness
from chainer_ext.user_code.inspection import Found
from chainer_ext.user_code.randomness import HeldGenerators

_FILES = (io.TextIOWrapper, io.BufferedReader, io.BufferedRandom, io.FileIO)
_PLAIN = frozenset({dict, list, tuple, *inspection.IMMUTABLE})


class HeldObjects:
    """The `roots` are named as the user knows them, for messages.

    Attributes:
        generators: The random generators.
        epoch_datasets: The `EpochDataset`s.
        streams: The paths of unfinished Python generators, and of iterators with items left.
        sockets: The connections. Datagrams are whole, so workers can share a socket for those.
        files: The file objects.
        has_polars: Whether there is an object of Polars, or code that uses it.
    """

    def __init__(self, known: HeldGenerators | None = None, **roots: object) -> None:
        """Generators that are `known` from an earlier look keep their keys."""
        self._roots = {name: root for name, root in roots.items() if root is not None}
        self.generators = HeldGenerators() if known is None else known.copy()
        self.look_again()

    def look_again(self) -> bool:
        """Returns whether there are new random generators."""
        found: list[Found] = []
        for name, root in self._roots.items():
            walk = inspection.Walk(root, _is_wanted, _may_hold)
            known = {id(each.value) for each in found}
            for each in [*walk.found, *_in_epoch_states(walk.visited)]:
                if id(each.value) not in known:
                    known.add(id(each.value))
                    found.append(each._replace(path=name + each.path))

        def of_kind(kind: type | tuple[type, ...]) -> list[Any]:
            return [each.value for each in found if issubclass(type(each.value), kind)]

        self.epoch_datasets: list[EpochDataset] = of_kind(EpochDataset)
        self.sockets = [x for x in of_kind(socket.socket) if x.type == socket.SOCK_STREAM]
        self.files: list[io.IOBase] = of_kind(_FILES)
        self.streams = [x.path for x in found if _is_stream(x.value) and not x.is_in_library]
        self.has_polars = any(_is_polars(each.value) for each in found)
        return self.generators.update(x for x in found if randomness.is_generator(x.value))

    def digest(self, original: object) -> int | None:
        """It changes with an edit. `original` is what the user gave, if the dataset is a view."""
        if self.streams:  # New workers would repeat their values, so we never restart them.
            return 0
        return inspection.digest((original, self._roots.get("converter")), _is_data, BOOKKEEPING)


def _in_epoch_states(visited: list[object]) -> Iterator[Found]:
    """What they hold, but for random generators, which `EpochDataset.epoch_state` seeds itself."""
    for value in visited:
        if type(value) is Prepared:
            for each in inspection.find(value.state, _is_wanted, _may_hold):
                if not randomness.is_generator(each.value):
                    yield each._replace(path="'s epoch_state" + each.path)


def _is_data(value: object) -> bool:
    """An open file changes as it is read, which is no edit. Workers cannot read from a GPU."""
    return not (issubclass(type(value), _FILES) or is_gpu_array(value)) and _may_hold(value)


def _is_wanted(value: object) -> bool:
    kind = type(value)
    if kind in _PLAIN:
        return False
    if issubclass(kind, (EpochDataset, socket.socket, *_FILES)):
        return True
    return randomness.is_generator(value) or _is_stream(value) or _is_polars(value)


def _may_hold(value: object) -> bool:
    if type(value) in _PLAIN:
        return True
    is_find = randomness.is_generator(value) or _is_polars(value)
    return not is_find and is_lasting_part(value)


def _is_stream(value: Any) -> bool:
    kind = type(value)
    if kind is types.GeneratorType:
        return value.gi_frame is not None  # It has not ended.
    is_pythons = kind.__module__ in ("builtins", "itertools")
    return is_pythons and issubclass(kind, Iterator) and operator.length_hint(value) > 0


def _is_polars(value: object) -> bool:
    if type(value) is types.ModuleType:
        return value.__name__ == "polars"
    return inspection.package_of(value) == "polars"
