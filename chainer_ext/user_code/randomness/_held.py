"""The generators that a dataset or a converter holds.

The trainer's process leaves them alone, and snapshots save their states. A worker has a copy, which
would repeat the draws of the other workers' copies. So it is seeded for each batch, with a key that
was taken once from the original's state. That way the seed which the script gave it still counts.
"""

from __future__ import annotations

import json
import random
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy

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
    torch = _libraries.imported()[0]
    if torch is not None and kind is torch.Generator:
        return value is not torch.default_generator
    return is_cupys(value)


def is_cupys(generator: object) -> bool:
    """Such a generator can be seeded, but its state cannot be read."""
    return type(generator) is getattr(sys.modules.get("cupy.random"), "RandomState", None)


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
        version, words, cached_normal = state  # JSON has turned its tuples into lists.
        generator.setstate((version, tuple(words), cached_normal))
    elif isinstance(generator, (numpy.random.Generator, numpy.random.BitGenerator)):
        _bits_of(generator).state = state
    elif hasattr(generator, "manual_seed") and isinstance(state, list):  # PyTorch's, from JSON.
        generator.set_state(generator.get_state().new_tensor(state))
    elif not is_cupys(generator):
        generator.set_state(state)


def state_as_text(generator: Any) -> str:
    return json.dumps(get_state(generator), default=lambda array: array.tolist())


def generator_like(cls: Any, state: str) -> Any:
    """A new generator of this class, which can take this result of `state_as_text`."""
    if issubclass(cls, random.Random) or cls.__module__ == "torch._C":
        return cls()
    if not issubclass(cls, _KINDS):
        raise ValueError(f"{cls.__name__} is no random generator")
    bits = getattr(numpy.random, json.loads(state)["bit_generator"])()
    return bits if issubclass(cls, numpy.random.BitGenerator) else cls(bits)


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
    """Generators by the paths that lead to them. A path only names one, in a snapshot or a worker.

    Generators in equal states get one key, so that a picture and its mask get the same draws.
    """

    def __init__(self, found: Iterable[Found] = ()) -> None:
        self._by_path: dict[str, Any] = {}
        self._keys: dict[str, int] = {}
        self.update(found)

    def __len__(self) -> int:
        return len(self._by_path)

    def copy(self) -> HeldGenerators:
        """Not by ``copy.copy``, whose first call on a class can swallow a Ctrl-C."""
        other = HeldGenerators()
        other._by_path, other._keys = dict(self._by_path), dict(self._keys)
        return other

    def __contains__(self, generator: object) -> bool:
        return any(generator is each for each in self._by_path.values())

    def update(self, found: Iterable[Found]) -> bool:
        """Takes these in place of the present ones, which keep their keys. True if any is new."""
        known = {id(each): self._keys.get(path) for path, each in self._by_path.items()}
        by_path: dict[str, Any] = {}
        for path, generator, *_ in found:
            while path in by_path:  # An object and its class may have attributes of one name.
                path += "'"
            by_path[path] = generator
        keys = {path: known.get(id(each)) for path, each in by_path.items()}
        self._by_path = by_path
        self._keys = {path: key for path, key in keys.items() if key is not None}
        return any(id(each) not in known for each in by_path.values())

    def take_keys(self) -> dict[str, int]:
        """Gives each generator that has no key one from its present state. Returns all keys."""
        for path, generator in self._by_path.items():
            if path not in self._keys and not is_cupys(generator):
                self._keys[path] = _keys.number(state_as_text(generator))
        return dict(self._keys)

    def set_keys(self, keys: Mapping[str, int]) -> None:
        self._keys.update({path: keys[path] for path in self._by_path if path in keys})

    def seed(self, purpose: str, numbers: tuple[int, ...]) -> None:
        if len(self._keys) < len(self._by_path):
            self._number_the_rest()
        for path, generator in self._by_path.items():
            _seed(generator, _keys.number(f"held {purpose}", self._keys[path], *numbers))

    def _number_the_rest(self) -> None:
        """Keys new generators by their order, since each process has made its own, in any state."""
        places: dict[object, int] = {}
        for place, (path, generator) in enumerate(self._by_path.items()):
            if path not in self._keys:
                state = id(generator) if is_cupys(generator) else state_as_text(generator)
                self._keys[path] = places.setdefault(state, place)

    def states(self) -> dict[str, str]:
        """By path, as JSON. CuPy's cannot be read."""
        return {path: state_as_text(x) for path, x in self._by_path.items() if not is_cupys(x)}

    def set_states(self, states: Mapping[str, str]) -> None:
        for path in self._by_path.keys() & states.keys():
            with suppress(AttributeError, LookupError, TypeError, ValueError, RuntimeError):
                # It fails if the script now has a generator of another class there.
                set_state(self._by_path[path], json.loads(states[path]))

    def save(self) -> list[tuple[Any, Any]]:
        """Quicker than `states`, for `restore`."""
        return [(generator, get_state(generator)) for generator in self._by_path.values()]

    @staticmethod
    def restore(saved: list[tuple[Any, Any]]) -> None:
        for generator, state in saved:
            set_state(generator, state)
