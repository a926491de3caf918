"""What a bootstrap draws: rows or whole groups, in strata."""

from __future__ import annotations

import numpy

from chainer_ext import messages
from chainer_ext.data.columns import Labels
from chainer_ext.protocols import Indices

_CHUNK = 8192  # Rows whose temporaries stay in the processor's cache.
_ONE = numpy.uint64(1)


class Units:
    """Each row is a unit.

    Attributes:
        count: How many units there are.
        strata: The number of each unit's stratum, or None.
    """

    def __init__(self, length: int, strata: Labels | None) -> None:
        self.length = self.count = length
        self.strata = None if strata is None else strata.numbers()
        self.n_strata = 1 if strata is None else len(strata.names)

    def rows(self, units: Indices) -> Indices:
        return units

    def sizes(self, units: Indices) -> Indices:
        return numpy.ones(len(units), numpy.intp)

    def holding(self, rows: Indices) -> Indices:
        """The units that consist of these distinct rows."""
        return rows

    def tally(self, units: Indices | None = None) -> Indices:
        """How many of these units, or of all, each stratum has."""
        if self.strata is None:
            return numpy.array([self.count if units is None else len(units)], numpy.intp)
        strata = self.strata if units is None else self.strata[units]
        parts = numpy.array_split(strata, len(strata) // 2**20 + 1)
        return numpy.stack([numpy.bincount(part, minlength=self.n_strata) for part in parts]).sum(0)  # type: ignore[no-any-return]

    def permuted(self, bits: numpy.random.PCG64, held_out: Indices) -> Indices:
        """The units that are not held out, stratum by stratum, and in random order within each.

        They are sorted by random keys, which NumPy 2 does several times faster than a shuffle. A
        unit's number is the low bits of its key, so that one array is all the memory it takes.
        """
        width = numpy.uint64(self.count.bit_length())
        top = numpy.uint64((self.n_strata - 1).bit_length())
        keys = numpy.empty(self.count, numpy.uint64)
        for start in range(0, self.count, _CHUNK):
            chunk = slice(start, min(start + _CHUNK, self.count))
            units = numpy.arange(start, chunk.stop, dtype=numpy.uint64)
            if self.strata is not None:
                units |= self.strata[chunk].astype(numpy.uint64) << (numpy.uint64(63) - top)
            random = bits.random_raw(len(units)) >> (width + top + _ONE)
            numpy.bitwise_or(random << width, units, out=keys[chunk])
        keys[held_out] |= numpy.uint64(1 << 63)
        keys.sort()
        keys &= (_ONE << width) - _ONE
        return keys.view(numpy.int64)[: self.count - len(held_out)]

    def hold_out(self, size: int, bits: numpy.random.PCG64) -> Indices:
        """Random units with `size` rows in all, and each stratum's share of those."""
        order, counts = self.permuted(bits, numpy.empty(0, numpy.intp)), self.tally()
        quotas = shares(counts, size, self.length, self.length // 2)
        return order[runs(counts.cumsum() - counts, quotas)]


class Groups(Units):
    """Each group is a unit."""

    def __init__(self, groups: Labels, strata: Labels | None) -> None:
        super().__init__(len(groups), strata)
        self.count, self._names = len(groups.names), groups.names
        width = self.length.bit_length()
        members = numpy.empty(self.length, numpy.int64)
        of_rows, self.strata = self.strata, None
        for chunk, numbers in groups.chunks():
            # The group's number in the high bits and the row in the low, so one sort orders both.
            members[chunk] = numbers << width | numpy.arange(*chunk.indices(self.length))
        members.sort()
        self._bounds = members.searchsorted(
            numpy.arange(self.count + 1, dtype=numpy.int64) << width
        )
        members &= (1 << width) - 1
        self._members = members
        if of_rows is not None:
            self.strata = of_rows[members[self._bounds[:-1]]]
            for chunk, numbers in groups.chunks():
                mixed = numbers[self.strata[numbers] != of_rows[chunk]]
                self._refuse(mixed, "lies in several strata")

    def _refuse(self, groups: Indices, problem: str) -> None:
        if len(groups):
            name = self._names.item(groups[0])
            raise ValueError(f"groups are drawn whole, but group {messages.brief(name)} {problem}")

    def rows(self, units: Indices) -> Indices:
        return self._members[runs(self._bounds[units], self.sizes(units))]

    def sizes(self, units: Indices) -> Indices:
        return self._bounds[units + 1] - self._bounds[units]

    def holding(self, rows: Indices) -> Indices:
        is_given = numpy.zeros(self.length, bool)
        is_given[rows] = True
        is_given, starts = is_given[self._members], self._bounds[:-1]
        some, every = (join.reduceat(is_given, starts) for join in (numpy.maximum, numpy.minimum))
        self._refuse(numpy.flatnonzero(some != every), "is only partly in validation_rows")
        return numpy.flatnonzero(every)

    def hold_out(self, size: int, bits: numpy.random.PCG64) -> Indices:
        """Groups are added for as long as that brings a stratum closer to its share of `size`.

        What a stratum has too few or too many is carried over to the next, in a random order.
        """
        order, counts = self.permuted(bits, numpy.empty(0, numpy.intp)), self.tally()
        strata = numpy.split(order, counts.cumsum()[:-1])
        chosen = []
        owed = 0.0
        for number in numpy.argsort(bits.random_raw(len(strata))):
            units = strata[number]
            sizes = self.sizes(units)
            owed += size * sizes.sum() / self.length
            is_chosen = sizes.cumsum() - sizes / 2 <= owed
            chosen.append(units[is_chosen])
            owed -= sizes[is_chosen].sum()
        found = numpy.concatenate(chosen)
        return found if len(found) else order[:1]


def shares(counts: Indices, part: int, whole: int, offset: int) -> Indices:
    """``counts * part / whole`` in whole numbers. A random `offset` below `whole` has no bias."""
    bounds: Indices = (counts.cumsum() * part + offset) // whole
    return numpy.diff(bounds, prepend=0)


def runs(starts: Indices, lengths: Indices) -> Indices:
    """The ranges that begin at `starts`, end to end."""
    places: Indices = numpy.repeat(starts - lengths.cumsum() + lengths, lengths)
    places += numpy.arange(len(places))
    return places
