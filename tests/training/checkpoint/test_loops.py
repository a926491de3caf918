"""Loops of the user's own, by epochs and by steps."""

import contextlib
import os
import signal
import sys
import zipfile
from pathlib import Path

import chainer
import numpy
import pytest
from chainer.training import StandardUpdater, Trainer, triggers
from small_loops import DATA, Crash, T, X, listed, loop, parts, saved, update, weights
from support import posix_only
from support import run as run_command

import chainer_ext

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def scheduled(out, cut, at, every, **iterator):
    train, model, optimizer = parts(**iterator)
    state, moments = {"sum": 0.0, "log": []}, iter(range(99))

    def moment():
        if next(moments) == at:
            cut()

    best = triggers.MinValueTrigger("loss")
    with chainer_ext.LoopCheckpoint(
        out, train, optimizer, every, best=best, extra={"s": state}
    ) as run:
        for epoch in run.epochs(9):
            optimizer.lr *= 0.9
            state["sum"] = 0.0
            for batch in run.batches():
                moment()
                update(optimizer, batch)
                state["sum"] += float(model.loss.array)
            state["log"].append([state["sum"], float(model(X, T).array)])
            run.report({"loss": state["log"][-1][1]})
            moment()
            optimizer.momentum *= 0.9
            if epoch == 1:
                break
    return weights(model), state, run.iteration, saved(out, best=True)


@pytest.mark.parametrize("repeat", [False, True])
@pytest.mark.parametrize("kind", [chainer_ext.SerialIterator, chainer.iterators.SerialIterator])
def test_epochs_resume_exactly_after_a_crash_anywhere(tmp_path, kind, repeat):
    """What stands above and below `batches()` acts once an epoch, wherever the run was cut."""

    def crash():
        raise Crash

    options = {"every": (1, "iteration"), "kind": kind, "repeat": repeat}
    whole = scheduled(tmp_path / "whole", None, None, **options)
    for at in range(9):
        with pytest.raises(Crash):
            scheduled(tmp_path / str(at), crash, at, **options)
        assert scheduled(tmp_path / str(at), None, None, **options) == whole


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks")
@pytest.mark.parametrize("name", ["SIGTERM", "SIGKILL"])
def test_epochs_resume_exactly_after_a_signal_anywhere(tmp_path, name):
    """A signal in any batch or validation changes nothing of the result."""
    number = getattr(signal, name)
    whole = scheduled(tmp_path / "whole", None, None, (1, "epoch"))
    for at in range(10):
        if not (child := os.fork()):
            try:
                scheduled(tmp_path / str(at), lambda: signal.raise_signal(number), at, (1, "epoch"))
            finally:
                os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -number
        if listed(tmp_path / str(at), "is_final"):
            assert saved(tmp_path / str(at)) == whole[0]
        else:
            assert scheduled(tmp_path / str(at), None, None, (1, "epoch")) == whole


def test_a_higher_limit_goes_on_and_the_same_is_refused(tmp_path):
    """A run that has reached its limit trains further only under a higher one."""
    loop(tmp_path / "a", 2)
    with pytest.raises(ValueError, match="finished"):
        loop(tmp_path / "a", 2)
    assert loop(tmp_path / "a", 2, skip_finished=True)[0] == []
    seen, model = loop(tmp_path / "a", 4)
    assert seen == [2, 3] and weights(model) == weights(loop(tmp_path / "b", 4)[1])


def test_a_run_that_left_by_break_needs_allow_edits(tmp_path):
    """After a `break`, a higher limit is refused before any update. skip_finished only loads."""
    ended = weights(loop(tmp_path, 9, end=lambda epoch, _: epoch == 1)[1])
    with pytest.raises(ValueError, match="allow_edits"):
        loop(tmp_path, 20, end=lambda *_: pytest.fail("it has trained"))
    seen, model = loop(tmp_path, 20, skip_finished=True)
    assert seen == [] and weights(model) == ended
    assert loop(tmp_path, 3, allow_edits=True)[0] == [2]


