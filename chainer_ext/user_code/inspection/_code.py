"""What a function refers to, read from its closure and its bytecode."""

from __future__ import annotations

import dis
import functools
import types
from collections.abc import Iterator
from contextlib import suppress
from typing import Any


def captured(function: types.FunctionType) -> Iterator[tuple[str, object]]:
    """The variables of its closure and its default values, by name."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with suppress(ValueError):  # The cell is empty.
            yield name, cell.cell_contents
    for number, value in enumerate(function.__defaults__ or ()):
        yield f"defaults[{number}]", value
    yield from (function.__kwdefaults__ or {}).items()


def loaded_globals(function: types.FunctionType) -> Iterator[tuple[str, object]]:
    """The globals that it loads. For ``module.name``, both the module and that attribute."""
    for names in _dotted_names(function.__code__):
        namespace: Any = function.__globals__
        for length, name in enumerate(names, 1):
            if name not in namespace:
                break
            value = namespace[name]
            yield ".".join(names[:length]), value
            if not issubclass(type(value), types.ModuleType):
                break
            namespace = object.__getattribute__(value, "__dict__")


@functools.lru_cache(maxsize=4096)
def _dotted_names(code: types.CodeType) -> list[tuple[str, ...]]:
    """The globals that the code loads. ``co_names`` would list the ``rng`` of ``self.rng`` too."""
    found: list[list[str]] = []
    is_in_name = False
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            found.append([instruction.argval])
            is_in_name = True
        elif is_in_name and instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            found[-1].append(instruction.argval)
        elif instruction.opname != "EXTENDED_ARG":
            is_in_name = False
    names = [tuple(each) for each in found]
    for constant in code.co_consts:  # Lambdas, comprehensions and inner functions.
        if isinstance(constant, types.CodeType):
            names += _dotted_names(constant)
    return list(dict.fromkeys(names))
