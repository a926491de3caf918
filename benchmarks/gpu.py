"""Batches on the GPU: gathered from resident columns, and sent from the host."""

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


def compare(title, steps, count, goals):
    synchronize = chainer.backends.cuda.Device(0).synchronize
    seconds = {name: [] for name in steps}
    for _ in range(6):
        for name, step in steps.items():
            began = time.perf_counter()
            for _ in range(count):
                step()
            synchronize()
            seconds[name].append(time.perf_counter() - began)
    for ours, other, goal in goals:
        ratios = numpy.divide(seconds[other], seconds[ours])[1:]  # The first round warms up.
        spread = f"{min(ratios):.2f}-{max(ratios):.2f}"
        print(f"{title}, {ours} over {other}: {median(ratios):.2f} ({spread}), target {goal}")


def resident():
    cupy = chainer.backends.cuda.cupy
    x, t = cupy.ones((60_000, 784), "f"), cupy.zeros(60_000, "i")
    dataset = chainer.datasets.TupleDataset(x, t)
    indices = map(cupy.asarray, index_batches(dataset, WORKLOADS["arrays"], True))
    stock, step2 = chainer.iterators.SerialIterator(dataset, 128), Serial(dataset, 128)
    step3 = Serial(dataset, 128, converter=chainer_ext.concat_examples)
    steps = {
        "the bare gather": lambda: (x[(rows := next(indices))], t[rows]),
        "stock": lambda: stock_converter(stock.next(), 0),
        "step 2": lambda: chainer_ext.concat_examples(step2.next(), 0),
        "step 3": lambda: chainer_ext.concat_examples(step3.next(), 0),
    }
    goals = [("step 3", "the bare gather", 0.8), ("step 3", "stock", 10), ("step 2", "stock", 1)]
    compare("resident columns", steps, 300, goals)


def from_host():
    options = {"n_processes": 8, "start_method": "spawn"}
    with chainer_ext.ToggleableShufflingMultiprocessIterator(Large(), 32, **options) as iterator:
        steps = {
            "stock's converter": lambda: stock_converter(iterator.next(), 0),
            "our converter": lambda: chainer_ext.concat_examples(iterator.next(), 0),
        }
        compare("host batches", steps, 50, [("our converter", "stock's converter", 2)])


if __name__ == "__main__":
    try:
        chainer_ext.concat_examples([0], 0)
    except RuntimeError as error:
        sys.exit(str(error))
    resident()
    from_host()
