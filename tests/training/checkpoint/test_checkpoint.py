"""A run that is interrupted and run again ends as if nothing had happened."""

import json
import random
import shutil
import signal
import sys

import chainer
import chainer.links as L
import numpy
import pytest
import whole_run
from chainer.training import extensions, triggers
from small_runs import script, train
from support import ROOT, run, run_ranks
from test_chainers_classes import Truncated
from test_more_state import Summing
from whole_run import build, ending

import chainer_ext

SCRIPT = whole_run.__file__
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:invalid value")


class Crash(Exception):
    pass


def finish(trainer, crash_at=None):
    """Returns the iterations that were run, and how the run ended."""
    ran = []

    def watch(trainer):
        ran.append(trainer.updater.iteration)
        if ran[-1] == crash_at:
            raise Crash

    trainer.extend(watch, priority=-(10**6))
    try:
        trainer.run(show_loop_exception_msg=False)
    except Crash:
        return ran, None
    return ran, ending(trainer)


def at(trainer, iteration, action):
    trainer.extend(lambda _: action(), f"at{iteration}", lambda t: t.updater.iteration == iteration)


def saved(folder):
    return sorted(int(path.stem[15:]) for path in folder.glob("checkpoint-iter*"))


def parts(trainer):
    optimizer = trainer.updater.get_optimizer("main")
    return optimizer, optimizer.target.predictor[0]


def hyperparameters(trainer):
    optimizer, link = parts(trainer)
    optimizer.add_hook(decay := chainer.optimizer_hooks.WeightDecay(0.1))
    at(trainer, 5, lambda: setattr(optimizer, "beta1", numpy.float32(0.7)))
    at(trainer, 6, lambda: setattr(link.W.update_rule.hyperparam, "eps", 0.1))
    at(trainer, 7, lambda: setattr(decay, "rate", 0.5))
    at(trainer, 8, lambda: setattr(trainer.updater.get_iterator("main"), "batch_size", 5))


def a_hook_that_is_removed(trainer):
    optimizer = parts(trainer)[0]
    optimizer.add_hook(chainer.optimizer_hooks.WeightDecay(0.1))
    at(trainer, 5, lambda: optimizer.remove_hook("WeightDecay"))


def a_rule_that_counts_in_an_attribute(trainer):
    optimizer = chainer.optimizers.MSVAG().setup(parts(trainer)[0].target)
    optimizer.use_auto_new_epoch = True
    trainer.updater._optimizers["main"] = optimizer
    del trainer._extensions["ExponentialShift"]


def frozen_by_the_script(trainer):
    parts(trainer)[1].disable_update()
    at(trainer, 14, parts(trainer)[1].enable_update)


def frozen_before_training(trainer):
    freeze = parts(trainer)[1].disable_update
    trainer.extend(lambda _: freeze(), "freeze", lambda _: False, call_before_training=True)
    at(trainer, 14, parts(trainer)[1].enable_update)


def late_extensions(trainer):
    def shrink(_):
        parts(trainer)[1].W.array *= 0.9 + random.Random(trainer.updater.iteration).random() / 9

    best = triggers.MinValueTrigger("main/loss", (3, "iteration"))
    stalled = triggers.EarlyStoppingTrigger((3, "iteration"), patience=1)
    for trigger in (4, "iteration"), triggers.OnceTrigger(), chainer_ext.AnyTrigger(best, stalled):
        trainer.extend(lambda t: shrink(t), "shrink", trigger, priority=-1000)


def averages(trainer):
    trainer.extend(
        lambda _: chainer.report({"weighted": (random.random(), 0.5), "x": random.random()}),
        "r",
        priority=400,
    )
    trainer.extend(extensions.MicroAverage("x", "x", "one", (5, "iteration")))
    random.seed(0)


def an_initializer_that_resets(trainer):
    def initializer(_):
        parts(trainer)[1].W.array[...] = numpy.random.rand(8, 6)

    trainer.extend(chainer.training.make_extension(initializer=initializer)(lambda _: None), "init")


def early_stopping(trainer):
    trainer.stop_trigger = triggers.EarlyStoppingTrigger((3, "iteration"), "score", patience=5)
    score = lambda t: chainer.report({"score": abs(t.updater.iteration - 7)})  # noqa: E731
    trainer.extend(score, "score")


@pytest.mark.parametrize(
    "prepare",
    [
        hyperparameters,
        a_hook_that_is_removed,
        a_rule_that_counts_in_an_attribute,
        frozen_by_the_script,
        frozen_before_training,
        late_extensions,
        averages,
        an_initializer_that_resets,
        early_stopping,
    ],
)
def test_a_resumed_run_ends_the_same(prepare, tmp_path, capsys):
    def attempt(out, crash_at=None):
        trainer = build(tmp_path / out, (30, "iteration"), skip_finished=True)
        prepare(trainer)
        return finish(trainer, crash_at)

    ran, expected = attempt("whole")
    assert [attempt("parts", crash_at)[0][0] for crash_at in (10, 14, 19)] == [1, 9, 13]
    capsys.readouterr()
    assert attempt("parts") == (ran[16:], expected)
    assert capsys.readouterr().err == f"Resuming from {tmp_path}/parts/checkpoint-iter16.npz\n"
    assert attempt("parts") == ([], expected)


