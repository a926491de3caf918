"""One holder's changes, which are saved and restored whole or not at all."""

from __future__ import annotations

import math
import time
from collections.abc import Container
from itertools import islice
from typing import Any, NamedTuple

import chainer

from chainer_ext.training.checkpoint._matching import Identity
from chainer_ext.training.checkpoint.attributes import _plain
from chainer_ext.training.checkpoint.attributes._baseline import (
    UNKNOWN,
    Baseline,
    Change,
    Node,
    step_to,
)
from chainer_ext.training.checkpoint.attributes._plain import Kind
from chainer_ext.training.checkpoint.attributes._reader import Reader
from chainer_ext.training.checkpoint.attributes._records import (
    SMALL,
    Arrays,
    Record,
    Shared,
    StoredArrays,
)
from chainer_ext.training.checkpoint.attributes._writer import Problem, Writer
from chainer_ext.user_code import inspection, randomness

#: If more bytes of a dataset have changed, they are taken for a cache.
_MOST_OF_DATASET = 16 << 20
#: Of a stop trigger, so many nodes are copied in each iteration.
_MOST_FROZEN = 32
_CLOCKS = (time.perf_counter, time.monotonic)


class Declared(NamedTuple):
    """Plain data that the user has named in ``extra``."""

    value: Any


def declare(name: str, value: Any) -> object:
    """What saves a value in ``extra``: something with a ``serialize`` method, or a `Declared`."""
    is_global = value is randomness.NUMPY_GLOBAL or value is randomness.PYTHON_GLOBAL
    kind = _plain.kind_of(value, inspection.package_of(value))
    if is_global or kind is Kind.GENERATOR:
        return randomness.SavedGenerator(value)
    has_method = hasattr(type(value), "serialize") or "serialize" in getattr(value, "__dict__", ())
    if has_method and not isinstance(value, type):
        return value
    is_writable = getattr(getattr(value, "flags", None), "writeable", True)
    if kind in (None, Kind.TUPLE) or (kind is Kind.ARRAY and not is_writable):
        raise TypeError(
            f"extra[{name!r}] is a {type(value).__name__}, which cannot be loaded in place. It "
            "must be a container, an array that can be written, a random generator, an object of "
            "your own, or have a serialize method. Keep a single number in a dict"
        )
    # An error comes now, and not at the first save. An object may well keep a function or a file.
    items = value.values() if kind is Kind.DICT else value if kind is Kind.ITEMS else ()
    for item in inspection.nests.leaves(list(items)):
        if not _plain.is_plain(item, inspection.package_of(item)):
            raise TypeError(
                f"extra[{name!r}] holds a {type(item).__name__}, which a checkpoint cannot store. "
                "An object with a serialize method needs a name of its own"
            )
    return Declared(value)


class Holder(NamedTuple):
    identity: Identity
    value: Any

    @property
    def is_declared(self) -> bool:
        return self.identity.role == "declared"

    @property
    def kind(self) -> Kind | None:
        """None for a dataset that is no plain data, such as a frame."""
        if self.identity.role in ("declared", "datasets"):
            return _plain.kind_of(self.value, inspection.package_of(self.value))
        return Kind.OBJECT


class Saved(NamedTuple):
    """What a checkpoint has of one holder."""

    records: dict[str, Record]
    has_batches: bool = False
    #: Why the records are missing, if they are.
    problem: Problem | None = None
    #: Whether the holder has changes that are plain data, and so are missed if it starts afresh.
    has_data: bool = False


