"""What the tools have in common."""

from __future__ import annotations

import random
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import chainer
import numpy

from chainer_ext.core import Example
from chainer_ext.iterators import make_iterators


def as_dataset(data: Any) -> Any:
    """The dataset that `make_iterators` makes of columns."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* is a (random )?generator")  # The reader will say so.
        return make_iterators(data, None, 1, shuffle=False, seed=0)[0].dataset


def to_host(value: Example) -> Example:
    value = value.array if isinstance(value, chainer.Variable) else value
    return value.get() if isinstance(value, chainer.backends.cuda.ndarray) else value


@contextmanager
def generators_kept() -> Iterator[None]:
    """Restores the global generators, which threads draw from. End the threads in this block."""
    torch: Any = sys.modules.get("torch")
    numpys, pythons = numpy.random.get_state(legacy=False), random.getstate()
    torchs = torch and torch.get_rng_state()
    try:
        yield
    finally:
        numpy.random.set_state(numpys)
        random.setstate(pythons)
        if torch:
            torch.set_rng_state(torchs)
