"""Trains on bootstrap virtual batches; evaluates, logs and saves on an exponential schedule."""

import argparse

import chainer
import digits
import numpy
from chainer.training import extensions

import chainer_ext


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=640)
    parser.add_argument("--device", type=int, default=-1, help="a GPU's number, or -1 for the CPU")
    parser.add_argument("--out", default="result/bootstrap")
    parser.add_argument("--resume", help="a snapshot in the output folder")
    args = parser.parse_args()

    numpy.random.seed(0)
    dataset = chainer_ext.BootstrapDataset(
        *digits.load(),
        n_virtual_batches=20,
        virtual_batch_size=500,
        real_batch_size=50,
        validation_size=300,
        device=args.device,
    )
    # An item is a whole batch.
    train_iter, test_iter = chainer_ext.make_iterators(dataset, dataset.validation, 1)
    to_device = {"converter": chainer_ext.unwrap_batch, "device": args.device}
    model = digits.classifier()
    optimizer = chainer.optimizers.Adam(3e-3).setup(model)
    updater = chainer.training.StandardUpdater(train_iter, optimizer, **to_device)
    trainer = chainer.training.Trainer(updater, (args.iterations, "iteration"), args.out)

    schedule = chainer_ext.ExponentialIntervalTrigger(5, "iteration")  # 5, 10, 20, 40, ...
    trainer.extend(extensions.Evaluator(test_iter, model, **to_device), trigger=schedule)
    trainer.extend(extensions.LogReport(trigger=schedule))
    trainer.extend(extensions.PrintReport(digits.COLUMNS))
    trainer.extend(extensions.snapshot(), trigger=schedule)
    if args.resume:
        chainer.serializers.load_npz(args.resume, trainer)
    trainer.run()


if __name__ == "__main__":
    main()
