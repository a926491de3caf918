"""A folder answers only for the run that it holds, under a Trainer and under a loop."""

import warnings

import chainer
import numpy
import pytest
from chainer.datasets import TransformDataset
from chainer.optimizer_hooks import WeightDecay
from chainer.training import extensions, triggers
from small_runs import Interruption, loop, script, table, train, values
from support import Multiprocess, Serial, run_ranks, write_script

import chainer_ext

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def under_trainer(out, iterations, until=None, **options):
    trainer = script(out, (iterations, "iteration"), **options)
    return train(trainer, until), values(trainer.model)


def under_loop(out, iterations, until=None, **options):
    seen, model = loop(out, iterations, until, **options)
    return seen, values(model)


@pytest.fixture(params=[under_trainer, under_loop])
def run(request):
    """Gives the iterations that were trained, and the weights."""
    return request.param


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def decaying(rate):
    class Decaying(chainer.optimizers.MomentumSGD):
        def setup(self, link):
            super().setup(link)
            if rate:
                self.add_hook(WeightDecay(rate))
            return self

    return Decaying


def noisy(data):
    rng = numpy.random.RandomState(0)
    return TransformDataset(data, lambda e: (e[0] + rng.rand(4).astype("f") / 99, e[1]))


def budget(tokens):
    return Serial(table(), batch_sampler=chainer_ext.LengthBatchSampler([2] * 20, tokens))


