"""The state of a user's updater, extension or trigger that has no ``serialize`` of its own."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import chainer
import numpy

from chainer_ext.protocols import Serializer
from chainer_ext.serializing import is_loading
from chainer_ext.training.checkpoint import _plain
from chainer_ext.user_code import inspection, randomness

_PYTHONS_NUMBERS = frozenset({int, float})


def lacks_serialize(value: object) -> bool:
    """Whether this is the user's own, and at most inherits one of Chainer's methods."""
    if (
        inspection.is_plumbing(value)
        or isinstance(value, type)
        or "serialize" in _attributes(value)
    ):
        return False
    owners = [base for base in type(value).__mro__ if "serialize" in vars(base)]
    return not owners or inspection.is_plumbing(owners[0])


def held_state(holder: object) -> Iterator[tuple[str, Any]]:
    """The links and random generators in its attributes, also in a list or dict, by their paths."""
    for name, value in _attributes(holder).items():
        items: Any = {None: value}
        if isinstance(value, (list, tuple, dict)):
            items = value if isinstance(value, dict) else dict(enumerate(value))
        for key, item in items.items():
            is_generator = randomness.is_generator(item) and not randomness.is_cupys(item)
            if is_generator or isinstance(item, chainer.Link):
                yield (f"/{name}" if key is None else f"/{name}/{key}"), item


class Numbers:
    """The numbers in an object's attributes that the run has changed, also in a list or dict.

    The others are left to the script, so that an edit counts. So are flags: one that says that
    something has been set up would keep the resumed run from setting it up.
    """

    def __init__(self, holder: object) -> None:
        self.holder = holder
        self._first = self._read()
        self._changed: set[str] = set()
        self._frozen: dict[str, Any] | None = None

    def freeze(self) -> None:
        """Makes the next save store the present values."""
        self._frozen = self._read()

    def _read(self) -> dict[str, Any]:
        attributes = _attributes(self.holder).items()
        return {name: _copied(value) for name, value in attributes if _holds_numbers(value)}

    def serialize(self, serializer: Serializer) -> None:
        if is_loading(serializer):
            self._load(_plain.load(serializer) or {})
            return
        now = self._read() if self._frozen is None else self._frozen
        self._changed |= {name for name in now if not _equal(now[name], self._first.get(name))}
        if changed := {name: now[name] for name in now if name in self._changed}:
            _plain.save(type(self.holder).__name__, changed, serializer)

    def _load(self, saved: dict[str, Any]) -> None:
        # In a second call of run(), what has changed since the save must go back too.
        attributes = _attributes(self.holder)
        undone = {name: _copied(x) for name, x in self._first.items() if name in self._changed}
        for name, value in {**undone, **saved}.items():
            object.__setattr__(self.holder, name, _plain.fill(attributes.get(name), value))
        self._changed = set(saved)
        self._frozen = None


def _attributes(holder: object) -> dict[str, Any]:
    return {k: x for k, x in inspection.attributes_of(holder).items() if not k.startswith("__")}


def _holds_numbers(value: Any) -> bool:
    if isinstance(value, (list, dict)):
        items = value if isinstance(value, list) else value.values()
        are_keys_plain = isinstance(value, list) or all(type(key) in (str, int) for key in value)
        are_pythons = _PYTHONS_NUMBERS.issuperset(map(type, items))
        return are_keys_plain and (are_pythons or all(map(_is_number, items)))
    return value is None or _is_number(value)


def _is_number(value: Any) -> bool:
    if type(value) in _PYTHONS_NUMBERS:
        return True
    array = value.array if type(value) is chainer.Variable else value
    is_array = isinstance(array, (numpy.generic, *chainer.get_array_types()))
    return is_array and array.ndim == 0 and array.dtype.kind in "iuf"


def _copied(value: Any) -> Any:
    return copy.copy(value) if isinstance(value, (list, dict)) else inspection.copy_example(value)


def _equal(one: object, other: object) -> bool:
    """By their text, so that NaN equals itself. NumPy shows a number in full."""
    return one is other or repr(one) == repr(other)
