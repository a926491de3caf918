"""Whole runs, with an Evaluator, a log and saves, as multiples of Chainer's speed.

Each run is a process of its own, since BLAS reads OMP_NUM_THREADS as it loads. They take turns,
an epoch at a time, so that a machine's changing speed hits them alike. Each class, of Chainer's
and of ours, gets the number of BLAS threads with which it was quickest in a trial.
"""

import argparse
import json
import operator
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median, quantiles

import chainer
import chainer.functions as F
import chainer.links as L
import numpy
from chainer.training import extensions
from workloads import WORKLOADS, Augment, Pictures, cropped, fashion_mnist, mlp_optimizer

import chainer_ext

RUNS = {"MLP on arrays": 128, "MLP on augment": 128, "CNN on JPEG files": 32, "records": 64}
CLASSES = ["SerialIterator", "MultithreadIterator", "MultiprocessIterator"]
WORKERS = {"MultithreadIterator": {"n_threads": 2}, "MultiprocessIterator": {"n_processes": 2}}


def cnn_optimizer():
    layers = chainer.Sequential(
        lambda x: x / 255,
        L.Convolution2D(3, 8, 8, stride=8),
        F.relu,
        L.Convolution2D(8, 16, 4, stride=4),
        F.relu,
        L.Linear(None, 10),
    )
    loss = lambda y, t: F.softmax_cross_entropy(y, t % 10)  # noqa: E731
    return chainer.optimizers.MomentumSGD().setup(L.Classifier(layers, loss))


class Records(chainer.dataset.DatasetMixin):
    """Stored JSON records, of 20 ids, a label and five small dicts each."""

    def __init__(self, length):
        ids = numpy.random.RandomState(0).randint(5000, size=(length, 20)).tolist()
        spans = [{"start": n, "end": n + 2, "kind": "word"} for n in range(5)]
        lines = (json.dumps({"ids": x, "label": x[0] % 10, "spans": spans}) for x in ids)
        self.records = [json.loads(line) for line in lines]

    def __len__(self):
        return len(self.records)

    def get_example(self, i):
        return self.records[i]


def convert_records(batch, device=None):
    ids = numpy.array([record["ids"] for record in batch], "i")
    return ids, numpy.array([record["label"] for record in batch], "i")


def records_optimizer():
    layers = chainer.Sequential(
        L.EmbedID(5000, 32),
        lambda vectors: F.mean(vectors, axis=1),
        L.Linear(32, 100),
        F.relu,
        L.Linear(100, 10),
    )
    return chainer.optimizers.Adam().setup(L.Classifier(layers))


def build(name, data, folder):
    """The training set, the test set and the optimizer."""
    if name == "records":
        return Records(10000), Records(1000), records_optimizer()
    images, labels = fashion_mnist(data)
    if name == "CNN on JPEG files":
        train, test = (cropped(Pictures(images, size, folder)) for size in (1600, 160))
        return train, test, cnn_optimizer()
    make = WORKLOADS["arrays"].build if name == "MLP on arrays" else Augment
    return make(images, labels), make(images[:10000], labels[:10000]), mlp_optimizer()


def run(name, way, kind, data, folder):
    """Trains an epoch for each line of its input, and prints the seconds."""
    train, test, optimizer = build(name, data, folder)
    options = dict(WORKERS.get(kind, {}))
    converter = convert_records if name == "records" else chainer.dataset.concat_examples
    if way == "converter":
        options["converter"] = converter
        converter = chainer_ext.concat_examples
    make = getattr(chainer.iterators if way == "Chainer" else chainer_ext, kind)
    train_batches = make(train, RUNS[name], **options)
    updater = chainer.training.StandardUpdater(train_batches, optimizer, converter)
    trainer = chainer.training.Trainer(updater, None, str(Path(folder, "out")))
    test_batches = make(test, RUNS[name], repeat=False, shuffle=False, **options)
    trainer.extend(extensions.Evaluator(test_batches, optimizer.target, converter))
    trainer.extend(extensions.LogReport())
    if way == "Chainer":
        trainer.extend(extensions.snapshot(), trigger=(1, "epoch"))
    else:
        trainer.extend(chainer_ext.Checkpoint())
    began = None

    # In the first iteration of each epoch, when the save and the look for edits are behind it.
    def take_turns(trainer):
        nonlocal began
        if began is not None:
            print(time.perf_counter() - began, flush=True)
        if not sys.stdin.readline():
            sys.exit()
        began = time.perf_counter()

    def is_first_of_epoch(trainer):
        iteration, length = trainer.updater.iteration, len(train)
        return (iteration - 1) * RUNS[name] % length < RUNS[name]

    trainer.extend(take_turns, trigger=is_first_of_epoch)
    trainer.run()


@contextmanager
def started(name, data, way, kind, threads):
    """Gives a function that trains one more epoch, and returns the seconds."""

    def epoch():
        time.sleep(0.1)  # The BLAS threads of the last turn spin for a while.
        print(file=process.stdin, flush=True)
        return float(process.stdout.readline())

    env = {**os.environ, "OMP_NUM_THREADS": str(threads)}
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, "--data", data, "--run", name, way, kind, folder]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, env=env, text=True, **pipes) as process:
            epoch()  # To warm up.
            yield epoch


def take_rounds(epochs, rounds):
    times = {entrant: [] for entrant in epochs}
    for _ in range(rounds):
        for entrant, epoch in epochs.items():
            times[entrant].append(epoch())
    return times


def row(name, data, rounds):
    entrants = [(way, kind) for way in ("Chainer", "swapped", "converter") for kind in CLASSES]
    entrants.remove(("converter", "MultithreadIterator"))
    with ExitStack() as stack:
        epochs, threads = {}, {}
        for entrant in entrants:
            counts = {1, os.cpu_count()}
            trial = {n: stack.enter_context(started(name, data, *entrant, n)) for n in counts}
            trial_times = take_rounds(trial, 2)
            threads[entrant] = min(trial, key=lambda n: min(trial_times[n]))
            epochs[entrant] = trial[threads[entrant]]
        times = take_rounds(epochs, rounds)

    def cell(stock, ours):
        def shown(way, kind):
            words = [kind.removesuffix("Iterator"), *(["converter"] if way == "converter" else [])]
            seconds, count = median(times[way, kind]), threads[way, kind]
            return f"{seconds:.2f} s ({', '.join(words)}, {count} BLAS)"

        low, middle, high = quantiles(map(operator.truediv, times[stock], times[ours]))
        return f"**{middle:.2f}** ({low:.2f}-{high:.2f}): {shown(*ours)} for {shown(*stock)}"

    ranking = sorted(entrants, key=lambda entrant: median(times[entrant]))
    cells = [cell(("Chainer", kind), ("swapped", kind)) for kind in (CLASSES[0], CLASSES[2])]
    best_stock = next(entrant for entrant in ranking if entrant[0] == "Chainer")
    cells.append(cell(best_stock, next(each for each in ranking if each[0] != "Chainer")))
    return f"| {name} | {' | '.join(cells)} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--rounds", type=int, default=25)
    parser.add_argument("--run", nargs=4, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.run:
        run(*args.run[:3], args.data, args.run[3])
    else:
        print("| Run | Serial for serial | Processes for processes | Best for best |")
        print("|---|---|---|---|")
        for name in args.runs:
            print(row(name, args.data, args.rounds), flush=True)