def test_float16_with_master_weights_and_loss_scaling(tmp_path):
    def half(batch, device):
        x, t = chainer_ext.concat_examples(batch)
        return x.astype("e"), t

    def attempt(out, crash_at=None):
        with chainer.using_config("dtype", numpy.float16):
            trainer = build(tmp_path / out, (14, "iteration"))
            optimizer = parts(trainer)[0]
            optimizer.use_fp32_update()
            optimizer.loss_scaling(interval=3)
            trainer.updater.converter = trainer.get_extension("validation").converter = half
            return finish(trainer, crash_at)[1]

    assert attempt("parts", 10) is None
    assert attempt("parts") == attempt("whole")


@pytest.mark.parametrize(
    ("first", "second", "ran"),
    [
        (lambda: (6, "iteration"), lambda: (9, "iteration"), [7, 8, 9]),
        (lambda: (6, "iteration"), lambda: (4, "iteration"), []),
        (lambda: (1, "epoch"), lambda: (1, "epoch"), []),
        (
            lambda: chainer_ext.AnyTrigger((6, "iteration"), (9, "epoch")),
            lambda: chainer_ext.AnyTrigger((6, "iteration"), (99, "epoch")),
            [],
        ),
        (lambda: triggers.TimeTrigger(0.3), lambda: triggers.TimeTrigger(0.3), []),
    ],
)
def test_a_finished_run_goes_on_only_if_its_limit_was_raised(first, second, ran, tmp_path):
    finish(build(tmp_path, first()))
    assert finish(build(tmp_path, second(), skip_finished=True))[0] == ran


def test_edits_to_the_script_count(tmp_path):
    finish(build(tmp_path, (4, "iteration")))
    trainer = build(tmp_path, (5, "iteration"), allow_edits=True)
    parts(trainer)[0].beta1, trainer.updater.get_iterator("main").batch_size = 0.5, 7
    trainer.extend(extensions.LogReport(log_name=None), "another")
    with pytest.warns(RuntimeWarning) as caught:
        assert finish(trainer)[0] == [5]
    edits, new = (str(each.message) for each in caught)
    assert "beta1" in edits and "batch_size" in edits and new.endswith("afresh: another")
    assert (parts(trainer)[0].beta1, len(trainer.updater.get_iterator("main").indices)) == (0.5, 7)


def test_it_keeps_the_newest_and_deletes_only_its_own(tmp_path):
    others = [tmp_path / name for name in ("snapshot_iter_1", "checkpoint-iter2.npz.best")]
    trainer = build(tmp_path, (22, "iteration"), keep=2)
    at(trainer, 1, lambda: [path.write_text("mine") for path in others])
    at(trainer, 2, lambda: numpy.savez(tmp_path / "checkpoint-iter1.npz", mine=1))
    finish(trainer)
    names = {"checkpoint-iter1.npz", "checkpoint-iter20.npz", "checkpoint-iter22.npz"}
    names.add(".notes-iter20.jsonl")
    assert {path.name for path in tmp_path.iterdir()} == names | {path.name for path in others}


@pytest.mark.parametrize("damage", ["cut", "flipped", "empty"])
def test_damaged_checkpoints(damage, tmp_path):
    def spoil(iteration):
        path = tmp_path / f"checkpoint-iter{iteration}.npz"
        data = bytearray(path.read_bytes())
        data[len(data) - len(data) // 4] ^= 1
        path.write_bytes({"cut": data[:999], "flipped": data, "empty": b""}[damage])

    expected = finish(build(tmp_path, (10, "iteration"), keep=2))[1]
    spoil(10)
    with pytest.warns(RuntimeWarning, match="checkpoint-iter10.npz is damaged"):
        assert finish(build(tmp_path, (10, "iteration"), keep=2)) == ([9, 10], expected)
    spoil(8), spoil(10)
    with pytest.warns(RuntimeWarning), pytest.raises(ValueError, match="every checkpoint"):
        finish(build(tmp_path))


def test_another_model_is_refused(tmp_path):
    finish(build(tmp_path, (4, "iteration")))
    with pytest.raises(ValueError, match=r"iter4.npz.*another model.*\[8, 6\].*\[9, 6\]"):
        finish(build(tmp_path, width=9))


def test_a_failed_write_names_the_file_and_leaves_the_others(tmp_path):
    resource = pytest.importorskip("resource")
    trainer, limits = build(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    at(trainer, 11, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1])))
    try:
        with pytest.raises(OSError, match=r"checkpoint-iter12\.npz"):
            finish(trainer)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    names = {
        "checkpoint-iter4.npz",
        "checkpoint-iter8.npz",
        ".notes-iter4.jsonl",
        ".notes-iter8.jsonl",
    }
    assert {path.name for path in tmp_path.iterdir()} == names
    assert finish(build(tmp_path))[0][0] == 9


