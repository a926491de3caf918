"""BootstrapDataset over 10 million rows: memory beyond the data, and speed against bare gathers."""

import tracemalloc
from statistics import median

import numpy
from measure import seconds

from chainer_ext import BootstrapDataset, ToggleableShufflingSerialIterator, unwrap_batch

ROWS, VIRTUAL, REAL, BATCHES = 10_000_000, 100_000, 10_000, 500


def serve(features, labels, epochs=1, **options):
    """Everything from construction to the last batch, each epoch's permutation included."""
    dataset = BootstrapDataset(features, labels, BATCHES, VIRTUAL, REAL, **options)
    iterator = ToggleableShufflingSerialIterator(dataset, 1)
    for _ in range(epochs * BATCHES):
        unwrap_batch(iterator.next())


def gather(features, labels, ready):
    for rows in ready:
        features.take(rows, 0), labels.take(rows)


def main():
    generator = numpy.random.default_rng(0)
    features = generator.random((ROWS, 8), numpy.float32)
    labels = generator.integers(10, size=ROWS, dtype=numpy.int32)
    groups = generator.integers(ROWS // 100, size=ROWS, dtype=numpy.int32)
    for name, options, target in (
        ("plain", {}, 0.8),
        ("strata", {"strata": labels}, 0.5),
        ("groups", {"groups": groups}, 0.5),
    ):
        tracemalloc.start()
        serve(features, labels, epochs=2, validation_size=VIRTUAL, **options)
        peak = tracemalloc.get_traced_memory()[1] / 1e6
        tracemalloc.stop()

        dataset = BootstrapDataset(features, labels, BATCHES, VIRTUAL, REAL, **options)
        ready = [dataset.indices(i) for i in range(BATCHES)]
        ratios = [
            seconds(gather, features, labels, ready) / seconds(serve, features, labels, **options)
            for _ in range(3)
        ]
        print(
            f"{name}: {peak:.0f} MB beyond the data, target 120; {median(ratios):.2f} "
            f"({min(ratios):.2f}-{max(ratios):.2f}) of the speed of bare gathers, target {target}"
        )


if __name__ == "__main__":
    main()
