"""What must work on a user's own Chainer. tox runs it on 6.0.0 and 7.7.0 too."""

import importlib
from importlib import util

import chainer
import numpy
import pytest
from chainer.training import extensions, triggers
from support import assert_same, load, save, take

import chainer_ext
from chainer_ext.compat._repairs import REPAIRS

DATA = chainer.datasets.TupleDataset(numpy.eye(9, dtype="f"), numpy.arange(9, dtype="i") % 2)


@pytest.mark.parametrize("module", [name for name in REPAIRS if name.startswith("chainer.")])
def test_no_repair_breaks_an_import(module):
    if chainer.__version__ != "7.8.1" and util.find_spec(module) is None:
        pytest.skip("this release has no such module")
    assert importlib.import_module(module).__name__ == module


def test_asking_for_cuda_gives_chainers_own_answer(monkeypatch):
    monkeypatch.setattr(chainer.backends.cuda, "available", True)
    monkeypatch.setattr(chainer.backends.cuda, "cudnn_enabled", False)
    monkeypatch.setattr(chainer.backends.cuda, "_cudnn_disabled_by_user", True, raising=False)
    assert chainer.backends.cuda.check_cuda_available() is None


def test_iterators_serve_what_chainers_does_and_swap_snapshots(make):
    ours, theirs = make(DATA, 4), chainer.iterators.SerialIterator(DATA, 4)
    load(save(theirs), ours)
    assert_same(
        chainer_ext.concat_examples(ours.next()), chainer.dataset.concat_examples(theirs.next())
    )
    assert_same(take(load(save(ours), theirs), 1), take(ours, 1))
    converter = chainer.dataset.converter()(lambda batch, device: len(batch))
    assert make(chainer_ext.pack(DATA, n_processes=0), 4, converter=converter).next().arrays == 4


def test_a_run_with_all_our_extensions_resumes(make, tmp_path):
    def run(out, epochs):
        numpy.random.seed(0)
        layers = chainer.functions.dropout, chainer.links.Linear(9, 2)
        model = chainer.links.Classifier(chainer.Sequential(*layers))
        sampler = chainer_ext.LengthBatchSampler(range(9), 16)
        train, test = make(DATA, shuffle=False, batch_sampler=sampler), make(DATA, 4, False)
        optimizer = chainer.optimizers.Adam().setup(model)
        updater = chainer.training.StandardUpdater(
            train, optimizer, chainer_ext.concat_examples, -1
        )
        stop = chainer_ext.AnyTrigger((epochs, "epoch"), triggers.EarlyStoppingTrigger(patients=9))
        trainer = chainer.training.Trainer(updater, stop, str(tmp_path / out))
        log = extensions.LogReport(
            ["main/loss", "validation/main/loss"],
            chainer_ext.ExponentialIntervalTrigger(1, "epoch"),
        )
        for extension in (
            chainer_ext.ShufflingEnabler(train),
            chainer_ext.Evaluator(test, model, device=-1),
            chainer_ext.EpochCounter(test),
            chainer_ext.LoaderReport(),
            chainer_ext.Checkpoint(),
            extensions.ProgressBar(update_interval=3),
            log,
        ):
            trainer.extend(extension)
        trainer.run()
        return next(model.params()).array.tobytes(), [x["validation/main/loss"] for x in log.log]

    run("parts", 2)
    assert run("parts", 4) == run("whole", 4)