Stock = chainer.iterators.SerialIterator
#: The script before and after, and what the message says.
EDITS = {
    "rate": ({}, {"optimizer": lambda: chainer.optimizers.MomentumSGD(0.5)}, "lr .* 0.01, .* 0.5"),
    "hook": ({"optimizer": decaying(0.1)}, {"optimizer": decaying(0.2)}, "rate .* 0.1, .* 0.2"),
    "new hook": ({"optimizer": decaying(0)}, {"optimizer": decaying(0.2)}, "WeightDecay .* added"),
    "batch size": ({}, {"iterator": lambda: Serial(table(), 5)}, "batch_size .* 4, .* 5"),
    "budget": (
        {"iterator": lambda: budget(8)},
        {"iterator": lambda: budget(10)},
        "max_tokens .* 8, .* 10",
    ),
    "data": ({}, {"iterator": lambda: Serial(table(seed=1), 4)}, "training data has other"),
    "data under Chainer's iterator": (
        {"iterator": lambda: Stock(table(), 4)},
        {"iterator": lambda: Stock(table(seed=1), 4)},
        "training data has other",
    ),
    "data with a generator": (
        {"iterator": lambda: Serial(noisy(table()), 4)},
        {"iterator": lambda: Serial(noisy(table(seed=1)), 4)},
        "training data has other",
    ),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_is_refused_unless_it_is_allowed(run, edit, tmp_path):
    before, after, message = EDITS[edit]
    run(tmp_path, 18, until=12, **before)
    saved = files(tmp_path)
    with pytest.raises(ValueError, match=f"(?s){message}.*allow_edits=True.*resume=False"):
        run(tmp_path, 18, **after)
    assert files(tmp_path) == saved
    with pytest.warns(RuntimeWarning, match=message) as caught:
        assert run(tmp_path, 18, allow_edits=True, **after)[0] == list(range(8, 19))
    assert len(caught) == 1


@pytest.mark.parametrize("edit", EDITS)
def test_an_unchanged_script_is_never_refused(run, edit, tmp_path):
    options = EDITS[edit][1]
    run(tmp_path / "cut", 18, until=12, **options)
    assert run(tmp_path / "cut", 18, **options)[1] == run(tmp_path / "whole", 18, **options)[1]


def test_workers_and_limits_are_no_difference(run, tmp_path):
    run(tmp_path / "cut", 16, until=14)
    options = {"iterator": lambda: Multiprocess(table(), 4, n_processes=1), "keep": 1}
    assert run(tmp_path / "cut", 18, **options)[1] == run(tmp_path / "whole", 18)[1]


def test_a_finished_run_is_refused_unless_it_is_skipped(run, tmp_path, capsys):
    _, weights = run(tmp_path, 9)
    saved = files(tmp_path)
    with pytest.raises(ValueError, match=r"(?s)finished run.*skip_finished=True.*resume=False"):
        run(tmp_path, 9)
    assert run(tmp_path, 9, skip_finished=True) == ([], weights)
    assert "is finished" in capsys.readouterr().err
    for allow_edits in (False, True):
        with pytest.raises(ValueError, match="lr"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            run(tmp_path, 9, skip_finished=True, allow_edits=allow_edits, **EDITS["rate"][1])
    assert files(tmp_path) == saved


def test_starting_afresh_sets_the_old_run_aside(run, tmp_path):
    run(tmp_path / "out", 18, milestones=(4, "iteration"))
    saved, edit = files(tmp_path / "out"), EDITS["rate"][1]
    run(tmp_path / "out", 9, until=3, resume=False, **edit)
    assert files(tmp_path / "out" / "replaced-1") == saved
    assert run(tmp_path / "out", 9, resume=False, **edit) == run(tmp_path / "new", 9, **edit)
    assert files(tmp_path / "out").keys() == files(tmp_path / "new").keys()


def test_a_run_that_stopped_early_stays_stopped_if_an_extension_reads_the_trigger(tmp_path):
    def run():
        early = triggers.EarlyStoppingTrigger(
            monitor="flat", mode="min", patients=2, max_trigger=(30, "epoch")
        )
        watchers = [
            (extensions.observe_value("flat", lambda _: 1.0), "flat"),
            (extensions.observe_value("waited", lambda _: early.count), "waited"),
        ]
        return train(script(tmp_path, early, extensions=watchers, skip_finished=True))

    assert 0 < len(run()) < 150
    assert run() == run() == []


def test_run_goes_on_after_ctrl_c_without_a_false_alarm(tmp_path):
    pending = [Interruption]

    def interrupt(trainer):
        if trainer.updater.iteration == 9 and pending:
            raise pending.pop()

    trainer = script(tmp_path / "cut", optimizer=chainer.optimizers.Adam, extensions=[interrupt])
    with pytest.raises(Interruption):
        trainer.run(show_loop_exception_msg=False)
    trainer.run()
    train(whole := script(tmp_path / "whole", optimizer=chainer.optimizers.Adam))
    assert values(trainer.model) == values(whole.model)


def test_a_run_is_taken_over_from_a_snapshot(tmp_path):
    saver = extensions.snapshot(filename="snapshot"), "snapshot", (5, "iteration")
    train(
        script(
            tmp_path / "old",
            (5, "iteration"),
            iterator=lambda: Stock(table(), 4),
            extensions=[saver],
        )
    )
    trainer = script(tmp_path / "new")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        chainer.serializers.load_npz(tmp_path / "old" / "snapshot", trainer, strict=False)
    assert train(trainer, until=12)[0] == 6
    assert train(script(tmp_path / "new"))[0] == 8


def test_every_row_on_two_ranks(tmp_path):
    source = """
        import os, warnings, chainer, chainermn, numpy, chainer_ext
        ranks = chainermn.create_communicator("naive")
        warnings.simplefilter("ignore")

        def run(kind, epochs, lr=0.1, shift=0, communicator=ranks, **options):
            numpy.random.seed(0)
            x = numpy.random.randn(20, 4).astype("f") + shift * ranks.rank
            data = chainer.datasets.TupleDataset(x, (x[:, 0] > 0).astype("i"))
            batches = chainer_ext.SerialIterator(data, 10)
            model = chainer.links.Classifier(chainer.links.Linear(4, 2))
            optimizer = chainer.optimizers.SGD(lr)
            optimizer = chainermn.create_multi_node_optimizer(optimizer, ranks).setup(model)
            options["communicator"] = communicator
            try:
                if kind == "loop":
                    with chainer_ext.LoopCheckpoint(kind, batches, optimizer, **options) as run:
                        while batches.epoch < epochs:
                            optimizer.update(model, *chainer_ext.concat_examples(batches.next()))
                            run.step()
                else:
                    updater = chainer.training.StandardUpdater(batches, optimizer)
                    trainer = chainer.training.Trainer(updater, (epochs, "epoch"), kind)
                    trainer.extend(chainer_ext.Checkpoint(**options))
                    trainer.run(show_loop_exception_msg=False)
            except ValueError:
                return "refused"
            finally:
                ranks.allreduce_obj(0)
            return batches.examples_served

        for kind in "trainer", "loop":
            found = [
                run(kind, 1, communicator=None),
                run(kind, 1),
                run(kind, 1),
                run(kind, 1, skip_finished=True),
                run(kind, 2, allow_edits=kind == "loop"),
                run(kind, 3, lr=0.2),
                run(kind, 3, shift=1),
                run(kind, 3, lr=0.2, allow_edits=True),
                run(kind, 3, resume=False),
            ]
            os.write(1, f"{found}\\n".encode())
    """
    expected = ["refused", 20, "refused", 0, 20, "refused", "refused", 20, 60]
    printed = run_ranks(write_script(tmp_path, source), cwd=tmp_path).stdout
    assert printed.splitlines() == [str(expected)] * 4
