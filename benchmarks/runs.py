"""Seconds for an epoch of whole runs: with an Evaluator, a log and saves, and default threads.

Each run is a process of its own, since BLAS reads OMP_NUM_THREADS as it loads. The ways take turns.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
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
    """Prints the mean seconds of the second and third epoch, and for "swapped" the report."""
    train, test, optimizer = build(name, data, folder)
    module = chainer.iterators if way == "Chainer" else chainer_ext
    options = dict(WORKERS.get(kind, {}))
    if way == "advised":
        options["converter"] = chainer_ext.concat_examples
    make = getattr(module, kind)
    updater = chainer.training.StandardUpdater(make(train, RUNS[name], **options), optimizer)
    trainer = chainer.training.Trainer(updater, (3, "epoch"), str(Path(folder, "out")))
    batches = make(test, RUNS[name], repeat=False, shuffle=False, **options)
    trainer.extend(extensions.Evaluator(batches, optimizer.target))
    trainer.extend(extensions.LogReport())
    trainer.extend(extensions.snapshot(), trigger=(1, "epoch"))
    ends = []
    trainer.extend(lambda _: ends.append(time.perf_counter()), "clock", (1, "epoch"), -999)
    report = chainer_ext.LoaderReport()
    if way == "reported":
        trainer.extend(report)
    trainer.run()
    print((ends[-1] - ends[0]) / 2)
    print(report)


def measure(name, way, kind, data, threads=None):
    env = {key: value for key, value in os.environ.items() if key != "OMP_NUM_THREADS"}
    if threads:
        env["OMP_NUM_THREADS"] = threads
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, "--data", data, "--run", name, way, kind, folder]
        seconds, _, report = subprocess.check_output(command, env=env, text=True).partition("\n")
    return float(seconds), report


def advised(name, data):
    """The class and OMP_NUM_THREADS that a user arrives at by the report, and by `tune`."""
    kind = "SerialIterator"
    if "tune" in measure(name, "reported", kind, data)[1]:
        with tempfile.TemporaryDirectory() as folder:
            train = build(name, data, folder)[0]
            tuning = chainer_ext.tune(train, RUNS[name], converter=chainer_ext.concat_examples)
        kind = tuning.best.func.__name__
    threads = re.search(r"OMP_NUM_THREADS=(\d+)", measure(name, "reported", kind, data)[1])
    return kind, threads and threads[1]


def row(name, data, rounds):
    entrants = [(way, kind, None) for way in ("Chainer", "swapped") for kind in CLASSES]
    entrants.append(("advised", *advised(name, data)))
    times = {entrant: [] for entrant in entrants}
    for _ in range(rounds):
        for way, kind, threads in entrants:
            times[way, kind, threads].append(measure(name, way, kind, data, threads)[0])
    cells = []
    for way in ("Chainer", "swapped", "advised"):
        best = min((x for x in entrants if x[0] == way), key=lambda x: median(times[x]))
        setting = best[1].removesuffix("Iterator") + (
            f", OMP_NUM_THREADS={best[2]}" * bool(best[2])
        )
        cells.append(f"{median(times[best]):.2f} s, {setting}")
    return f"| {name} | {' | '.join(cells)} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--rounds", type=int, default=3)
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
