"""Our parts among the rest of Chainer."""

import time

import chainer
import numpy
import pytest
from chainer import training
from chainer.training import extensions
from support import ROOT, Computed, Serial, assert_same, load, recording_trainer, save

import chainer_ext

X = numpy.random.RandomState(0).randn(20, 3).astype("f")
T = (X[:, 0] > 0).astype("i")
DATA = chainer.datasets.TupleDataset(X, T)


def classifier():
    return chainer.links.Classifier(chainer.links.Linear(3, 2, initialW=0.1))


def weights(trainer):
    return trainer.updater.get_optimizer("main").target.predictor.W.array


def toolkit_trainer(make, stop, out, seed=0):
    """Uses everything that has a `serialize`."""
    dataset = chainer_ext.BootstrapDataset(X, T, 3, 8, 2, 4, seed=seed)
    sampler = chainer.iterators.ShuffleOrderSampler(numpy.random.RandomState(seed))
    iterator = make(dataset, 1, shuffle=False, order_sampler=sampler, seed=seed)
    validation = Serial(dataset.validation, 1, repeat=False, seed=seed)
    model, unwrap = classifier(), chainer_ext.unwrap_batch
    updater = training.StandardUpdater(iterator, chainer.optimizers.SGD().setup(model), unwrap)
    trainer = training.Trainer(updater, (stop, "iteration"), str(out))
    exponential = chainer_ext.ExponentialIntervalTrigger(1, "iteration")
    schedule = chainer_ext.AnyTrigger(exponential, (2, "epoch"))
    trainer.extend(chainer_ext.ShufflingEnabler(iterator))
    trainer.extend(chainer_ext.EpochCounter(validation))
    trainer.extend(extensions.Evaluator(validation, model, unwrap), trigger=schedule)
    return trainer


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    trainer = toolkit_trainer(Serial, 20, tmp_path_factory.mktemp("out"))
    trainer.run()
    return weights(trainer)


def test_the_format_1_fixture_of_the_whole_toolkit(make, uninterrupted, tmp_path):
    snapshot = (ROOT / "tests" / "fixtures" / "format_1_toolkit.npz").read_bytes()
    trainer = load(snapshot, toolkit_trainer(make, 20, tmp_path, seed=1))
    trainer.run()
    numpy.testing.assert_allclose(weights(trainer), uninterrupted, rtol=1e-5)


@pytest.mark.parametrize("writer", ["Simple", "Thread", "Process", "ThreadQueue", "ProcessQueue"])
def test_autoload_with_each_writer(make, writer, uninterrupted, tmp_path):
    for seed, stop in enumerate([8, 20]):
        trainer = toolkit_trainer(make, stop, tmp_path, seed)
        write = getattr(extensions.snapshot_writers, writer + "Writer")()
        trainer.extend(extensions.snapshot(writer=write, autoload=True), trigger=(7, "iteration"))
        trainer.run()
    assert_same(weights(trainer), uninterrupted)


def test_hdf5(make, uninterrupted, tmp_path):
    pytest.importorskip("h5py")
    first, second = toolkit_trainer(make, 7, tmp_path), toolkit_trainer(make, 20, tmp_path, seed=1)
    first.run()
    chainer.serializers.save_hdf5(tmp_path / "s.h5", first)
    chainer.serializers.load_hdf5(tmp_path / "s.h5", second)
    second.run()
    assert_same(weights(second), uninterrupted)


def test_the_evaluator_with_its_progress_bar(make, capsys):
    iterator = make(DATA, 6, repeat=False, shuffle=False)
    stock = chainer.iterators.SerialIterator(DATA, 6, repeat=False, shuffle=False)
    evaluator = extensions.Evaluator(iterator, classifier(), progress_bar=True)
    assert evaluator() == evaluator() == extensions.Evaluator(stock, classifier())()
    assert "6 / 20 iterations" in capsys.readouterr().out


