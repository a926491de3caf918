"""What users' own updaters, extensions and loops hold."""

import math
import random
import signal
import sys

import chainer
import numpy
import pytest
from small_runs import assert_exact, loop, script, table, train, values
from support import Serial, posix_only, run_script

import chainer_ext

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


class Averaging(chainer.training.StandardUpdater):
    def __init__(self, iterator, optimizer):
        super().__init__(iterator, optimizer)
        self.copies = {"average": optimizer.target.copy("copy")}
        self.rate = 1.0

    def update_core(self):
        super().update_core()
        self.rate *= 0.9
        for mean, now in zip(
            self.copies["average"].params(), self._optimizers["main"].target.params()
        ):
            mean.array += self.rate * (now.array - mean.array)


def test_an_updaters_numbers_and_links_are_saved(tmp_path):
    assert_exact(
        lambda out: script(out, updater=Averaging),
        tmp_path,
        lambda trainer: (trainer.updater.rate, values(trainer.updater.copies["average"])),
    )


class KeepBest(chainer.training.Extension):
    def __init__(self):
        self.lowest, self.best = math.inf, None

    def __call__(self, trainer):
        if (loss := abs(trainer.updater.iteration - 3)) < self.lowest:
            self.lowest, self.best = loss, trainer.model.copy("copy")


def test_a_hand_written_saver_keeps_its_best_model(tmp_path):
    assert_exact(
        lambda out: script(out, extensions=[KeepBest()]),
        tmp_path,
        lambda trainer: values(trainer.get_extension("KeepBest").best),
    )


def test_a_serialize_method_that_takes_a_path_is_not_called(tmp_path):
    class Vocabulary:
        def serialize(self, path):
            raise AssertionError(path)

    vocabulary = Vocabulary()
    assert_exact(lambda out: script(out, extensions=[lambda _: vocabulary]), tmp_path)


def test_a_hook_that_the_run_has_added_is_restored(tmp_path):
    def add(trainer):
        if trainer.updater.iteration == 3:
            trainer.optimizer.add_hook(chainer.optimizer_hooks.WeightDecay(0.1))

    assert_exact(lambda out: script(out, extensions=[add]), tmp_path)


def test_a_schedule_that_starts_over_is_noticed_although_its_effect_is_below_rounding(tmp_path):
    def make():
        steps = iter(range(99))

        def anneal(trainer):
            trainer.optimizer.lr = 0.01 - 1e-13 * next(steps)

        return script(tmp_path, extensions=[anneal])

    train(make(), 12)
    with pytest.warns(RuntimeWarning, match="lr"):
        train(make())


def test_plain_state_is_loaded_in_place_without_a_pickle(tmp_path):
    def run(out, until=None):
        state, history, generator = {"lowest": math.inf, "name": None}, [], random.Random(0)

        def observe(iteration):
            history.append([generator.random(), numpy.full(2, iteration)])
            state.update(lowest=-iteration, name=f"é{iteration}", **{f"at {iteration}": True})

        loop(out, until=until, observe=observe, extra={"a": state, "b": history, "c": generator})
        return repr((state, history))

    run(tmp_path / "cut", 12)
    assert run(tmp_path / "cut") == run(tmp_path / "whole")
    with numpy.load(tmp_path / "cut" / "checkpoint-iter18.npz", allow_pickle=False) as file:
        assert not any(file[key].dtype.hasobject for key in file.files)
    with pytest.raises(TypeError, match="odd"):
        loop(tmp_path / "odd", extra={"odd": {"x": object()}})


def test_a_loop_takes_dicts_and_checks_its_resume(tmp_path):
    def run(out, until):
        numpy.random.seed(0)
        iterators = {name: Serial(table(), 4) for name in ("main", "other")}
        optimizers = {
            name: chainer.optimizers.Adam().setup(
                chainer.links.Classifier(chainer.links.Linear(4, 3))
            )
            for name in iterators
        }
        with chainer_ext.LoopCheckpoint(out, iterators, optimizers, allow_edits=True) as run:
            while iterators["main"].epoch < until:
                for name, optimizer in optimizers.items():
                    optimizer.update(
                        optimizer.target, *chainer_ext.concat_examples(iterators[name].next())
                    )
                run.step()
        with pytest.raises(RuntimeError, match="within"):
            run.step()
        return values(*[each.target for each in optimizers.values()])

    run(tmp_path / "cut", 1)
    assert run(tmp_path / "cut", 3) == run(tmp_path / "whole", 3)


