"""The samplers on 10 million examples, and what a token budget saves in the SortaGrad example."""

import os

os.environ["OMP_NUM_THREADS"] = "1"  # Before NumPy loads.

import sys
import tracemalloc
from functools import partial
from pathlib import Path

import chainer
import numpy
from measure import seconds

from chainer_ext import LengthBatchSampler, SerialIterator, WeightedOrderSampler, concat_examples

sys.path.append(str(Path(__file__).parents[1] / "examples"))
SIZE = 10_000_000


def plan(name, build):
    tracemalloc.start()
    build()
    peak = tracemalloc.get_traced_memory()[1] / SIZE
    tracemalloc.stop()
    print(f"{name}: {seconds(build):.1f} s, target 5; {peak:.0f} bytes an example, target 60")


def unpadded(lengths, batches):
    return sum(lengths[b].sum() for b in batches) / sum(len(b) * lengths[b].max() for b in batches)


def planning():
    generator, rows = numpy.random.default_rng(0), range(SIZE)
    lengths, weights = generator.lognormal(5, 0.6, SIZE).astype(int) + 1, generator.random(SIZE)
    budget = partial(LengthBatchSampler, lengths, 20000)
    plan("lengths, sorted", lambda: SerialIterator(rows, shuffle=False, batch_sampler=budget()))
    plan("lengths, shuffled", lambda: SerialIterator(rows, batch_sampler=budget()))
    for replacement in (True, False):
        sampler = partial(WeightedOrderSampler, weights, replacement=replacement)
        plan(
            f"weights, {replacement=}",
            lambda s=sampler: SerialIterator(rows, 64, order_sampler=s()),
        )
    print(f"log-normal lengths: {unpadded(lengths, budget()(0, True)):.1%} unpadded, target 95%")


def training():
    import sortagrad

    words, _ = sortagrad.load_words(20000)
    lengths = numpy.array(words.lengths)
    sampler = LengthBatchSampler(lengths, 512)
    same_steps = round(len(words) / len(sampler(0, True)))
    ways = {
        "a budget of 512 letters": {"batch_sampler": sampler},
        f"plain shuffling, {same_steps} words a batch": {"batch_size": same_steps},
    }
    for name, options in ways.items():
        indices = SerialIterator(numpy.arange(len(words)), repeat=False, **options)
        times = []
        for _ in range(3):
            iterator = SerialIterator(words, converter=sortagrad.pad, **options)
            optimizer = chainer.optimizers.Adam(2e-3).setup(sortagrad.Pronouncer())
            updater = chainer.training.StandardUpdater(iterator, optimizer, concat_examples)
            times.append(seconds(chainer.training.Trainer(updater, (1, "epoch")).run))
        padding = 1 - unpadded(lengths, list(indices))
        print(f"{name}: {padding:.1%} padding, {numpy.median(times):.1f} s an epoch")


if __name__ == "__main__":
    planning()
    training()
