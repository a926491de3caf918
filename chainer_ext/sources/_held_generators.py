"""Finds a random generator that a dataset holds. We cannot seed it, so its draws would repeat."""

from __future__ import annotations

import random

import numpy

from chainer_ext.core import checks, objects, seeding

#: Modules whose objects hold a generator only to draw names for files and the like.
_PLUMBING = ("multiprocessing", "tempfile", "threading", "logging", "concurrent")
_GENERATORS = (numpy.random.RandomState, numpy.random.Generator, random.Random)


def warn_of_held_generator(**roots: object) -> None:
    for name, root in roots.items():
        for found in objects.find(root, _is_generator, _may_hold):
            return checks.warn(
                f"{name}{found.path} is a random generator that the iterator cannot seed, so its "
                "draws repeat in each worker and after a resume: draw from "
                "chainer_ext.current_rng() instead"
            )


def holds_generator(dataset: object) -> bool:
    return bool(objects.find(dataset, _is_generator, _may_hold))


def _is_generator(value: object) -> bool:
    kind = type(value)
    if value is seeding.NUMPY_GLOBAL or value is seeding.PYTHON_GLOBAL:
        return False
    is_torchs = (kind.__module__, kind.__name__) == ("torch._C", "Generator")
    return is_torchs or (issubclass(kind, _GENERATORS) and kind is not random.SystemRandom)


def _may_hold(value: object) -> bool:
    return str(type(value).__module__).partition(".")[0] not in _PLUMBING