def test_it_loads_no_pickle_and_load_npz_reads_the_file(tmp_path, monkeypatch):
    def attempt():
        trainer = build(tmp_path, (4, "iteration"), skip_finished=True)
        trainer.extend(lambda _: 0, "best", triggers.MinValueTrigger("main/loss"))  # Saves None.
        return trainer

    expected, plain = finish(attempt())[1], attempt()
    chainer.serializers.load_npz(tmp_path / "checkpoint-iter4.npz", plain)
    assert ending(plain) == expected
    monkeypatch.delattr("pickle.load")
    assert finish(attempt()) == ([], expected)


def test_the_format_1_fixture_goes_on_as_its_run_did(tmp_path):
    shutil.copy(ROOT / "tests/fixtures/checkpoint-iter12.npz", tmp_path)
    trainer = build(tmp_path, (20, "iteration"))
    hyperparameters(trainer)
    ran, end = finish(trainer)
    expected = json.loads((ROOT / "tests/fixtures/checkpoint_log.json").read_text())
    assert ran[0] == 13
    assert end["log"] == [pytest.approx(entry, rel=1e-3) for entry in expected]


def with_everything_of_format_2(out):
    """The fixture was saved by this run after 14 iterations, and has its notes."""
    total = numpy.zeros(3)
    trainer = script(
        out, net=lambda: Truncated(L.LSTM(4, 4)), updater=Summing, extra={"total": total}
    )
    trainer.extend(lambda t: total.__iadd__(t.model.predictor.out.b.array), "sum")
    trainer.extend(extensions.ExponentialShift("lr", 0.9), trigger=(3, "iteration"))
    trainer.extend(extensions.LogReport(["main/loss"], (2, "iteration"), log_name=None))
    train(trainer)
    return [*total, *(entry["main/loss"] for entry in trainer.get_extension("LogReport").log)]


def test_the_format_2_fixture_goes_on_as_its_run_did(tmp_path, capsys):
    folder = shutil.copytree(ROOT / "tests/fixtures/checkpoint_2", tmp_path / "out")
    expected = json.loads((folder / "ending.json").read_text())
    assert with_everything_of_format_2(folder) == pytest.approx(expected, rel=1e-3)
    assert "iter14" in capsys.readouterr().err


def test_a_signal_is_passed_to_the_scripts_handler_after_the_save(tmp_path):
    trainer = build(tmp_path, signals=[signal.SIGINT])
    at(trainer, 6, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        finish(trainer)
    assert saved(tmp_path) == [4, 6]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def endings(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("ending*"))]


@pytest.mark.parametrize("mpi", [False, True])
def test_sigterm_to_one_process_saves_and_ends_all(mpi, tmp_path):
    def attempt(out, **options):
        arguments = SCRIPT, tmp_path / out, json.dumps({"mpi": mpi, "workers": 1, **options})
        return (
            run_ranks(*arguments, check=False)
            if mpi
            else run(sys.executable, *arguments, check=False)
        )

    attempt("whole")
    stopped = attempt("parts", signal=[int(mpi), 14, signal.SIGTERM])
    assert stopped.returncode != 0 if mpi else stopped.returncode == -signal.SIGTERM
    assert attempt("parts").stdout.startswith("[15, ")
    assert endings(tmp_path / "parts") == endings(tmp_path / "whole")
    assert len(endings(tmp_path / "whole")) == 1 + mpi


@pytest.mark.slow
def test_a_run_that_is_killed_at_random_ends_the_same(tmp_path):
    options = {"stop": [120, "iteration"], "every": 2, "workers": 2, "width": 4000}
    whole_run.run_with_kills(tmp_path / "whole", 0, None, **options)
    whole_run.run_with_kills(tmp_path / "parts", 4, random.Random(0), **options)
    assert endings(tmp_path / "parts") == endings(tmp_path / "whole") != []


def test_three_ranks_stop_within_an_epoch_and_two_serve_the_rest(tmp_path):
    def attempt(ranks, stop):
        options = json.dumps({"mpi": True, "stop": [stop, "iteration"]})
        lines = run_ranks(SCRIPT, tmp_path, options, ranks=ranks).stdout.splitlines()
        return [index for line in sorted(map(json.loads, lines)) for index in line[2]]

    served = attempt(3, 3)
    assert len(served) == 36
    served += attempt(2, 5)
    assert [sorted(served[:26]), sorted(served[26:])] == [list(range(26))] * 2
    assert served[26:] != sorted(served[26:])
    with pytest.raises(ValueError, match="2 ranks, not 1"):
        finish(build(tmp_path))


@pytest.mark.parametrize("options", [{"keep": 0}, {"signals": [9]}, {"trigger": (1, "day")}])
def test_bad_arguments(options):
    with pytest.raises(ValueError, match=r"keep|signals|unit"):
        chainer_ext.Checkpoint(**options)
