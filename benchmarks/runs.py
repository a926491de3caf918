"""Seconds for an epoch of whole runs: with an Evaluator, a log and saves, and default threads.

Each run is a process of its own, since BLAS reads OMP_NUM_THREADS as it loads. They take turns,
an epoch at a time, so that a machine's changing speed hits them alike.
"""

import argparse
import json
import operator
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

import chainer
import chainer.functions as F
import chainer.links as L
from chainer.training import extensions
from workloads import WORKLOADS, Augment, Pictures, cropped, fashion_mnist, mlp_optimizer

import chainer_ext

RUNS = {"MLP on arrays": 128, "MLP on augment": 128, "CNN on JPEG files": 32}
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


def build(name, data, folder):
    """The training set, the test set and the optimizer."""
    images, labels = fashion_mnist(data)
    if name == "CNN on JPEG files":
        train, test = (cropped(Pictures(images, size, folder)) for size in (1600, 160))
        return train, test, cnn_optimizer()
    make = WORKLOADS["arrays"].build if name == "MLP on arrays" else Augment
    return make(images, labels), make(images[:10000], labels[:10000]), mlp_optimizer()


def run(name, way, kind, data, folder):
    """Trains an epoch for each line of its input, and prints the seconds and the report."""
    train, test, optimizer = build(name, data, folder)
    module = chainer.iterators if way == "Chainer" else chainer_ext
    options = dict(WORKERS.get(kind, {}))
    converter = chainer.dataset.concat_examples
    if way == "advised":
        converter = options["converter"] = chainer_ext.concat_examples
    make = getattr(module, kind)
    train_batches = make(train, RUNS[name], **options)
    updater = chainer.training.StandardUpdater(train_batches, optimizer, converter)
    trainer = chainer.training.Trainer(updater, None, str(Path(folder, "out")))
    test_batches = make(test, RUNS[name], repeat=False, shuffle=False, **options)
    trainer.extend(extensions.Evaluator(test_batches, optimizer.target, converter))
    trainer.extend(extensions.LogReport())
    trainer.extend(extensions.snapshot(), trigger=(1, "epoch"))
    report = chainer_ext.LoaderReport()
    if way == "reported":
        trainer.extend(report)
    began = time.perf_counter()

    def take_turns(trainer):
        nonlocal began
        print(json.dumps([time.perf_counter() - began, str(report)]), flush=True)
        if not sys.stdin.readline():
            sys.exit()
        began = time.perf_counter()

    trainer.extend(take_turns, trigger=(1, "epoch"), priority=-999)
    trainer.run()


@contextmanager
def started(name, way, kind, threads, data):
    """Gives a function that trains one more epoch, and the report of the first."""

    def epoch():
        print(file=process.stdin, flush=True)
        return json.loads(process.stdout.readline())[0]

    env = {key: value for key, value in os.environ.items() if key != "OMP_NUM_THREADS"}
    if threads:
        env["OMP_NUM_THREADS"] = threads
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, "--data", data, "--run", name, way, kind, folder]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, env=env, text=True, **pipes) as process:
            yield epoch, json.loads(process.stdout.readline())[1]


def report_on(name, kind, data):
    with started(name, "reported", kind, None, data) as (_, report):
        return report


def advised(name, data):
    """The class and OMP_NUM_THREADS that a user arrives at by the report, and by `tune`."""
    kind = "SerialIterator"
    if "tune" in report_on(name, kind, data):
        with tempfile.TemporaryDirectory() as folder:
            train = build(name, data, folder)[0]
            tuning = chainer_ext.tune(train, RUNS[name], converter=chainer_ext.concat_examples)
        kind = tuning.best.func.__name__
    threads = re.search(r"OMP_NUM_THREADS=(\d+)", report_on(name, kind, data))
    return kind, threads and threads[1]


def row(name, data, rounds):
    entrants = [(way, kind, None) for way in ("Chainer", "swapped") for kind in CLASSES]
    entrants.append(("advised", *advised(name, data)))
    times = {entrant: [] for entrant in entrants}
    with ExitStack() as stack:
        epochs = {x: stack.enter_context(started(name, *x, data))[0] for x in entrants}
        for _ in range(rounds):
            for entrant in entrants:
                time.sleep(0.2)  # The BLAS threads of the last turn spin for a while.
                times[entrant].append(epochs[entrant]())
    cells = []
    for way in ("Chainer", "swapped", "advised"):
        best = min((x for x in entrants if x[0] == way), key=lambda x: median(times[x]))
        _, kind, threads = best
        cell = f"{median(times[best]):.2f} s, {kind.removesuffix('Iterator')}"
        if threads:
            cell += f", OMP_NUM_THREADS={threads}"
        if way == "Chainer":
            baseline = times[best]
        else:
            cell = f"**{median(map(operator.truediv, baseline, times[best])):.2f}**: {cell}"
        cells.append(cell)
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
        print(
            "| Run | Chainer's best | One name swapped | The advice followed |\n|---|---|---|---|"
        )
        for name in args.runs:
            print(row(name, args.data, args.rounds), flush=True)
