"""A small loop by epochs, and ways to look at its folder."""

import chainer
import numpy

import chainer_ext

X = numpy.random.RandomState(0).randn(35, 4).astype("f")
T = (X[:, 0] > 0).astype("i")
DATA = chainer.datasets.TupleDataset(X, T)


class Crash(Exception):
    pass


def parts(lr=0.3, kind=chainer_ext.SerialIterator, repeat=False):
    """Without `repeat`, an epoch has four batches."""
    numpy.random.seed(0)
    layers = chainer.links.Linear(4, 5), chainer.functions.dropout, chainer.links.Linear(5, 2)
    model = chainer.links.Classifier(chainer.Sequential(*layers))
    return kind(DATA, 10, repeat=repeat), model, chainer.optimizers.MomentumSGD(lr).setup(model)


def update(optimizer, batch):
    optimizer.update(optimizer.target, *chainer_ext.concat_examples(batch))


def weights(model):
    return model.predictor[0].W.array.tolist()


def saved(source, **options):
    chainer_ext.load_weights(source, model := parts()[1], **options)
    return weights(model)


def listed(out, mark="path"):
    return [each.iteration for each in chainer_ext.checkpoints(out) if getattr(each, mark)]


def loop(out, n, lr=0.3, end=lambda epoch, model: None, **options):
    """Returns the epochs that it has trained, and the model. It leaves if `end` gives True."""
    train, model, optimizer = parts(lr)
    seen = []
    with chainer_ext.LoopCheckpoint(out, train, optimizer, **options) as run:
        for epoch in run.epochs(n):
            for batch in run.batches():
                update(optimizer, batch)
            seen.append(epoch)
            if end(epoch, model):
                break
    return seen, model
