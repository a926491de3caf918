"""SortaGrad on several ranks: mpiexec -n 2 python examples/multi_node.py

Run again with more --epochs, on any number of ranks, it goes on from its last checkpoint.
"""

import argparse
import hashlib

import chainer
import chainermn
import digits
import numpy
from chainer.training import extensions
from curriculum import NoisyDigits

import chainer_ext


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--out", default="result/multi_node")
    parser.add_argument(
        "--afresh", action="store_true", help="do not resume the run that is in --out"
    )
    args = parser.parse_args()

    communicator = chainermn.create_communicator("naive")
    numpy.random.seed(0)  # Every rank builds the same dataset.
    images, labels = digits.load()
    by_ink = numpy.argsort(images[:1500].sum((1, 2)), kind="stable")
    train = NoisyDigits(images[by_ink], labels[by_ink])
    test = chainer.datasets.TupleDataset(images[1500:], labels[1500:])
    train_iter, test_iter = chainer_ext.make_iterators(
        train,
        test,
        shard=communicator,
        batch_size=32,
        shuffle=False,
        n_processes=1,
        start_method="forkserver",  # Some MPI libraries do not survive a fork.
    )

    model = digits.classifier()
    optimizer = chainermn.create_multi_node_optimizer(chainer.optimizers.Adam(5e-3), communicator)
    optimizer.setup(model)
    updater = chainer.training.StandardUpdater(train_iter, optimizer)
    trainer = chainer.training.Trainer(updater, (args.epochs, "epoch"), args.out)
    trainer.extend(chainer_ext.ShufflingEnabler(train_iter), trigger=(2, "epoch"))
    trainer.extend(chainer_ext.Evaluator(test_iter, model, communicator=communicator))
    # An interrupted run goes on. A finished one is set aside, and trained anew.
    is_finished = any(each.epoch >= args.epochs for each in chainer_ext.checkpoints(args.out))
    resume = not (args.afresh or communicator.allreduce_obj(is_finished))
    trainer.extend(chainer_ext.Checkpoint(communicator=communicator, resume=resume))
    if communicator.rank == 0:
        trainer.extend(extensions.LogReport())
        trainer.extend(extensions.PrintReport(digits.COLUMNS))
    trainer.run()

    weights = b"".join(parameter.array.tobytes() for _, parameter in sorted(model.namedparams()))
    digests = communicator.gather_obj(hashlib.sha256(weights).hexdigest()[:12])
    if communicator.rank == 0:
        print("The weights of each rank:", *digests)


if __name__ == "__main__":
    main()
