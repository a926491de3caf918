"""The generators that a dataset or a converter holds. They are treated as the global ones are."""

from __future__ import annotations

import json
import random
import zlib
from collections.abc import Iterable
from typing import Any

import numpy

from chainer_ext import checks
from chainer_ext.user_code.inspection import Found
from chainer_ext.user_code.randomness import _keys, _libraries
from chainer_ext.user_code.randomness._globals import NUMPY_GLOBAL, PYTHON_GLOBAL, bit_generator

_KINDS = (
    numpy.random.RandomState,
    numpy.random.Generator,
    numpy.random.BitGenerator,
    random.Random,
)


def is_generator(value: object) -> bool:
    """Whether this is a random generator that we can seed, and is not one of the global ones."""
    kind = type(value)
    if issubclass(kind, _KINDS):
        is_global = value is NUMPY_GLOBAL or value is PYTHON_GLOBAL or value is bit_generator()
        return not is_global and not issubclass(kind, random.SystemRandom)
    if kind.__name__ == "Generator" and kind.__module__ == "torch._C":
        return value is not _libraries.imported()[0].default_generator
    return is_cupys(value)


def is_cupys(generator: object) -> bool:
    """Such a generator can be seeded, but its state cannot be read."""
    kind = type(generator)
    return kind.__name__ == "RandomState" and kind.__module__.startswith("cupy.")


def _bits_of(generator: Any) -> Any:
    return getattr(generator, "bit_generator", generator)


def get_state(generator: Any) -> Any:
    if isinstance(generator, numpy.random.RandomState):
        return generator.get_state(legacy=False)
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, _KINDS):
        return _bits_of(generator).state
    return None if is_cupys(generator) else generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        version, words, spare = state  # JSON has turned its tuples into lists.
        generator.setstate((version, tuple(words), spare))
    elif isinstance(generator, (numpy.random.Generator, numpy.random.BitGenerator)):
        _bits_of(generator).state = state
    elif not is_cupys(generator):
        generator.set_state(state)


def state_as_text(generator: Any) -> str:
    return json.dumps(get_state(generator), default=lambda array: array.tolist())


def _seed(generator: Any, number: int) -> None:
    if isinstance(generator, numpy.random.RandomState):
        source: Any = generator._bit_generator
        if type(source) is numpy.random.MT19937:
            generator.seed([number & 0xFFFFFFFF, number >> 32])
        else:
            generator.set_state({**type(source)(number).state, "has_gauss": 0, "gauss": 0.0})
    elif isinstance(generator, (numpy.random.Generator, numpy.random.BitGenerator)):
        source = _bits_of(generator)
        source.state = type(source)(number).state
    elif hasattr(generator, "manual_seed"):
        generator.manual_seed(number)
    else:
        generator.seed(number)


class HeldGenerators:
    """Each generator has a key, which comes from the path by which it was found.

    Generators in equal states share one, so that a picture and its mask get the same draws.
    """

    def __init__(self, found: Iterable[Found] = ()) -> None:
        self._keyed: list[tuple[Any, int]] = []
        self.update(found)

    def __len__(self) -> int:
        return len(self._keyed)

    def update(self, found: Iterable[Found]) -> bool:
        """Takes these in place of the present ones. Returns whether any is new."""
        found = list(found)
        if len(found) > checks.MAX_GENERATORS:
            raise ValueError(
                f"the dataset holds {len(found):,} random generators, such as {found[-1].path}, "
                f"but at most {checks.MAX_GENERATORS:,} can be seeded for each batch: draw from "
                "chainer_ext.current_rng(), which is a generator for each example"
            )
        known = {id(generator): key for generator, key in self._keyed}
        by_state: dict[object, int] = {}
        keyed = []
        for path, generator, *_ in found:
            key = known.get(id(generator))
            if key is None:
                state = id(generator) if is_cupys(generator) else state_as_text(generator)
                key = by_state.setdefault(state, zlib.crc32(ascii(path).encode()))
            keyed.append((generator, key))
        self._keyed = keyed
        return bool(by_state)

    def seed(self, purpose: str, numbers: tuple[int, ...]) -> None:
        for generator, key in self._keyed:
            _seed(generator, _keys.number(f"held {purpose}", key, *numbers))

    def save(self) -> list[tuple[Any, Any]]:
        return [(generator, get_state(generator)) for generator, _ in self._keyed]

    @staticmethod
    def restore(saved: list[tuple[Any, Any]]) -> None:
        for generator, state in saved:
            set_state(generator, state)
