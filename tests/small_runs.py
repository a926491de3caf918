"""Small training scripts, as functions of their folder, and ways to interrupt them."""

import contextlib
import warnings

import chainer
import chainer.functions as F
import chainer.links as L
import numpy

import chainer_ext


class Interruption(Exception):
    pass


def table(size=20, seed=0):
    x = numpy.random.RandomState(seed).randn(size, 4).astype("f")
    return chainer.datasets.TupleDataset(x, x[:, :3].argmax(1).astype("i"))


def script(
    out,
    stop=(18, "iteration"),
    *,
    net=lambda: chainer.Sequential(L.Linear(4, 5), F.dropout, L.Linear(5, 3)),
    optimizer=chainer.optimizers.MomentumSGD,
    iterator=lambda: chainer_ext.SerialIterator(table(), 4),
    updater=chainer.training.StandardUpdater,
    every=(7, "iteration"),
    extensions=(),
    **options,
):
    """`extensions` has extensions, or tuples of the arguments of ``Trainer.extend``."""
    numpy.random.seed(0)
    model = L.Classifier(net())
    optimizer = optimizer().setup(model)
    trainer = chainer.training.Trainer(updater(iterator(), optimizer), stop, str(out))
    trainer.model, trainer.optimizer = model, optimizer
    for each in [chainer_ext.Checkpoint(every, **options), *extensions]:
        trainer.extend(*each if isinstance(each, tuple) else [each])
    return trainer


def train(trainer, until=None, look=lambda trainer: trainer.updater.iteration):
    """Returns what `look` has seen after each iteration."""
    seen = []

    def observer(trainer):
        seen.append(look(trainer))
        if trainer.updater.iteration == until:
            raise Interruption

    trainer.extend(observer, priority=-9999)
    with contextlib.suppress(Interruption):
        trainer.run(show_loop_exception_msg=False)
    return seen


def values(*objects):
    found = map(chainer.serializers.npz.serialize, objects)
    return [{key: repr(numpy.asarray(x).tolist()) for key, x in each.items()} for each in found]


def assert_exact(make, folder, result=lambda trainer: values(trainer.model), until=12):
    """A run that is interrupted ends as a whole one does, and gives no warning."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        train(whole := make(folder / "whole"))
        assert train(make(folder / "parts"), until)[-1] == until
        assert train(resumed := make(folder / "parts"))[0] > 1
    assert resumed.updater.iteration == whole.updater.iteration
    assert result(resumed) == result(whole)


def indices(trainer):
    return trainer.updater.get_iterator("main").indices.tolist()


def rate(trainer):
    return trainer.optimizer.lr


def loop(
    out,
    iterations=18,
    until=None,
    *,
    optimizer=chainer.optimizers.MomentumSGD,
    iterator=lambda: chainer_ext.SerialIterator(table(), 4),
    observe=lambda iteration: None,
    device=-1,
    **options,
):
    """`script` as a loop. Returns the iterations that it has trained, and the model."""
    numpy.random.seed(0)
    model = L.Classifier(chainer.Sequential(L.Linear(4, 5), F.dropout, L.Linear(5, 3)))
    model.to_device(device)
    optimizer = optimizer().setup(model)
    seen = []
    with contextlib.suppress(Interruption), iterator() as batches:
        with chainer_ext.LoopCheckpoint(
            out, batches, optimizer, (7, "iteration"), **options
        ) as run:
            while run.iteration < iterations:
                optimizer.update(model, *chainer_ext.concat_examples(batches.next(), device))
                seen.append(run.iteration + 1)
                observation = observe(seen[-1])
                if seen[-1] == until:
                    raise Interruption
                run.step(observation)
    return seen, model
