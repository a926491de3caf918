import io

import chainer
import numpy
import pytest
from chainer.training import extensions, triggers
from support import Serial, recording_trainer, run_ranks, write_script

import chainer_ext

VALUES = numpy.arange(11.0) ** 2


def mean_of(iterator, **options):
    def measure(x, *_):
        x = x[0] if isinstance(x, list) else x
        chainer.report({"mean": chainer.Variable(x.mean()[None][0, ...]), "array": x})

    return chainer_ext.Evaluator(iterator, chainer.Link(), eval_func=measure, **options)()


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 1},
        {"batch_size": 10},
        {"batch_size": 4, "converter": chainer_ext.concat_examples},
        {"batch_sampler": chainer_ext.LengthBatchSampler(VALUES, 100)},
    ],
)
def test_the_mean_is_over_examples(make, options):
    iterator = make(VALUES, repeat=False, **options)
    for _ in range(2):
        assert mean_of(iterator, converter=chainer_ext.concat_examples) == {
            "mean": pytest.approx(35)
        }


def test_chainers_iterator_and_progress_bar():
    iterator = chainer.iterators.SerialIterator(VALUES, 10, repeat=False)
    assert mean_of(iterator, progress_bar=True) == {"mean": pytest.approx(35)}


def test_a_whole_batch_counts_by_its_rows(make):
    view = chainer_ext.BootstrapDataset([VALUES] * 2, [VALUES], 1, 4, 1, validation_size=5)
    held_out = numpy.concatenate([labels for _, (labels,) in view.validation])
    for dataset, mean in (view.validation, held_out.mean()), ([VALUES[:9], VALUES[9:]], 35):
        found = mean_of(make(dataset, 1, repeat=False), converter=chainer_ext.unwrap_batch)
        assert found == {"mean": pytest.approx(mean)}


def test_a_reported_weight_is_kept():
    def measure(x):
        chainer.report({"weighted": (x @ x / x.sum(), x.sum())})

    result = chainer_ext.Evaluator(Serial(VALUES, 4, False), chainer.Link(), eval_func=measure)()
    assert result == {"weighted": pytest.approx(numpy.average(VALUES, weights=VALUES))}


def test_ranks_with_unequal_shares(tmp_path):
    script = """
        import os, chainer, chainermn, numpy, chainer_ext
        ranks = chainermn.create_communicator("naive")
        iterator = chainer_ext.SerialIterator(numpy.arange(11.0) ** 2, 8, False, shard=ranks)
        result = chainer_ext.Evaluator(
            iterator, chainer.Link(), communicator=ranks,
            eval_func=lambda x: chainer.report({"mean": x.mean()}))()
        os.write(1, b"%.6f " % result["mean"])
    """
    assert run_ranks(write_script(tmp_path, script), ranks=3).stdout == "35.000000 " * 3


@pytest.mark.parametrize(
    ("stop", "length", "shown"),
    [
        (chainer_ext.AnyTrigger((50, "iteration"), (2, "epoch")), None, "2 epochs"),
        (
            chainer_ext.AnyTrigger(triggers.TimeTrigger(99), (2, "epoch"), (3, "iteration")),
            None,
            "3 iterations",
        ),
        (chainer_ext.ExponentialIntervalTrigger(3, "iteration"), None, "3 iterations"),
        (lambda trainer: trainer.updater.iteration == 4, [4, "iteration"], "4 iterations"),
    ],
)
def test_a_progress_bar_finds_the_length(stop, length, shown, tmp_path, capsys):
    trainer, out = recording_trainer(Serial(range(4), 2), stop, tmp_path), io.StringIO()
    trainer.extend(extensions.ProgressBar(length, update_interval=2, out=out))
    trainer.run()
    assert f"/ {shown}" in out.getvalue() + capsys.readouterr().out


@pytest.mark.parametrize(
    "item",
    [lambda x: [x, x], lambda x: ([x, x], [x]), lambda x: (list(x[:, None]), list(x[:, None]))],
)
def test_lists_in_a_whole_batch(item):
    def measure(*arrays):
        first = arrays[0]
        chainer.report({"mean": numpy.mean(first[0] if len(first[0]) > 1 else first)})

    iterator = Serial([item(VALUES[:8]), item(VALUES[8:])], 1, repeat=False)
    evaluator = chainer_ext.Evaluator(
        iterator, chainer.Link(), chainer_ext.unwrap_batch, eval_func=measure
    )
    assert evaluator() == {"mean": pytest.approx(35)}


@pytest.mark.parametrize("batch_size", [1, 2, 5])
def test_a_count_makes_the_mean_per_token(make, batch_size):
    rows = [{"x": VALUES[:1]}, {"x": VALUES[1:8]}, {"x": VALUES[:0]}, {"x": VALUES[8:]}]
    evaluator = chainer_ext.Evaluator(
        make(rows, batch_size, repeat=False),
        chainer.Link(),
        lambda batch, device: chainer_ext.concat_examples(batch, device, -1),
        eval_func=lambda x: chainer.report({"mean": x[x >= 0].mean() if x.size else numpy.nan}),
        count=lambda x: (x >= 0).sum(),
    )
    assert evaluator() == {"mean": pytest.approx(35)}


def test_a_count_must_be_a_number():
    with pytest.raises(ValueError, match="count must return"):
        mean_of(Serial(VALUES, 4, False), count=lambda x: x > 0)


def test_a_picture_counts_once_whatever_its_axes():
    pictures = [(numpy.zeros((3, 8, 8), "f"), numpy.zeros((n, 4), "f")) for n in (0, 0, 1, 5)]
    link = chainer.Link()
    evaluator = chainer_ext.Evaluator(
        chainer_ext.SerialIterator(pictures, 1, repeat=False),
        link,
        lambda batch, device: batch[0],
        eval_func=lambda picture, boxes: chainer.report({"boxes": len(boxes)}, link),
    )
    assert evaluator()["main/boxes"] == 1.5


def test_a_micro_average_stays_exact(tmp_path):
    class Counting(chainer.Link):
        def forward(self, is_right):
            chainer.report({"right": float(is_right.sum()), "all": len(is_right)}, self)

    trainer = recording_trainer(chainer_ext.SerialIterator([0], 1), (1, "epoch"), tmp_path)
    batches = chainer_ext.SerialIterator([1] * 8 + [0], 8, repeat=False, shuffle=False)
    trainer.extend(chainer_ext.Evaluator(batches, Counting()))
    keys = [f"validation/main/{key}" for key in ("right", "all", "accuracy")]
    trainer.extend(chainer.training.extensions.MicroAverage(*keys))
    trainer.run()
    assert trainer.observation[keys[2]] == pytest.approx(8 / 9)


def test_one_ranks_share_is_not_reported_as_the_whole():
    batches = chainer_ext.SerialIterator(range(8), 4, repeat=False, shard=(0, 2), seed=0)
    with pytest.raises(ValueError, match="communicator="):
        chainer_ext.Evaluator(batches, chainer.Link())()
