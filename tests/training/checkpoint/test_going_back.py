"""The best model, branches, starting afresh, and what a folder holds."""

import contextlib
import shutil
import sys

import chainer
import numpy
import pytest
from chainer.training import StandardUpdater, Trainer, extensions, triggers
from small_loops import DATA, Crash, listed, loop, parts, saved, update, weights

import chainer_ext

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def scored(out, key, scores, crash_at=None):
    train, _, optimizer = parts()
    options = {"best": triggers.MinValueTrigger(key), "keep": None}
    with chainer_ext.LoopCheckpoint(out, train, optimizer, (1, "iteration"), **options) as run:
        for _ in run.epochs(3):
            for batch in run.batches():
                if run.iteration == crash_at:
                    raise Crash
                update(optimizer, batch)
                if run.iteration + 1 in scores:
                    run.report({"loss": scores[run.iteration + 1]})
    return [(each.iteration, each.score) for each in chainer_ext.checkpoints(out) if each.is_best]


@pytest.mark.parametrize("crash_at", [None, 5, 6])
def test_best_averages_only_what_every_iteration_reports(tmp_path, crash_at):
    """A training loss is judged by its epoch's mean, and a validation where it was made."""
    dense = dict(enumerate([5, 5, 0, 5, 3, 3, 3, 3, 4, 4, 4, 4], 1))
    for name, scores, best in [("dense", dense, (8, 3)), ("rare", {3: 5, 6: 1, 9: 2}, (6, 1))]:
        with contextlib.suppress(Crash):
            scored(tmp_path / name, "loss", scores, crash_at or 1)
        assert scored(tmp_path / name, "loss", scores) == [best]


def test_a_misspelt_key_is_named_once(tmp_path):
    """At the first interval's end, one warning lists the keys that have been reported."""
    with pytest.warns(RuntimeWarning, match=r"'los'.*\['loss'\]") as said:
        assert scored(tmp_path, "los", {2: 1.0, 6: 1.0}) == []
    assert len(said) == 1


def test_triggers_do_not_fire_at_a_takeover(tmp_path):
    """The first iteration after a snapshot is neither saved nor a milestone."""

    def trainer(out, limit):
        train, _, optimizer = parts(repeat=True)
        return Trainer(StandardUpdater(train, optimizer), (limit, "iteration"), str(tmp_path / out))

    old, new = trainer("old", 8), trainer("new", 14)
    old.extend(extensions.snapshot(filename="snapshot"), trigger=(8, "iteration"))
    old.run()
    chainer.serializers.load_npz(tmp_path / "old" / "snapshot", new)
    new.extend(chainer_ext.Checkpoint(milestones=(2, "epoch")))
    new.run()
    assert listed(tmp_path / "new") == [11, 14] and listed(tmp_path / "new", "is_milestone") == [14]
    assert saved(tmp_path / "old" / "snapshot") == weights(old.updater.get_optimizer("main").target)


def test_the_way_back_from_a_divergence(tmp_path):
    """A run of NaNs is refused by naming its last finite checkpoint, and a branch goes on."""

    def diverge(epoch, model):
        if epoch == 2:
            model.predictor[0].W.array.fill(numpy.nan)
        if epoch == 4:
            raise Crash

    def crash(epoch, model):
        if epoch == 3:
            raise Crash

    old, new = tmp_path / "old", tmp_path / "new"
    with pytest.warns(RuntimeWarning), pytest.raises(Crash):
        loop(old, 6, end=diverge)
    with pytest.raises(ValueError, match=r"(?s)NaN.*checkpoint-iter8"):
        loop(old, 6, allow_edits=True)
    before, origin = chainer_ext.checkpoints(old), old / "checkpoint-iter8.npz"
    with pytest.raises(ValueError, match="`out`"):
        loop(old, 6, resume=origin)
    with pytest.warns(RuntimeWarning, match="lr"), pytest.raises(Crash):
        loop(new, 6, 0.01, crash, resume=origin)
    with pytest.raises(ValueError, match="not branched"):
        loop(new, 6, 0.01, resume=old / "checkpoint-iter12.npz")
    seen, model = loop(new, 6, 0.01, resume=origin)
    assert seen == [3, 4, 5] and numpy.isfinite(weights(model)).all()
    assert chainer_ext.checkpoints(old) == before


