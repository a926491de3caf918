"""What the values of one field add up to, for `describe`."""

from __future__ import annotations

from array import array
from collections import Counter
from collections.abc import Iterator

import numpy

from chainer_ext.protocols import Array, Indices
from chainer_ext.tools._values import Form, Value

_MOST_LABELS = 1000
_PERCENTILES = (5, 50, 95, 99)
_FLOAT: Form = ("float", "", ())
_INT: Form = ("int", "", ())


class Tally:
    """What the values of one field add up to. It keeps three numbers for each example."""

    def __init__(self, name: str) -> None:
        self.name = name
        #: The rows of the examples that have this field, and the number of each one's form.
        self.rows, self._codes = array("q"), array("q")
        self._forms: dict[Form, int] = {}
        self._flaws: list[tuple[int, str]] = []
        self._low, self._high, self._sum, self._count = Value._field_defaults["numbers"]
        self.labels: Counter[int | str | None] = Counter()
        self.means = array("d")
        self.pictures: dict[int, Array] = {}
        self._is_sequence = False
        #: By the number of channels, what `Value.channels` add up to.
        self._channels: dict[int, Array] = {}

    def add(self, row: int, value: Value) -> None:
        self.rows.append(row)
        self._codes.append(self._forms.setdefault(value.form, len(self._forms)))
        low, high, total, count = value.numbers
        self._low = min(self._low, low)
        self._high = max(self._high, high)
        self._sum += total
        self._count += count
        if count:
            self.means.append(total / count)
        if value.flaw:
            self._flaws.append((row, f"{self.name} holds {value.flaw}"))
        if len(self.labels) <= _MOST_LABELS:
            self.labels[value.label] += 1
        self._is_sequence |= value.is_sequence
        if value.channels is not None:
            number = value.channels.shape[1]
            self._channels[number] = self._channels.get(number, 0) + value.channels
        if value.thumbnail is not None:
            self.pictures[row] = value.thumbnail

    def _usual(self) -> tuple[tuple[str, str, int], Counter[tuple[int, ...]]]:
        """The commonest type, dtype and number of axes, and how often each shape has those."""
        counts = dict(zip(self._forms, numpy.bincount(self._codes).tolist()))
        if _FLOAT in counts:  # JSON has one kind of number.
            counts[_FLOAT] += counts.pop(_INT, 0)
        kinds: Counter[tuple[str, str, int]] = Counter()
        for (kind, dtype, shape), count in counts.items():
            kinds[kind, dtype, len(shape)] += count
        usual = kinds.most_common(1)[0][0]
        return usual, Counter({x[2]: n for x, n in counts.items() if (*x[:2], len(x[2])) == usual})

    @property
    def shapes(self) -> Counter[tuple[int, ...]]:
        return self._usual()[1]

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
        usual, shapes = self._usual()
        shape, count = shapes.most_common(1)[0]
        is_fixed = self.has_one_shape and not self._is_sequence
        reasons = {}
        for code, form in enumerate(self._forms):
            form = _FLOAT if form == _INT and _FLOAT in self._forms else form
            if form[:2] != usual[:2]:
                theirs, most = (" of ".join(filter(None, each[:2])) for each in (form, usual))
                reasons[code] = f"{self.name} is {theirs}, where most are {most}"
            elif len(form[2]) != usual[2] or (is_fixed and form[2] != shape):
                reasons[code] = f"{self.name} has shape {form[2]}, where {count:,} have {shape}"
        for row, code in zip(self.rows, self._codes):
            if code in reasons:
                yield row, reasons[code]

    def lengths(self) -> tuple[Array, Array]:
        """The sizes along the axis that varies most, and how often each comes."""
        shapes = self.shapes
        sizes = numpy.array(list(shapes))
        return sizes[:, numpy.ptp(sizes, 0).argmax()], numpy.array(list(shapes.values()))

    def remarks(self) -> Iterator[str]:
        if len(self.shapes) > 1 and not self.has_labels:
            lengths, counts = self.lengths()
            order = lengths.argsort()
            percents = 100 * counts[order].cumsum() / counts.sum()
            found = lengths[order][percents.searchsorted(_PERCENTILES)]
            listed = ", ".join(f"{share}% up to {n:,}" for share, n in zip(_PERCENTILES, found))
            yield f"Lengths of {self.name}: {listed}"
        if self._channels and (self.has_one_shape or len(next(iter(self.shapes))) == 3):
            count, total, squares = max(self._channels.values(), key=lambda sums: sums[0, 0])
            mean = total / count
            deviation = numpy.sqrt((squares / count - mean**2).clip(0))
            yield f"Channels of {self.name}: mean {_listed(mean)}, deviation {_listed(deviation)}"

    def cells(self) -> tuple[str, ...]:
        (kind, dtype, _), shapes = self._usual()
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


def _listed(numbers: Array) -> str:
    return f"[{', '.join(f'{number:.4g}' for number in numbers)}]"
