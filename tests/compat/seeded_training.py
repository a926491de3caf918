"""Prints the losses of a seeded run: ``seeded_training.py ITERATIONS SAVE_TO [RESUME_FROM]``."""

import json
import sys

import chainer
import numpy
from chainer.training import extensions

import chainer_ext


class Blobs(chainer_ext.EpochDataset):
    def __len__(self):
        return 50

    def get_example(self, i):
        x = numpy.random.randn(6) + self.rng(i).random(6) + numpy.eye(6)[i % 3] * 3
        return x.astype("f"), numpy.int32(i % 3)


def main(iterations, save_to, resume_from=None):
    numpy.random.seed(0)
    iterator = chainer_ext.ToggleableShufflingMultiprocessIterator(
        Blobs(), 8, shuffle=False, n_processes=2
    )
    links = chainer.links
    layers = links.Linear(6, 8), links.BatchNormalization(8), chainer.functions.tanh
    model = links.Classifier(chainer.Sequential(*layers, links.Linear(8, 3)))
    optimizer = chainer.optimizers.MomentumSGD(0.05).setup(model)
    updater = chainer.training.StandardUpdater(iterator, optimizer, chainer_ext.concat_examples)
    trainer = chainer.training.Trainer(updater, (int(iterations), "iteration"))
    log = extensions.LogReport(trigger=(3, "iteration"), filename=None)
    trainer.extend(log)
    trainer.extend(chainer_ext.ShufflingEnabler(iterator), trigger=(2, "epoch"))
    if resume_from:
        chainer.serializers.load_npz(resume_from, trainer)
    trainer.run()
    chainer.serializers.save_npz(save_to, trainer)
    print(json.dumps([entry["main/loss"] for entry in log.log]))


if __name__ == "__main__":
    main(*sys.argv[1:])