@pytest.mark.parametrize("converter", [None, chainer_ext.concat_examples])
def test_parallel_updater_slices_batches(make, converter, tmp_path):
    def train(iterator, converter):
        optimizer = chainer.optimizers.SGD().setup(classifier())
        devices = {"main": "@numpy", "second": "@numpy"}
        updater = training.ParallelUpdater(iterator, optimizer, converter, devices=devices)
        trainer = training.Trainer(updater, (2, "epoch"), str(tmp_path))
        trainer.run()
        return weights(trainer)

    stock = chainer.iterators.SerialIterator(DATA, 7, shuffle=False)
    ours = make(DATA, 7, shuffle=False, converter=converter)
    assert_same(
        train(ours, chainer_ext.concat_examples), train(stock, chainer.dataset.concat_examples)
    )


def test_early_stopping_with_a_multithread_iterator_beside_ours(make, tmp_path):
    model = classifier()
    updater = training.StandardUpdater(make(DATA, 6), chainer.optimizers.SGD().setup(model))
    stop = training.triggers.EarlyStoppingTrigger(monitor="validation/main/loss", patience=2)
    trainer = training.Trainer(updater, stop, str(tmp_path))
    opposite = chainer.datasets.TupleDataset(X, 1 - T)  # So that the loss only grows.
    validation = chainer.iterators.MultithreadIterator(opposite, 6, repeat=False)
    trainer.extend(extensions.Evaluator(validation, model))
    trainer.run()
    assert updater.epoch == 3


def test_loader_report_gives_totals_over_the_logs_interval(make, tmp_path):
    iterator = make(Computed(8, lambda i: time.sleep(0.002 * i)), 4)
    trainer = recording_trainer(iterator, (7, "iteration"), tmp_path)
    log = extensions.LogReport(trigger=(4, "iteration"))
    trainer.extend(chainer_ext.LoaderReport())
    trainer.extend(log)
    trainer.extend(lambda _: time.sleep(0.005), name="work")
    waits = []
    trainer.extend(lambda _: waits.append(iterator.seconds_waited), name="read")
    trainer.run()

    (entry,) = log.log
    seconds = 16 / entry["loader/examples_per_sec"]
    assert 3 * 0.005 + waits[3] <= seconds <= entry["elapsed_time"] + 1e-4
    assert entry["loader/wait"] == pytest.approx(waits[3] / seconds, rel=1e-3)
    assert waits[3] >= 0.002 * (0 + 1 + 2 + 3)
    resumed = recording_trainer(Serial(range(8), 4), (8, "iteration"), tmp_path)
    resumed.extend(extensions.LogReport(trigger=(4, "iteration")))
    load(save(trainer), resumed).run()
    assert "loader/wait" in resumed.get_extension("LogReport").log[1]


@pytest.mark.parametrize("name", ["SerialIterator", "MultithreadIterator", "MultiprocessIterator"])
def test_loader_report_measures_chainers_iterators_and_leaves_them_as_they_were(name, tmp_path):
    kind = getattr(chainer.iterators, name)
    iterator = kind(Computed(8, lambda i: time.sleep(0.01)), 4)
    trainer, log = recording_trainer(iterator, (3, "epoch"), tmp_path), extensions.LogReport()
    trainer.extend(chainer_ext.LoaderReport())
    trainer.extend(log)
    trainer.run()
    assert 0 < log.log[0]["loader/wait"] <= 1
    assert 0 < log.log[0]["loader/examples_per_sec"] < 800
    assert type(iterator) is kind


def test_loader_report_refuses_what_is_no_iterator():
    with pytest.raises(TypeError, match="iterator must be"):
        chainer_ext.LoaderReport(DATA)


@pytest.mark.parametrize("decorate", [lambda x: x, chainer.dataset.converter()])
def test_the_loader_report_shows_a_slow_converter(decorate, tmp_path):
    def slow(batch, device):
        devices.add(type(device))
        time.sleep(0.05)
        return chainer_ext.concat_examples(batch)

    devices, converter, optimizer = (
        set(),
        decorate(slow),
        chainer.optimizers.SGD().setup(classifier()),
    )
    updater = training.StandardUpdater(Serial(DATA, 5), optimizer, converter, -1)
    updater.update()
    trainer = training.Trainer(updater, (1, "epoch"), str(tmp_path))
    trainer.extend(chainer_ext.LoaderReport())
    trainer.extend(log := extensions.LogReport())
    trainer.run()
    assert log.log[0]["loader/wait"] < 0.5 < log.log[0]["loader/convert"] < 1
    assert updater.converter is converter and len(devices) == 1
