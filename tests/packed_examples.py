"""The examples in the fixtures of packed folders."""

import numpy

import chainer_ext


def everything(i):
    i = int(i)
    return {
        "tokens": numpy.arange(i % 4, dtype="i4"),
        "frames": numpy.full((1 + i % 3, 2), i, "f2"),
        "image": numpy.full((2, 3), i, "u1").T,
        "numbers": (i, i / 2, i > 3, i * 1j, numpy.int8(i), numpy.array(i / 4)),
        "text": "é\ud800" * (i % 3),
        "bytes": b"\0" * (i % 2),
        7: numpy.full(2, i, "M8[s]"),
        "empty": numpy.zeros((0, 2)),
    }


def picture_and_tokens(i):
    i = int(i)
    return {
        "picture": numpy.full((3, 2 + i % 3, i % 4), i, "u1"),
        "ids": list(range(i % 3)),
        "label": i,
    }


def drawn(i):
    return int(i), numpy.random.rand(2), chainer_ext.current_rng().random()