class Watch:
    """Follows one holder from the start of a run. `elsewhere` is as for `Baseline`."""

    def __init__(self, holder: Holder, elsewhere: Container[int]) -> None:
        assert holder.kind is not None
        self.holder = holder
        self.baseline = Baseline(holder.value, holder.kind, elsewhere)
        self._began = {clock: clock() for clock in _CLOCKS}
        self._began_at = time.time()
        #: The keys that a resume has restored, by path. They stay the run's, and not the script's.
        self._restored: dict[str, Container[object]] = {}
        self._frozen: dict[int, Any] = {}
        #: The dicts and objects as they were when the run was interrupted in this process.
        self._at_end: dict[str, dict[Any, Any]] | None = None

    def freeze(self) -> None:
        """Makes the next save store the present state, of a holder that is small."""
        self._frozen = {}
        for _, value, kind, _ in islice(self.baseline.walk(_MOST_FROZEN), _MOST_FROZEN):
            if kind is Kind.ARRAY and value.nbytes < SMALL:
                self._frozen[id(value)] = value.copy()
            elif kind not in (None, Kind.ARRAY, Kind.WEIGHTS):
                self._frozen[id(value)] = _plain.contents_of(value, kind)

    def end(self) -> None:
        """The run is over, but may go on in this process."""
        self._at_end = {
            path: _plain.contents_of(node.value, node.kind)
            for path, node in self.baseline.nodes.items()
            if isinstance(node.first, dict)
        }

    def save(self, shared: Shared, arrays: Arrays) -> Saved | None:
        """None if the run has changed nothing."""
        try:
            changes = self._changes()
            return self._write(changes, shared, arrays) if changes else None
        except RuntimeError as error:  # It is nested too deeply, or a thread changes it.
            return Saved({}, problem=Problem(f"it cannot be read ({error})"), has_data=True)

    def _changes(self) -> list[Change]:
        known = self._all_plain_keys() if self.holder.is_declared else self._restored
        changes = list(self.baseline.changes(self._frozen, known))
        link = self.holder.value
        if self.holder.identity.role == "links" and not hasattr(link, "reset_state"):
            values = inspection.nests.leaves([change.values for change in changes])
            if all(x is None or type(x) is chainer.Variable for x in values):
                return []  # It has only kept its activations.
        return changes

    def _all_plain_keys(self) -> dict[str, Container[object]]:
        """Of a declared holder all is saved, but for the functions and files of the script."""
        package = self.baseline.package
        known: dict[str, Container[object]] = {}
        for path, (value, kind, first) in self.baseline.nodes.items():
            if isinstance(first, dict):
                items = _plain.contents_of(value, kind).items()
                known[path] = {key for key, item in items if _plain.is_plain(item, package)}
            elif kind is not Kind.TUPLE:
                known[path] = ()
        return known

    def _write(self, changes: list[Change], shared: Shared, arrays: Arrays) -> Saved:
        identity = self.holder.identity
        most_bytes = _MOST_OF_DATASET if identity.role == "datasets" else math.inf
        writer = Writer(self.baseline, shared, self._frozen, identity.key, arrays, most_bytes)
        has_data = False
        for change in changes:
            writer.write(change)
            has_data |= change.keys is None
            for key in change.keys or ():
                value = change.contents[key]
                if not self.holder.is_declared and self._is_clock_reading(value):
                    path = f"{change.path}/{step_to(key, 0)}".lstrip("/")
                    writer.refuse(path, "holds a reading of the clock")
                elif value is not None and not _is_activation(value, self.holder.value):
                    has_data |= _plain.is_plain(value, self.baseline.package)
        if writer.problems:
            worst = max(writer.problems, key=lambda problem: problem.is_swap)
            return Saved({}, problem=worst, has_data=has_data)
        return Saved(writer.records, writer.has_batches, has_data=has_data)

    def _is_clock_reading(self, value: object) -> bool:
        """A resumed job must count its time limit from its own start."""
        if type(value) is not float:
            return False
        if self._began_at <= value <= time.time():
            return True
        # The other clocks give numbers as small as a loss, so they count only if it calls them.
        clocks = [clock for clock in _CLOCKS if self._began[clock] <= value <= clock()]
        if not clocks:
            return False
        is_clock = lambda found: any(found is clock for clock in clocks)  # noqa: E731
        return bool(inspection.find(type(self.holder.value), is_clock, callable))

    def restore(self, records: dict[str, Record], shared: Shared, arrays: StoredArrays) -> None:
        """Raises ``ValueError``, and changes nothing, if the records do not fit the script."""
        nodes = self.baseline.nodes
        existing = dict(self.baseline.by_path)
        checker = Reader(records, existing, shared, arrays, self.baseline.package)
        for path, record in records.items():
            if not path.startswith("#") and not self._fits(nodes.get(path), record, checker):
                if not (self.holder.is_declared and path):
                    raise ValueError(f"{path or 'it'} has another shape in the script")
                existing.pop(path, None)  # All of it is saved, so it can be made anew.
        reader = Reader(records, existing, shared, arrays, self.baseline.package)
        in_place = {path: record for path, record in records.items() if path in existing}

        new_contents = {}
        if self._at_end is not None:  # What the run has changed since the save goes back too.
            new_contents = {path: node.first for path, node in nodes.items() if node.is_open}
        for path, record in in_place.items():
            if record.kind not in (Kind.ARRAY, Kind.WEIGHTS):
                first = nodes[path].first
                new_contents[path] = reader.contents(record, first if type(first) is dict else {})

        # Nothing has been changed so far. Arrays are read only now, one at a time.
        for path, contents in new_contents.items():
            if nodes[path].kind is not Kind.TUPLE:
                self._set(path, contents)
        for path, record in in_place.items():
            if record.kind == Kind.ARRAY:
                _plain.set_contents(nodes[path].value, Kind.ARRAY, reader.contents(record, {}))
            elif record.kind == Kind.WEIGHTS:
                reader.load_weights(nodes[path].value, record)
        self._restored = {path: _saved_keys(record, reader) for path, record in in_place.items()}
        self._frozen, self._at_end = {}, None

    def start_afresh(self) -> None:
        """In place of `restore`. If the run goes on in this process, the holder stays as it is."""
        self._frozen, self._at_end = {}, None

    def _fits(self, node: Node | None, record: Record, reader: Reader) -> bool:
        if node is None or node.kind != record.kind:
            return False
        if node.kind is Kind.ARRAY:
            is_writable = getattr(node.value.flags, "writeable", True)
            form = node.value.shape, node.value.dtype
            return is_writable and form == StoredArrays.form(record.contents)
        if node.kind is Kind.WEIGHTS:
            return reader.misfit_of_weights(node.value, record) is None
        # A count may go with the length of a list, as it does with the shape of an array.
        is_resized = isinstance(node.first, list) and record.detail not in (None, len(node.first))
        return self.holder.is_declared or not is_resized

    def _set(self, path: str, contents: Any) -> None:
        value, kind, _ = self.baseline.nodes[path]
        if isinstance(contents, dict):
            now = _plain.contents_of(value, kind)
            contents = {k: now.get(k) if x is UNKNOWN else x for k, x in contents.items()}
            if self._at_end is not None and path in self._at_end:
                # What the user has assigned since the interruption stays.
                then = self._at_end[path]
                contents.update({k: x for k, x in now.items() if x is not then.get(k, UNKNOWN)})
        elif any(item is UNKNOWN for item in contents):
            return
        _plain.set_contents(value, kind, contents)


def _is_activation(value: object, holder: object) -> bool:
    is_layer = isinstance(holder, chainer.Link) and not hasattr(holder, "reset_state")
    return is_layer and type(value) is chainer.Variable


def _saved_keys(record: Record, reader: Reader) -> set[object]:
    if record.kind not in (Kind.DICT, Kind.OBJECT):
        return set()
    return {reader.decode(item[0]) for item in record.contents if len(item) > 1}