def test_a_loop_that_departs_from_the_interrupted_one_gets_a_warning(tmp_path):
    def run(until):
        steps = iter(range(99))  # State that nobody saves.
        loop(tmp_path, until=until, observe=lambda _: numpy.random.seed(next(steps)))

    run(12)
    with pytest.warns(RuntimeWarning, match="depart"):
        run(None)


SIGNALLED = """
    import os, signal, sys, warnings, chainer, numpy, chainer_ext
    warnings.simplefilter("error", RuntimeWarning)
    kind, out, at = sys.argv[1], sys.argv[2], int(sys.argv[3])
    numpy.random.seed(0)
    x = numpy.random.randn(20, 4).astype("f")
    batches, _ = chainer_ext.make_iterators((x, (x[:, 0] > 0).astype("i")), None, 4)
    model = chainer.links.Classifier(chainer.links.Linear(4, 2))
    optimizer = chainer.optimizers.Adam().setup(model)

    def preempt(iteration):
        if iteration == at:
            signal.raise_signal(getattr(signal, "SIGBREAK", signal.SIGTERM))

    if kind == "loop":
        with chainer_ext.LoopCheckpoint(out, batches, optimizer) as run:
            while batches.epoch < 4:
                optimizer.update(model, *chainer_ext.concat_examples(batches.next()))
                preempt(run.iteration + 1)
                run.step()
    else:
        updater = chainer.training.StandardUpdater(batches, optimizer)
        trainer = chainer.training.Trainer(updater, (4, "epoch"), out)
        trainer.extend(chainer_ext.Checkpoint())
        restore = lambda: model.predictor.W.array.__imul__(2)  # As if it put the best weights back.
        with_finalizer = chainer.training.make_extension(finalizer=restore)
        trainer.extend(with_finalizer(lambda _: preempt(updater.iteration)))
        trainer.run()
    print(model.predictor.W.array.tolist())
"""


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["trainer", "loop"])
def test_a_signal_saves_and_the_run_resumes_without_a_false_alarm(kind, tmp_path):
    ended = run_script(tmp_path, SIGNALLED, kind, "cut", 7, check=False)
    assert ended.returncode == -signal.SIGTERM or (sys.platform == "win32" and ended.returncode)
    assert (tmp_path / "cut" / "checkpoint-iter7.npz").exists()
    resumed, whole = (run_script(tmp_path, SIGNALLED, kind, out, 0) for out in ("cut", "whole"))
    assert resumed.stdout == whole.stdout


@posix_only
@pytest.mark.slow
def test_a_signal_to_the_whole_job_saves_while_a_fork_servers_worker_starts(tmp_path):
    source = """
        import os, signal, chainer, numpy, chainer_ext

        def preempt(worker):
            if os.path.exists("armed"):
                os.remove("armed")
                os.killpg(os.getpgid(0), signal.SIGTERM)

        if __name__ == "__main__":
            rows = [(numpy.ones(4, "f"), numpy.int32(0))] * 20
            options = {"start_method": "forkserver", "worker_init": preempt, "maxtasksperchild": 2}
            batches = chainer_ext.MultiprocessIterator(rows, 10, n_processes=1, **options)
            model = chainer.links.Classifier(chainer.links.Linear(4, 2))
            optimizer = chainer.optimizers.SGD().setup(model)
            updater = chainer.training.StandardUpdater(batches, optimizer)
            trainer = chainer.training.Trainer(updater, (99, "epoch"))
            trainer.extend(chainer_ext.Checkpoint((999, "epoch")))
            trainer.extend(lambda _: updater.iteration == 1 and open("armed", "w").close())
            trainer.run()
    """
    ended = run_script(tmp_path, source, check=False, start_new_session=True)
    assert ended.returncode == -signal.SIGTERM
    assert any((tmp_path / "result").glob("checkpoint-*.npz"))


def test_a_checkpoint_that_somebody_has_open_does_not_end_the_run(tmp_path):
    train(script(tmp_path, keep=1), until=8)
    with open(tmp_path / "checkpoint-iter7.npz", "rb"):  # Windows cannot delete it now.
        assert train(script(tmp_path, keep=1))[-1] == 18
    train(script(tmp_path, (19, "iteration"), keep=1))
    assert [path.name for path in tmp_path.glob("checkpoint-*.npz")] == ["checkpoint-iter19.npz"]
