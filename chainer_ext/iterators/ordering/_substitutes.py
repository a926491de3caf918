"""Which examples stand in for one that fails."""

from __future__ import annotations

import math

import numpy

from chainer_ext.loading import Span
from chainer_ext.user_code import randomness

_GOLDEN = (math.sqrt(5) - 1) / 2


def with_substitutes(span: Span, count: int) -> Span:
    """Adds the first `count` substitutes of each example. `most_substitutes` cover the epoch.

    They come from the epoch's order, so an example of weight 0 is never one. In a batch that a
    sampler has cut, the other members come first, which keeps it within a budget of tokens.
    """
    plan = span.plan
    assert plan is not None
    offsets, size = numpy.arange(len(span.indices))[:, None], plan.size
    mates = min(len(offsets) - 1, count) if plan.cuts is not None else 0
    stride = max(int(size * _GOLDEN), 1)
    while math.gcd(stride, size) != 1:
        stride += 1
    # Multiplying and shifting hashes all positions at once.
    mixed = (offsets + span.position).astype(numpy.uint64)
    mixed += numpy.uint64(randomness.number("spares", *span.key))  # The word is part of the stream.
    for factor in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        mixed *= numpy.uint64(factor)
        mixed ^= mixed >> numpy.uint64(31)
    first = (mixed % numpy.uint64(size)).astype(numpy.intp)
    others = plan.at((first + stride * numpy.arange(count - mates)) % size)
    beside = span.indices[(offsets + numpy.arange(1, mates + 1)) % len(offsets)]
    return span._replace(substitutes=numpy.concatenate([beside, others], axis=1))


def most_substitutes(span: Span) -> int:
    assert span.plan is not None
    return span.plan.size + len(span.indices)
