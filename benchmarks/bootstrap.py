"""BootstrapDataset over 10 million rows: memory beyond the data, and speed against bare gathers."""

import time
import tracemalloc
from statistics import median

import numpy

from chainer_ext import BootstrapDataset, ToggleableShufflingSerialIterator, unwrap_batch

ROWS, VIRTUAL, REAL, BATCHES = 10_000_000, 100_000, 10_000, 500


def serve(features, labels, epochs=1, **options):
    """Everything from construction to the last batch, each epoch's permutation included."""
    dataset = BootstrapDataset(features, labels, BATCHES, VIRTUAL, REAL, **options)
    iterator = ToggleableShufflingSerialIterator(dataset, 1)
    for _ in range(epochs * BATCHES):
        unwrap_batch(iterator.next())


def seconds(function):
    began = time.perf_counter()
    function()
    return time.perf_counter() - began


def main():
    generator = numpy.random.default_rng(0)
    features = generator.random((ROWS, 8), numpy.float32)
    labels = generator.integers(10, size=ROWS, dtype=numpy.int32)

    tracemalloc.start()
    serve(features, labels, epochs=3, validation_size=VIRTUAL)
    print(f"peak beyond the data: {tracemalloc.get_traced_memory()[1] / 1e6:.0f} MB, target 120")
    tracemalloc.stop()

    dataset = BootstrapDataset(features, labels, BATCHES, VIRTUAL, REAL)
    ready = [dataset.indices(i) for i in range(BATCHES)]
    gathers = {
        "column[indices]": lambda: all(len((features[i], labels[i])) for i in ready),
        "column.take(indices)": lambda: all(
            len((features.take(i, 0), labels.take(i))) for i in ready
        ),
    }
    ratios = {name: [] for name in gathers}
    for _ in range(5):
        ours = seconds(lambda: serve(features, labels))
        for name, gather in gathers.items():
            ratios[name].append(seconds(gather) / ours)
    print(f"an epoch takes {ours:.2f} s")
    for name, values in ratios.items():
        spread = f"{min(values):.2f}-{max(values):.2f}"
        print(f"speed over {name}: {median(values):.2f} ({spread}), target 0.8")


if __name__ == "__main__":
    main()
