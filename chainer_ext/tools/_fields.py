"""What `describe` notes of each value, and what the values of one field add up to."""

from __future__ import annotations

import functools
import math
from array import array
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy

from chainer_ext.core import Array, Example, Indices, nests
from chainer_ext.tools._common import to_host

_MOST_LABELS = 1000
MOST_FIELDS = 32  # A longer tuple, list or row of a frame holds data, and not fields.
_dtype_name = functools.lru_cache(str)


class Value(NamedTuple):
    name: str
    #: Its type, its dtype and its shape. For text and lists, the shape is their length.
    form: tuple[str, str, tuple[int, ...]]
    #: Of its finite numbers: the least, the greatest, their sum and their count.
    numbers: tuple[float, float, float, int] = (math.inf, -math.inf, 0.0, 0)
    flaw: str = ""
    label: int | str | None = None
    picture: Array | None = None


def values_of(example: Example, name: str, keeps_picture: bool) -> Iterator[Value]:
    if _has_fields(example, is_whole_example=not name):
        for key, item in example.items() if isinstance(example, dict) else enumerate(example):
            yield from values_of(item, f"{name}[{key!r}]", keeps_picture)
    else:
        yield _value(name or "example", to_host(example), keeps_picture)


def _has_fields(value: Example, is_whole_example: bool) -> bool:
    """A list is one value, unless it is the whole example and neither numbers nor words."""
    if isinstance(value, list) and is_whole_example and len(value) <= MOST_FIELDS:
        return not (nests.is_number_list(value) or all(isinstance(x, str) for x in value))
    return isinstance(value, dict) or (isinstance(value, tuple) and len(value) <= MOST_FIELDS)


def _value(name: str, value: Example, keeps_picture: bool) -> Value:
    kind = "ndarray" if isinstance(value, numpy.ndarray) else type(value).__name__
    if isinstance(value, (str, bytes)):
        word = value if isinstance(value, str) and len(value) < 40 else None
        return Value(name, (kind, "", (len(value),)), label=word)
    if isinstance(value, numpy.generic) and value.dtype.kind in "iuf" and math.isfinite(value):
        # A table has millions of these, and the way below takes ten times as long.
        number = float(value) if value.dtype.kind == "f" else int(value)
        whole, numbers = number if isinstance(number, int) else None, (number, number, number, 1)
        return Value(name, ("scalar", _dtype_name(value.dtype), ()), numbers, label=whole)
    is_sequence = isinstance(value, (list, tuple))
    try:
        if is_sequence and not nests.is_number_list(list(value)):  # Its numbers, however nested.
            data = numpy.concatenate([numpy.ravel(to_host(x)) for x in nests.leaves(value)])
        else:
            data = numpy.asarray(value)
    except Exception:
        data = numpy.asarray(None)
    dtype = (
        _dtype_name(data.dtype) if hasattr(value, "dtype") and data.dtype.kind not in "SU" else ""
    )
    kind = "scalar" if isinstance(value, numpy.generic) else kind
    form = kind, dtype, (len(value),) if is_sequence else data.shape
    if data.dtype.kind not in "biuf" or not data.size:
        is_flawed = data.dtype.kind in "cO" and any(
            isinstance(x, (float, complex)) and not numpy.isfinite(x) for x in data.flat
        )
        return Value(name, form, flaw="a NaN or an infinity" * is_flawed)
    low, high, flaw, finite = data.min(), data.max(), "", data
    if not (math.isfinite(low) and math.isfinite(high)):
        flaw, finite = "a NaN" if math.isnan(low) else "an infinity", data[numpy.isfinite(data)]
        low, high = finite.min(initial=math.inf), finite.max(initial=-math.inf)
    numbers = low.item(), high.item(), float(finite.sum(dtype=float)), finite.size
    label = int(data) if not data.ndim and data.dtype.kind != "f" else None
    return Value(name, form, numbers, flaw, label, _picture(data) if keeps_picture else None)


def _picture(data: Array) -> Array | None:
    """A small copy with its channels last, if this looks like a picture."""
    if data.ndim == 3 and data.shape[0] in (1, 3, 4):
        data = data.transpose(1, 2, 0)
    side = math.isqrt(data.size)
    if data.ndim == 1 and side in (28, 32, 64) and side * side == data.size:  # As MNIST is served.
        data = data.reshape(side, side)
    if data.ndim < 2 or data.shape[2:] not in ((), (1,), (3,), (4,)) or min(data.shape[:2]) < 8:
        return None
    step = max(data.shape) // 256 + 1
    return data[::step, ::step].astype(numpy.float32)


