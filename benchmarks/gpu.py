"""Batches on the GPU: gathered from resident columns, and sent from the host.

With ``--small`` it only shows that it runs.
"""

import sys
import time
from statistics import median

import chainer
import numpy
from contenders import index_batches
from workloads import WORKLOADS, Large

import chainer_ext

Serial = chainer_ext.ToggleableShufflingSerialIterator
stock_converter = chainer.dataset.concat_examples
IS_SMALL = "--small" in sys.argv


def compare(title, steps, count, goals):
    synchronize = chainer.backends.cuda.Device(0).synchronize
    seconds = {name: [] for name in steps}
    for _ in range(6):
        for name, step in steps.items():
            began = time.perf_counter()
            for _ in range(1 if IS_SMALL else count):
                step()
            synchronize()
            seconds[name].append(time.perf_counter() - began)
    for ours, other, goal in goals:
        ratios = numpy.divide(seconds[other], seconds[ours])[1:]  # The first round warms up.
        spread = f"{min(ratios):.2f}-{max(ratios):.2f}"
        print(f"{title}, {ours} over {other}: {median(ratios):.2f} ({spread}), target {goal}")


def resident():
    cupy = chainer.backends.cuda.cupy
    size = 600 if IS_SMALL else 60_000
    x, t = cupy.ones((size, 784), "f"), cupy.zeros(size, "i")
    dataset = chainer.datasets.TupleDataset(x, t)
    indices = map(cupy.asarray, index_batches(dataset, WORKLOADS["arrays"], True))
    stock, plain = chainer.iterators.SerialIterator(dataset, 128), Serial(dataset, 128)
    converting = Serial(dataset, 128, converter=chainer_ext.concat_examples)
    steps = {
        "the bare gather": lambda: (x[(rows := next(indices))], t[rows]),
        "Chainer": lambda: stock_converter(stock.next(), 0),
        "converter on the updater": lambda: chainer_ext.concat_examples(plain.next(), 0),
        "converter on the iterator": lambda: chainer_ext.concat_examples(converting.next(), 0),
    }
    goals = [
        ("converter on the iterator", "the bare gather", 0.8),
        ("converter on the iterator", "Chainer", 10),
        ("converter on the updater", "Chainer", 1),
    ]
    compare("resident columns", steps, 300, goals)


def from_host():
    cupy = chainer.backends.cuda.cupy
    options = {"n_processes": 1 if IS_SMALL else 8, "start_method": "spawn"}
    with chainer_ext.ToggleableShufflingMultiprocessIterator(
        Large(), 2 if IS_SMALL else 32, **options
    ) as iterator:
        steps = {
            "Chainer's converter": lambda: stock_converter(iterator.next(), 0),
            "cupy.asarray": lambda: list(
                map(cupy.asarray, chainer_ext.concat_examples(iterator.next()))
            ),
            "our converter": lambda: chainer_ext.concat_examples(iterator.next(), 0),
        }
        compare(
            "host batches",
            steps,
            50,
            [("our converter", "Chainer's converter", 2), ("our converter", "cupy.asarray", 1)],
        )


if __name__ == "__main__":
    try:
        chainer_ext.concat_examples([0], 0)
    except RuntimeError as error:
        sys.exit(str(error))
    resident()
    from_host()