def test_a_second_stage_counts_its_own_epochs(tmp_path):
    """An iterator that has served another run gives a new folder all its epochs."""
    train, _, optimizer = parts(repeat=True)
    for stage in "ab":
        with chainer_ext.LoopCheckpoint(tmp_path / stage, train, optimizer) as run:
            counts = [len([update(optimizer, x) for x in run.batches()]) for _ in run.epochs(2)]
        assert counts == [4, 3] and listed(tmp_path / stage) == [4, 7]


def test_the_break_that_ends_the_best_epoch_keeps_it(tmp_path):
    """The epoch that a loop leaves at its target is the best, unless its weights were replaced."""

    def script(out, reload):
        train, model, optimizer = parts()
        best = triggers.MaxValueTrigger("score")
        with chainer_ext.LoopCheckpoint(out, train, optimizer, best=best) as run:
            for epoch in run.epochs(9):
                for batch in run.batches():
                    update(optimizer, batch)
                run.report({"score": epoch})
                if epoch == 1:
                    break
            if reload:
                chainer_ext.load_weights(out, model, best=True)
        return listed(out, "is_best")

    assert script(tmp_path / "a", False) == [8]
    with pytest.warns(RuntimeWarning, match="since the break"):
        assert script(tmp_path / "b", True) == [4]


def test_a_loop_without_an_iterator(tmp_path):
    """Episodes resume exactly, and one of many updates gets no false alarm."""

    def script(out, crash_at=None):
        _, model, optimizer = parts()
        with chainer_ext.LoopCheckpoint(out, None, optimizer) as run:
            for episode in run.epochs(5):
                for _ in range(3):
                    update(optimizer, DATA[numpy.random.randint(30) :])
                if episode == crash_at:
                    raise Crash
        return weights(model)

    with pytest.raises(Crash):
        script(tmp_path / "cut", 3)
    assert listed(tmp_path / "cut") == [1, 2, 3]
    assert script(tmp_path / "cut") == script(tmp_path / "whole")


def test_a_finished_loop_of_steps(tmp_path):
    """`step()` raises on a finished run, which `is_finished` tells beforehand."""

    def script(limit, asks=False, **options):
        train, _, optimizer = parts(repeat=True)
        with chainer_ext.LoopCheckpoint(tmp_path, train, optimizer, **options) as run:
            while run.iteration < limit and not (asks and run.is_finished):
                update(optimizer, train.next())
                run.step()
        return run.iteration

    script(4)
    for options in ({}, {"skip_finished": True}):
        with pytest.raises(ValueError, match="finished"):
            script(6, **options)
    assert script(6, asks=True, skip_finished=True) == 4
    assert script(6, allow_edits=True) == 6


@pytest.mark.parametrize(
    "slip",
    [
        lambda run: run.batches(),
        lambda run: [run.step() for _ in run.epochs(1)],
        lambda run: [[*run.batches(), *run.batches()] for _ in run.epochs(1)],
        lambda run: [*run.epochs(1), *run.epochs(2)],
    ],
)
def test_forms_that_cannot_resume_are_refused(tmp_path, slip):
    """A block has one `epochs()`, an epoch one `batches()`, and neither has `step()`."""
    train, _, optimizer = parts()
    with pytest.raises(RuntimeError, match="epochs"):
        with chainer_ext.LoopCheckpoint(tmp_path, train, optimizer) as run:
            slip(run)


@pytest.mark.parametrize("held", [None, iter, lambda _: lambda: None])
def test_an_attribute_set_above_the_batches_holds_after_a_resume(tmp_path, held):
    """What an epoch's top sets on the model is in force, whether or not it can be saved."""

    def script(crash_at):
        train, model, optimizer = parts()
        model.level, model.held, seen = 0, None, []
        with chainer_ext.LoopCheckpoint(tmp_path, train, optimizer, (1, "iteration")) as run:
            for epoch in run.epochs(3):
                model.level = epoch if held else model.level + bool(epoch)
                model.held = held and held([])
                for batch in run.batches():
                    if run.iteration == crash_at:
                        raise Crash
                    update(optimizer, batch)
                    seen.append((model.level, model.held is None))
        return seen

    with pytest.warns(RuntimeWarning, match="held") if held else contextlib.nullcontext():
        with pytest.raises(Crash):
            script(6)
        assert script(None) == [(level, not held) for level in (1, 1, 2, 2, 2, 2)]


