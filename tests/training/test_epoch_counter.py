import chainer
import pytest
from chainer.iterators import MultiprocessIterator, MultithreadIterator, SerialIterator
from chainer.training import extensions
from support import Serial, load, recording_trainer, save

from chainer_ext import EpochCounter, EpochDataset


class Stamped(EpochDataset):
    ends = 0

    def __len__(self):
        return 4

    def on_epoch_end(self):
        super().on_epoch_end()
        self.ends += 1

    def get_example(self, i):
        return self.elapsed_epochs


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("resume", ["load, then extend", "extend, then load", "autoload"])
@pytest.mark.parametrize("kind", [SerialIterator, Serial])
def test_a_dataset_follows_the_trainer_and_counts_no_epoch_twice(kind, resume, tmp_path):
    def run(iterations, snapshot=None):
        dataset = Stamped(elapsed_epochs=10)
        iterator = kind(dataset, 2)
        trainer = recording_trainer(iterator, (iterations, "iteration"), tmp_path)
        if snapshot and resume == "load, then extend":
            load(snapshot, trainer)
        trainer.extend(EpochCounter({"a": dataset, "b": iterator}))
        if resume == "autoload":
            trainer.extend(extensions.snapshot(autoload=True), trigger=(1, "iteration"))
        if snapshot and resume == "extend, then load":
            load(snapshot, trainer)
        trainer.run()
        return trainer, dataset

    first, _ = run(5)
    second, dataset = run(10, save(first))
    assert first.updater.examples + second.updater.examples == [10 + n // 4 for n in range(20)]
    assert (dataset.elapsed_epochs, dataset.ends) == (15, 5)


@pytest.mark.parametrize("target", ["iterator", "dataset"])
@pytest.mark.parametrize("interval", [1, 4])
def test_an_evaluator_sees_the_trainers_epoch(make, interval, target, tmp_path):
    seen = []

    def run(iterations, snapshot=None):
        dataset = Stamped()
        iterator = make(dataset, 3, repeat=False)
        trainer = recording_trainer(Serial(range(4), 2), (iterations, "iteration"), tmp_path)
        record = lambda x: seen.extend((trainer.updater.epoch, epoch) for epoch in x)  # noqa: E731
        evaluator = extensions.Evaluator(iterator, chainer.Link(), eval_func=record)
        trainer.extend(evaluator, trigger=(interval, "iteration"))
        trainer.extend(EpochCounter(iterator if target == "iterator" else dataset))
        (load(snapshot, trainer) if snapshot else trainer).run()
        assert dataset.ends == trainer.updater.epoch
        return trainer

    run(12, save(run(5)))
    assert len(seen) == 4 * 12 // interval
    assert all(trainers == examples for trainers, examples in seen)


@pytest.mark.parametrize(
    ("kind", "batch_size", "reason"),
    [
        (MultiprocessIterator, 2, "copies"),
        (MultithreadIterator, 2, "ahead"),
        (SerialIterator, 3, "span"),
    ],
)
def test_it_warns_where_it_cannot_be_right(kind, batch_size, reason, tmp_path):
    dataset = Stamped()
    iterator = kind(chainer.datasets.TransformDataset(dataset, int), batch_size)
    trainer = recording_trainer(iterator, (1, "epoch"), tmp_path)
    trainer.extend(EpochCounter(dataset))
    with pytest.warns(RuntimeWarning, match=f"{kind.__name__}.*{reason}"):
        trainer.run()


@pytest.mark.parametrize("target", [range(3), SerialIterator(range(3), 1), [None]])
def test_a_target_that_counts_no_epochs(target):
    with pytest.raises(TypeError, match="targets must be"):
        EpochCounter(target)
