"""Two uses of the bootstrap view: a confidence interval, and training on virtual batches."""

import argparse

import chainer
import digits
import numpy
from chainer.training import extensions

import chainer_ext


def interval(values, **options):
    """The 95% interval of the mean."""
    view = chainer_ext.BootstrapDataset(
        values, None, 200, len(values), 1, scheme="replacement", **options
    )
    return numpy.percentile([item.mean() for item in view], [2.5, 97.5])


def compare_intervals(studies=100):
    """Each study measures 40 patients 10 times. The true mean is 0."""
    generator, patients = numpy.random.default_rng(0), numpy.arange(400) // 10
    data = [
        generator.normal(size=40)[patients] + generator.normal(size=400) for _ in range(studies)
    ]
    for name, options in ("rows", {}), ("groups=patients", {"groups": patients}):
        low, high = numpy.transpose([interval(values, **options) for values in data])
        hits, width = numpy.sum((low < 0) & (high > 0)), numpy.mean(high - low)
        print(f"Drawing {name}: {hits} of {studies} intervals hold the truth; width {width:.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=640)
    parser.add_argument("--device", type=int, default=-1, help="a GPU's number, or -1 for the CPU")
    parser.add_argument("--out", default="result/bootstrap")
    parser.add_argument(
        "--afresh", action="store_true", help="do not resume the run that is in --out"
    )
    args = parser.parse_args()

    compare_intervals()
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
    trainer.extend(chainer_ext.Evaluator(test_iter, model, **to_device), trigger=schedule)
    trainer.extend(extensions.LogReport(trigger=schedule))
    trainer.extend(extensions.PrintReport(digits.COLUMNS))
    # An interrupted run goes on. A finished one is set aside, and trained anew.
    saved = chainer_ext.checkpoints(args.out)
    is_finished = any(each.iteration >= args.iterations for each in saved)
    trainer.extend(chainer_ext.Checkpoint(schedule, resume=not (args.afresh or is_finished)))
    trainer.run()


if __name__ == "__main__":
    main()
