"""Runs on two ranks for test_multi_node.py, and writes what each saw: ``two_ranks.py OUT``."""

import pickle
import sys
import warnings
from pathlib import Path

import chainer
import chainermn
import numpy
from chainer.training import extensions

import chainer_ext


def example(i):
    return numpy.array([i, numpy.random.rand()], "f"), numpy.int32(i % 2)


def train(communicator, wrapper, out, seed, dies_at=None):
    numpy.random.seed(seed)
    dataset = chainer.datasets.TransformDataset(range(20), example)
    if wrapper == "scatter":
        dataset = chainermn.scatter_dataset(dataset, communicator)
    iterator = chainer_ext.ToggleableShufflingMultiprocessIterator(
        dataset, 3, shuffle=False, n_processes=1, start_method="fork"
    )
    if wrapper != "scatter":
        iterator = getattr(chainermn.iterators, f"create_{wrapper}_iterator")(
            iterator, communicator
        )
    model = chainer.links.Classifier(chainer.links.Linear(2, 2))
    optimizer = chainermn.create_multi_node_optimizer(chainer.optimizers.Adam(), communicator)
    optimizer.setup(model)
    communicator.bcast_data(model)
    optimizer.is_changed(model)
    batches = []

    def converter(batch, device):
        batches.append([x.tolist() for x, _ in batch])
        return chainer_ext.concat_examples(batch, device)

    updater = chainer.training.StandardUpdater(iterator, optimizer, converter)
    trainer = chainer.training.Trainer(updater, (30, "iteration"), str(out))
    checkpointer = chainermn.create_multi_node_checkpointer(wrapper, communicator)
    trainer.extend(checkpointer, trigger=(4, "iteration"))
    trainer.extend(chainer_ext.ShufflingEnabler(iterator), trigger=(2, "epoch"))
    trainer.extend(chainer_ext.LoaderReport())
    checkpointer.maybe_load(trainer, optimizer)
    if dies_at:
        checkpointer.finalize = lambda: None  # Which deletes the files, unless the job is killed.
        trainer.stop_trigger.period = dies_at
    trainer.run()
    return batches, model.predictor.W.array.tobytes()


def main(out):
    warnings.simplefilter("ignore")
    communicator = chainermn.create_communicator("naive")
    seen = {}
    for wrapper in ("scatter", "synchronized", "multi_node"):
        seen[wrapper] = train(communicator, wrapper, out / "whole", 0)
        for seed, dies_at in enumerate([5, 18, None]):
            seen[wrapper, "resumed"] = train(communicator, wrapper, out / "broken", seed, dies_at)

    rows = numpy.arange(100)
    view = chainer_ext.BootstrapDataset(rows, rows, 2, 10, 5, validation_size=20)
    with chainer_ext.ToggleableShufflingMultiprocessIterator(
        view, 1, shuffle=False, n_processes=1, start_method="spawn"
    ) as iterator:
        seen["virtual"] = [iterator.next()[0][0].tolist(), view[0][0].tolist()]
    seen["validation"] = [x.tolist() for x, _ in view.validation]

    shard = chainermn.scatter_dataset(rows, communicator)
    link = chainer.Link()
    evaluator = extensions.Evaluator(
        chainer_ext.ToggleableShufflingSerialIterator(shard, 10, repeat=False),
        link,
        eval_func=lambda x: chainer.report({"mean": x.mean()}),
    )
    seen["mean"] = chainermn.create_multi_node_evaluator(evaluator, communicator)()["mean"]
    (out / f"rank{communicator.rank}.pickle").write_bytes(pickle.dumps(seen))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