@posix_only
@pytest.mark.slow
@pytest.mark.parametrize(
    ("n_ranks", "stride"),
    [(1, 17), *(pytest.param(n, 1, marks=pytest.mark.exhaustive) for n in (1, 2))],
)
def test_every_way_out_is_exact_under_every_cut_at_every_point(n_ranks, stride, tmp_path):
    script = Path(__file__).with_name("cut_loops.py")
    done = run_command(sys.executable, script, tmp_path, n_ranks, stride, timeout=900)
    assert [int(line.split()[0]) * stride > 60 for line in done.stdout.splitlines()] == [True, True]


def test_an_epoch_dataset_counts_the_epochs_whose_batches_were_left_early(tmp_path):
    class Staged(chainer_ext.EpochDataset):
        def __len__(self):
            return 9

        def get_example(self, i):
            return self.elapsed_epochs

    train, seen = chainer_ext.SerialIterator(Staged(), 2, repeat=False), []
    with chainer_ext.LoopCheckpoint(tmp_path, train, parts()[2]) as run:
        for _ in run.epochs(3):
            for batch in run.batches():
                seen += batch
                break
    assert seen == [0, 0, 1, 1, 2, 2] and run.iteration == 3


def test_leaving_the_block_writes_no_array_of_a_saved_checkpoint_again(tmp_path):
    def arrays():
        with zipfile.ZipFile(tmp_path / "checkpoint-iter4.npz") as file:
            return {x: file.read(x) for x in file.namelist() if "chainer_ext_checkpoint" not in x}

    train, model, optimizer = parts(repeat=True)
    with chainer_ext.LoopCheckpoint(tmp_path, train, optimizer) as run:
        while train.epoch < 1:
            update(optimizer, train.next())
            run.step()
        before = arrays()
        model.predictor[0].W.array.fill(0)
    assert arrays() == before and listed(tmp_path, "is_final") == [4]
    chainer.serializers.load_npz(tmp_path / "checkpoint-iter4.npz", model, "updater/model:main/")
    assert model.predictor[0].W.array.any()


def test_a_loop_that_never_steps_is_saved_with_a_warning(tmp_path):
    train, _, optimizer = parts()
    with pytest.warns(RuntimeWarning, match="step"):
        with chainer_ext.LoopCheckpoint(tmp_path, train, optimizer):
            update(optimizer, train.next())
    assert listed(tmp_path) == [1]


def test_a_step_within_a_pass_that_does_not_repeat_is_refused(tmp_path):
    train, _, optimizer = parts()
    with pytest.raises(ValueError, match=r"run\.epochs"):
        with chainer_ext.LoopCheckpoint(tmp_path, train, optimizer) as run:
            update(optimizer, train.next())
            run.step()


def test_ctrl_c_before_the_first_save_and_a_second_try_says_that_it_is_not_exact(tmp_path):
    train, _, optimizer = parts()

    def cell(interrupt_at):
        with chainer_ext.LoopCheckpoint(tmp_path / "loop", train, optimizer) as run:
            for _ in run.epochs(2):
                for batch in run.batches():
                    update(optimizer, batch)
                    if run.iteration == interrupt_at:
                        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cell(1)
    with pytest.warns(RuntimeWarning, match="before its first save"):
        cell(None)


@pytest.mark.parametrize("has_served", [False, True])
def test_ctrl_c_before_a_trainers_first_save_is_exact_or_says_so(has_served, tmp_path):
    def trainer(out, interrupts):
        class Interrupted(StandardUpdater):
            def update_core(self):
                if interrupts:
                    _ = has_served and self.get_iterator("main").next()
                    raise interrupts.pop()
                super().update_core()

        train, model, optimizer = parts(repeat=True)
        made = Trainer(Interrupted(train, optimizer), (2, "epoch"), str(tmp_path / out))
        made.extend(chainer_ext.Checkpoint())
        return made, model

    whole, expected = trainer("whole", [])
    whole.run()
    cut, model = trainer("cut", [KeyboardInterrupt])
    with pytest.raises(KeyboardInterrupt):
        cut.run()
    says_so = pytest.warns(RuntimeWarning, match="before its first save")
    with says_so if has_served else contextlib.nullcontext():
        cut.run()
    assert (weights(model) == weights(expected)) != has_served