@pytest.mark.parametrize("value", [None, "", 1])
def test_resume_is_a_bool_or_a_path(value):
    """An option that was left unset does not start a run afresh."""
    with pytest.raises(TypeError, match="resume"):
        chainer_ext.Checkpoint(resume=value)


def test_starting_afresh_sets_the_old_run_aside(tmp_path, capsys):
    """resume=False deletes nothing, and says where the old checkpoints are."""
    first = weights(loop(tmp_path, 2, resume=False)[1])
    loop(tmp_path, 1, 0.1, resume=False)
    loop(tmp_path, 1, 0.2, resume=False)
    assert "replaced-2" in capsys.readouterr().err and not (tmp_path / "replaced-3").exists()
    assert listed(tmp_path) == [4] and listed(tmp_path / "replaced-1") == [4, 8]
    assert saved(tmp_path / "replaced-1") == first


def test_a_folder_is_listed(tmp_path):
    """keep=None keeps all, and `checkpoints` shows them as a table."""
    assert chainer_ext.checkpoints(tmp_path / "none") == []
    loop(tmp_path, 5, keep=None, milestones=(2, "epoch"))
    records = chainer_ext.checkpoints(tmp_path)
    assert [each.epoch for each in records] == [1, 2, 3, 4, 5]
    assert listed(tmp_path, "is_milestone") == [8, 16] and listed(tmp_path, "is_final") == [20]
    assert records[0].path.exists() and len(str(records).splitlines()) == 6


@pytest.mark.parametrize("names", [["1/W", "1/b"], lambda name: name.startswith("1/")])
def test_a_plain_file_loads_without_its_head(tmp_path, names):
    """A file of save_npz loads into a network with another last layer, which is left alone."""
    model = parts()[1]
    chainer.serializers.save_npz(tmp_path / "model.npz", model)
    net = chainer.Sequential(chainer.links.Linear(5), chainer.links.Linear(5, 7, initialW=1))
    chainer_ext.load_weights(tmp_path / "model.npz", net, name="main/predictor", ignore_names=names)
    assert net[0].W.array.tolist() == weights(model) and (net[1].W.array == 1).all()


def test_an_edited_rate_wins_on_a_branch(tmp_path):
    """A branch takes the script's rate if that is edited, and else the rate of the run."""

    def script(out, lr, n, **options):
        train, _, optimizer = parts(lr)
        rates = []
        with chainer_ext.LoopCheckpoint(tmp_path / out, train, optimizer, **options) as run:
            for _ in run.epochs(n):
                rates.append(optimizer.lr)
                for batch in run.batches():
                    update(optimizer, batch)
                optimizer.lr /= 2
        return rates

    script("old", 0.4, 3)
    origin = tmp_path / "old" / "checkpoint-iter8.npz"
    assert script("same", 0.4, 4, resume=origin) == [0.1, 0.05]
    with pytest.warns(RuntimeWarning, match="lr"):
        assert script("new", 0.04, 4, resume=origin) == [0.04, 0.02]
    assert script("new", 0.04, 5, resume=origin) == [0.01]


def test_a_schedule_follows_the_edited_rate_of_a_branch(tmp_path):
    """Under one of Chainer's schedules, a branch has the rates that the edited script gives."""

    def script(out, lr, **options):
        train, _, optimizer = parts(lr, repeat=True)
        trainer = Trainer(StandardUpdater(train, optimizer), (8, "iteration"), str(tmp_path / out))
        rates = []
        trainer.extend(lambda _: rates.append(optimizer.lr), priority=999)
        trainer.extend(extensions.ExponentialShift("lr", 0.5), trigger=(3, "iteration"))
        trainer.extend(chainer_ext.Checkpoint((4, "iteration"), **options))
        trainer.run()
        return rates

    script("old", 0.4)
    with pytest.warns(RuntimeWarning, match="lr"):
        rates = script("new", 0.04, resume=tmp_path / "old" / "checkpoint-iter4.npz")
    assert rates == pytest.approx(script("whole", 0.04)[4:])


def test_a_first_score_of_nan_is_not_the_best(tmp_path):
    assert scored(tmp_path, "loss", {4: numpy.nan, 8: 2.0, 12: 3.0}) == [(8, 2.0)]


