"""What a dataset and a converter hold that loading must know of. One walk finds it all."""

from __future__ import annotations

import io
import operator
import socket
import types
from collections.abc import Iterator
from typing import Any

from chainer_ext.data.epochs import BOOKKEEPING, EpochDataset, Prepared, is_lasting_part
from chainer_ext.user_code import inspection, randomness
from chainer_ext.user_code.inspection import Found, Imprint

_FILES = (io.TextIOWrapper, io.BufferedReader, io.BufferedRandom, io.FileIO)
_PLAIN = frozenset({dict, list, tuple, *inspection.IMMUTABLE})
#: An array counts for an edit if it has at most so many bytes in all, or so many for each example.
_SMALL_ARRAY = 4 << 20
_LABEL_BYTES = 16
#: Without workers, an edit matters only if it brings new generators or datasets, which lie near.
_NEAR_ITEMS = 100


class HeldObjects:
    """The `roots` are named as the user knows them, for messages.

    Attributes:
        generators: The random generators.
        epoch_datasets: The `EpochDataset`s.
        streams: The paths of unfinished Python generators and iterators.
        sockets: The connections.
        files: The file objects.
        has_polars: Whether there is an object of Polars, or code that uses it.
    """

    def __init__(self, **roots: object) -> None:
        self._roots = {name: root for name, root in roots.items() if root is not None}
        self.generators = randomness.HeldGenerators()
        self.look_again()

    def look_again(self) -> bool:
        """Returns whether there are new random generators."""
        found: list[Found] = []
        visited: list[object] = []
        for name, root in self._roots.items():
            walk = inspection.Walk(root, _is_wanted, _may_hold)
            known = {id(each.value) for each in found}
            for each in [*walk.found, *_in_epoch_states(walk.visited)]:
                if id(each.value) not in known:
                    known.add(id(each.value))
                    found.append(each._replace(path=name + each.path))
            visited += walk.visited

        def of_kind(kind: type | tuple[type, ...]) -> list[Any]:
            return [each.value for each in found if issubclass(type(each.value), kind)]

        self.epoch_datasets: list[EpochDataset] = of_kind(EpochDataset)
        # An epoch's state comes and goes. It is not watched, which would also keep it in memory.
        stores = {id(dataset._prepared) for dataset in self.epoch_datasets}
        self._visited = [x for x in visited if type(x) is not Prepared and id(x) not in stores]
        self.sockets: list[socket.socket] = of_kind(socket.socket)
        self.files: list[io.IOBase] = of_kind(_FILES)
        self.streams = [x.path for x in found if _is_stream(x.value) and not x.is_in_library]
        self.has_polars = any(_is_polars(each.value) for each in found)
        return self.generators.update(x for x in found if randomness.is_generator(x.value))

    def watch(self, original: object, n_examples: int | None) -> None:
        """Has `is_edited` compare with the present state.

        Args:
            original: What the user gave, if the dataset is only a view of that.
            n_examples: The dataset's length if it is loaded ahead, so that values count too.
        """
        self._watched = original, n_examples
        visited = self._visited
        if original is not self._roots["dataset"]:
            visited = [*inspection.Walk(original, lambda _: False, _is_wrapper).visited, *visited]
        if n_examples is None:
            self._imprint = Imprint(visited, _may_hold, BOOKKEEPING, -1, _NEAR_ITEMS)
        else:
            most_bytes = max(_SMALL_ARRAY, _LABEL_BYTES * n_examples)
            self._imprint = Imprint(visited, _may_hold, BOOKKEEPING, most_bytes, None)

    def accept_edits(self) -> None:
        """For a caller that is about to restart its workers anyway."""
        self.look_again()
        self.watch(*self._watched)

    def is_edited(self) -> bool:
        """Never so with a stream, which would lose what has been loaded ahead."""
        return not self.streams and self._imprint.is_outdated()


def _in_epoch_states(visited: list[object]) -> Iterator[Found]:
    """What they hold, but for random generators, which `EpochDataset.epoch_state` seeds itself."""
    for value in visited:
        if type(value) is Prepared:
            for each in inspection.find(value.state, _is_wanted, _may_hold):
                if not randomness.is_generator(each.value):
                    yield each._replace(path="'s epoch_state" + each.path)


def _is_wrapper(value: object) -> bool:
    return type(value) in _PLAIN or inspection.package_of(value) == "chainer"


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
        return value.gi_frame is not None  # One that has ended is only left over.
    is_pythons = kind.__module__ in ("builtins", "itertools", "_csv")
    return is_pythons and issubclass(kind, Iterator) and operator.length_hint(value, 1) > 0


def _is_polars(value: object) -> bool:
    if type(value) is types.ModuleType:
        return value.__name__ == "polars"
    return inspection.package_of(value) == "polars"
