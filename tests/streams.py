"""Prints the first values of every random stream as JSON: ``streams.py CLASS``.

Users' seeds depend on these. `test_streams.py` compares them with what the releases gave.
"""

import json
import random
import sys

import chainer
import numpy

import chainer_ext

SEED = 2**63 + 7
ROWS = numpy.arange(60)


def draws(*_):
    return [numpy.random.rand(), random.random(), numpy.random.randint(10**6)]


def sampler(order, position):
    return numpy.roll(numpy.random.permutation(len(order)), random.randrange(9) + position)


class Hooked(chainer_ext.EpochDataset):
    ended = None

    def __len__(self):
        return 3

    def prepare_epoch(self, epoch):
        return draws()

    def on_epoch_end(self):
        super().on_epoch_end()
        self.ended = draws()

    def get_example(self, i):
        return self.rng(i).random(), self.epoch_state, self.ended


class Bulk(chainer.datasets.TransformDataset):
    def __getitems__(self, indices):
        return list(map(draws, indices))


def exercise(iterator):
    """Goes through everything that keys a stream."""
    moves = ["start_shuffle", "start_shuffle", "reset", "stop_shuffle", "start_shuffle", "set"]
    batches = []
    with iterator:
        for move in [*moves, "reset", "reset"]:
            for _ in range(4):
                batch = iterator.next()
                batches.append(batch.arrays if hasattr(batch, "arrays") else list(batch))
            iterator.set_epoch(20) if move == "set" else getattr(iterator, move)()
    return batches


def streams(kind):
    def run(dataset=range(10), size=3, **options):
        return exercise(kind(dataset, size, **{"shuffle": False, "seed": SEED, **options}))

    for last_batch in ("wrap", "short", "drop"):
        yield f"order, {last_batch}", run(last_batch=last_batch, shuffle=True)
    yield "buffer sampler", run(order_sampler=chainer_ext.BufferShuffleOrderSampler(4))
    buckets = chainer_ext.BucketOrderSampler(ROWS[:20] % 7, 3, pool_batches=2)
    yield "bucket sampler", run(range(20), order_sampler=buckets)
    yield "in a sampler", run(order_sampler=sampler)
    yield "in a dataset", run(chainer.datasets.TransformDataset(range(5), draws), 2)
    yield "in __getitems__", run(Bulk(range(5), int), 2)
    yield "in a converter", run(converter=draws)
    hooked = [example for batch in run(Hooked(2, SEED), 2) for example in batch]
    yield from zip(("EpochDataset.rng", "prepare_epoch", "on_epoch_end"), zip(*hooked))
    for scheme in ("blocks", "partition", "replacement"):
        view = chainer_ext.BootstrapDataset(ROWS, ROWS, 3, 6, 2, 9, SEED, scheme=scheme)
        yield f"bootstrap, {scheme}", [batch[0][1] for batch in run(view, 1)]
        yield f"validation rows, {scheme}", [rows for _, rows in view.validation]
        yield f"out of bag, {scheme}", view.out_of_bag()
    numpy.random.seed(0)
    yield "seed=None", [run(seed=None), Hooked().seed]


if __name__ == "__main__":
    found = streams(getattr(chainer_ext, f"ToggleableShuffling{sys.argv[1]}Iterator"))
    lines = [f'"{k}": {json.dumps(v, default=lambda x: x.tolist())}' for k, v in found]
    print("{" + ",\n".join(lines) + "}")
