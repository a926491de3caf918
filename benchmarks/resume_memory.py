"""The peak memory of a run with 1 GB of weights, of its resume, and of loading its weights.

Each is a process of its own. It needs about 6 GB of memory and 4 GB of disk.
"""

import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import chainer
import numpy

import chainer_ext

WIDTH, LAYERS = 4096, 16


def network():
    return chainer.Sequential(
        *[chainer.links.Linear(WIDTH, WIDTH, initialW=0) for _ in range(LAYERS)]
    )


def train(folder, iterations):
    rows = chainer.datasets.TupleDataset(numpy.ones((4, WIDTH), "f"), numpy.zeros(4, "i"))
    optimizer = chainer.optimizers.MomentumSGD().setup(chainer.links.Classifier(network()))
    updater = chainer.training.StandardUpdater(chainer_ext.SerialIterator(rows, 2), optimizer)
    trainer = chainer.training.Trainer(updater, (iterations, "iteration"), folder)
    trainer.extend(chainer_ext.Checkpoint((9, "iteration"), keep=1))
    trainer.run()


STEPS = {
    "the run": lambda folder: train(folder, 2),
    "its resume": lambda folder: train(folder, 4),
    "load_npz": lambda folder: chainer.serializers.load_npz(
        Path(folder, "checkpoint-iter4.npz"), network(), "updater/model:main/predictor/"
    ),
    "load_weights": lambda folder: chainer_ext.load_weights(
        folder, network(), name="main/predictor"
    ),
}

if __name__ == "__main__" and sys.argv[1:]:
    STEPS[sys.argv[1]](sys.argv[2])
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20)
elif __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=".") as folder:
        peaks = {
            step: float(subprocess.check_output([sys.executable, __file__, step, folder]))
            for step in STEPS
        }
    for ours, other in ("its resume", "the run"), ("load_weights", "load_npz"):
        print(f"{ours}: {peaks[ours]:.2f} GiB, {peaks[ours] / peaks[other]:.2f} times {other}")
