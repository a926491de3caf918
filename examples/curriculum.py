"""Noise that grows from epoch to epoch, added in worker processes."""

import argparse

import chainer
import digits
import numpy
from chainer.training import extensions

import chainer_ext


class NoisyDigits(chainer_ext.EpochDataset):
    def __init__(self, images, labels):
        super().__init__()
        self.images, self.labels = images, labels

    def __len__(self):
        return len(self.labels)

    def get_example(self, i):
        # This example's own epoch, although the worker runs ahead of the trainer.
        noise = min(0.03 * self.elapsed_epochs, 0.3)
        image = self.images[i] + self.rng(i).normal(0, noise, (8, 8)).astype("f")
        return image, self.labels[i]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--out", default="result/curriculum")
    parser.add_argument(
        "--afresh", action="store_true", help="do not resume the run that is in --out"
    )
    args = parser.parse_args()

    numpy.random.seed(0)
    images, labels = digits.load()
    train, test = NoisyDigits(images[:1500], labels[:1500]), (images[1500:], labels[1500:])
    train_iter, test_iter = chainer_ext.make_iterators(train, test, 64, n_processes=2, n_prefetch=8)
    model = digits.classifier()
    optimizer = chainer.optimizers.Adam(5e-3).setup(model)
    updater = chainer.training.StandardUpdater(train_iter, optimizer)
    trainer = chainer.training.Trainer(updater, (args.epochs, "epoch"), args.out)
    trainer.extend(chainer_ext.Evaluator(test_iter, model))
    trainer.extend(extensions.LogReport())
    trainer.extend(extensions.PrintReport(digits.COLUMNS))
    # An interrupted run goes on. A finished one is set aside, and trained anew.
    is_finished = any(each.epoch >= args.epochs for each in chainer_ext.checkpoints(args.out))
    trainer.extend(chainer_ext.Checkpoint(resume=not (args.afresh or is_finished)))
    trainer.run()


if __name__ == "__main__":
    main()
