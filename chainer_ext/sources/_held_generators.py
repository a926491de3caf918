"""Finds a generator that a dataset holds. We cannot seed or rewind it, so its values repeat."""

from __future__ import annotations

import random
import types
from collections.abc import Iterator
from typing import Any

import numpy

from chainer_ext.core import checks, objects, seeding

#: Modules whose objects hold a generator only to draw names for files and the like.
_PLUMBING = ("multiprocessing", "tempfile", "threading", "logging", "concurrent")
_GENERATORS = (numpy.random.RandomState, numpy.random.Generator, random.Random)


def warn_of_held_generator(**roots: object) -> None:
    for name, root in roots.items():
        for found in objects.find(root, _is_generator, _may_hold):
            if isinstance(found.value, Iterator):
                return checks.warn(
                    f"{name}{found.path} is a generator, so its values repeat in each worker and "
                    "after a resume: read it once with chainer_ext.pack()"
                )
            return checks.warn(
                f"{name}{found.path} is a random generator that the iterator cannot seed, so its "
                "draws repeat in each worker and after a resume: draw from "
                "chainer_ext.current_rng() instead"
            )


def holds_generator(dataset: object) -> bool:
    return bool(objects.find(dataset, _is_generator, _may_hold))


def _is_generator(value: Any) -> bool:
    kind = type(value)
    if value is seeding.NUMPY_GLOBAL or value is seeding.PYTHON_GLOBAL:
        return False
    if kind is types.GeneratorType:
        return value.gi_frame is not None  # One that has ended is only left over.
    if kind.__module__ in ("builtins", "itertools"):
        return issubclass(kind, Iterator)
    is_others = str(kind.__module__).startswith(("torch._C", "cupy.random"))
    if is_others and kind.__name__ in ("Generator", "RandomState"):
        return True
    return issubclass(kind, _GENERATORS) and kind is not random.SystemRandom


def _may_hold(value: object) -> bool:
    return str(type(value).__module__).partition(".")[0] not in _PLUMBING