class Field:
    """What the values of one field add up to. It keeps three numbers for each example."""

    def __init__(self, name: str) -> None:
        self.name = name
        #: The rows of the examples that have this field, and the number of each one's form.
        self.rows, self._codes = array("q"), array("q")
        self._forms: dict[tuple[str, str, tuple[int, ...]], int] = {}
        self._flaws: list[tuple[int, str]] = []
        self._low, self._high, self._sum, self._count = Value._field_defaults["numbers"]
        self.labels: Counter[int | str | None] = Counter()
        self.means = array("d")
        self.pictures: dict[int, Array] = {}

    def add(self, row: int, value: Value) -> None:
        self.rows.append(row)
        self._codes.append(self._forms.setdefault(value.form, len(self._forms)))
        low, high, total, count = value.numbers
        self._low, self._high = min(self._low, low), max(self._high, high)
        self._sum, self._count = self._sum + total, self._count + count
        if count:
            self.means.append(total / count)
        if value.flaw:
            self._flaws.append((row, f"{self.name} holds {value.flaw}"))
        if len(self.labels) <= _MOST_LABELS:
            self.labels[value.label] += 1
        if value.picture is not None:
            self.pictures[row] = value.picture

    def _tally(self) -> tuple[tuple[str, str, int], Counter[tuple[int, ...]]]:
        """The commonest type, dtype and number of axes, and how often each shape has those."""
        counts = dict(zip(self._forms, numpy.bincount(self._codes).tolist()))
        kinds: Counter[tuple[str, str, int]] = Counter()
        for (kind, dtype, shape), count in counts.items():
            kinds[kind, dtype, len(shape)] += count
        usual = kinds.most_common(1)[0][0]
        return usual, Counter({x[2]: n for x, n in counts.items() if (*x[:2], len(x[2])) == usual})

    @property
    def shapes(self) -> Counter[tuple[int, ...]]:
        return self._tally()[1]

    @property
    def has_one_shape(self) -> bool:
        """Whether 99% agree, so that the others are problems."""
        counts = self.shapes.values()
        return max(counts) >= 0.99 * sum(counts)

    @property
    def has_labels(self) -> bool:
        """Whether it holds a few integers or words, each of which comes several times."""
        half = len(self.rows) / 2
        return len(self.labels) <= min(_MOST_LABELS, half) and self.labels[None] < half

    def problems(self, read: Indices) -> Iterator[tuple[int, str]]:
        """The row of each odd example among those that were `read`, and what is odd."""
        if 2 * len(self.rows) < len(read):
            yield from ((row, f"has {self.name}, which most lack") for row in self.rows)
            return
        for row in numpy.setdiff1d(read, self.rows).tolist():
            yield row, f"lacks {self.name}"
        yield from self._flaws
        usual, shapes = self._tally()
        (shape, count), reasons = shapes.most_common(1)[0], {}
        is_fixed = self.has_one_shape and usual[0] not in ("str", "bytes")
        for code, form in enumerate(self._forms):
            if form[:2] != usual[:2]:
                theirs, most = (" of ".join(filter(None, each[:2])) for each in (form, usual))
                reasons[code] = f"{self.name} is {theirs}, where most are {most}"
            elif len(form[2]) != usual[2] or (is_fixed and form[2] != shape):
                reasons[code] = f"{self.name} has shape {form[2]}, where {count:,} have {shape}"
        for row, code in zip(self.rows, self._codes):
            if code in reasons:
                yield row, reasons[code]

    def cells(self) -> tuple[str, ...]:
        (kind, dtype, _), shapes = self._tally()
        axes = [f"{min(x)}-{max(x)}" if min(x) < max(x) else str(x[0]) for x in zip(*shapes)]
        span = mean = ""
        if self._count:
            low, high = (
                f"{x:.4g}" if isinstance(x, float) else f"{x:d}" for x in (self._low, self._high)
            )
            span, mean = f"{low} to {high}", f"{self._sum / self._count:.4g}"
        elif self.has_labels:
            span = f"{len(self.labels.keys() - {None})} values"
        return self.name, kind, dtype, f"({', '.join(axes)})", span, mean