def test_under_a_trainer_the_best_is_the_model_that_was_validated(tmp_path):
    train, model, optimizer = parts(repeat=True)
    losses, seen = {3: 0.9, 6: 0.1, 9: 0.5, 12: 0.4}, {}

    def validate(trainer):
        seen[trainer.updater.iteration] = weights(model)
        chainer.report({"validation/loss": losses[trainer.updater.iteration]})

    trainer = Trainer(StandardUpdater(train, optimizer), (12, "iteration"), str(tmp_path))
    trainer.extend(validate, trigger=(3, "iteration"))
    trainer.extend(chainer_ext.Checkpoint(best=triggers.MinValueTrigger("validation/loss")))
    trainer.run()
    assert saved(tmp_path, best=True) == seen[6]


def test_an_infinity_is_refused_unless_the_user_names_that_checkpoint(tmp_path):
    def overflow(epoch, model):
        if epoch == 1:
            model.predictor[2].b.array[0] = -numpy.inf

    with pytest.warns(RuntimeWarning, match="infinity"):
        loop(tmp_path / "old", 2, end=overflow)
    with pytest.raises(ValueError, match=r"resume='.*checkpoint-iter4\.npz'"):
        loop(tmp_path / "old", 3)
    origin = tmp_path / "old" / "checkpoint-iter8.npz"
    assert loop(tmp_path / "new", 2, resume=origin, skip_finished=True)[0] == []


def test_a_branch_goes_on_after_its_origin_has_gone_and_a_folder_is_no_origin(tmp_path):
    loop(tmp_path / "old", 2)
    with pytest.raises(ValueError, match=r"checkpoints\(folder\)"):
        loop(tmp_path / "new", 3, resume=tmp_path / "old")
    origin = str(tmp_path / "old" / "checkpoint-iter4.npz")
    assert loop(tmp_path / "new", 3, resume=origin)[0] == [1, 2]
    shutil.rmtree(tmp_path / "old")
    assert weights(loop(tmp_path / "new", 4, resume=origin)[1]) == weights(
        loop(tmp_path / "w", 4)[1]
    )


def test_another_seed_goes_on_with_the_saved_one_and_warns(tmp_path):
    def run(out, seed, n):
        _, model, optimizer = parts()
        train = chainer_ext.SerialIterator(DATA, 10, seed=seed)
        with chainer_ext.LoopCheckpoint(tmp_path / out, train, optimizer) as run:
            for _ in run.epochs(n):
                for batch in run.batches():
                    update(optimizer, batch)
        return weights(model)

    run("cut", 1, 1)
    with pytest.warns(RuntimeWarning, match="seed=2.*saved seed, 1"):
        run("cut", 2, 2)
    assert run("cut", None, 3) == run("whole", 1, 3)


def test_a_save_asks_the_file_system_as_often_with_many_milestones_as_with_none(tmp_path):
    def calls_of_a_save(out, n_milestones):
        train, _, optimizer = parts(repeat=True)
        milestones = triggers.ManualScheduleTrigger(list(range(n_milestones + 1)), "iteration")
        with chainer_ext.LoopCheckpoint(
            out, train, optimizer, (1, "iteration"), milestones=milestones
        ) as run:
            while run.iteration < n_milestones + 6:
                update(optimizer, train.next())
                calls.clear()
                run.step()
            return sorted(calls)

    def note(event, arguments):
        if event.startswith(("os.", "open")) and tmp_path.name in str(arguments[:1]):
            calls.append(event)

    calls = []
    sys.addaudithook(note)
    found = calls_of_a_save(tmp_path / "many", 40)
    assert found == calls_of_a_save(tmp_path / "none", 0) and "open" in found
    assert not {"os.listdir", "os.scandir"} & set(found)


@pytest.mark.parametrize("target", ["link", "updater"])
def test_a_file_of_snapshot_object_loads_also_with_a_layer_that_has_no_size(target, tmp_path):
    train, model, optimizer = parts()
    with model.init_scope():
        model.unused = chainer.links.Linear(None, 2)
    source = model if target == "link" else StandardUpdater(train, optimizer)
    chainer.serializers.save_npz(str(tmp_path / "file"), source)
    numpy.random.seed(1)
    net = chainer.Sequential(chainer.links.Linear(5), chainer.links.Linear(5, 7, initialW=1))
    chainer_ext.load_weights(tmp_path / "file", net, name="main/predictor", ignore_names="1")
    assert net[0].W.array.tolist() == weights(model) and (net[1].W.array == 1).all()
    chainer_ext.load_weights(tmp_path / "file", model)
    with pytest.raises(ValueError, match="neither a checkpoint"):
        chainer_ext.load_weights(__file__, model)
