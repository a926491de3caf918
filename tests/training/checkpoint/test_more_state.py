"""State that Chainer's snapshot leaves out is saved, or its loss is noticed."""

import functools
import json
import signal
import time
import types

import chainer
import chainer.functions as F
import chainer.links as L
import numpy
import pytest
from chainer.training import StandardUpdater, extensions, triggers
from small_runs import assert_exact, script, table, train, values
from support import run_ranks, run_script, write_script

import chainer_ext

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def noisy_script(out, declare=(), **options):
    """A layer keeps its state in a closure, which no checkpoint can see."""
    state = {"scale": numpy.ones(4, "f"), "rng": numpy.random.default_rng(0)}

    def layer(x):
        state["scale"] *= 0.9
        return x * state["scale"] + state["rng"].normal(size=4).astype("f")

    extra = {name: state[name] for name in declare}
    return script(
        out, net=lambda: chainer.Sequential(layer, L.Linear(4, 3)), extra=extra, **options
    )


def test_declared_arrays_and_generators(tmp_path):
    assert_exact(functools.partial(noisy_script, declare=["scale", "rng"]), tmp_path)


def test_a_declared_link_without_a_size(tmp_path):
    def make(out):
        other = chainer.Sequential(L.Linear(None, 2), L.BatchNormalization(axis=0))
        trainer = script(
            out, extensions=[lambda _: other(table()._datasets[0])], extra={"x": other}
        )
        trainer.other = other
        return trainer

    assert_exact(make, tmp_path, lambda trainer: values(trainer.model, trainer.other))


@pytest.mark.parametrize("value", [3, [object()], numpy.broadcast_to(1, 2), L.Linear])
def test_anything_else_cannot_be_declared(value):
    with pytest.raises(TypeError, match="'teacher'"):
        chainer_ext.Checkpoint(extra={"teacher": value})


class Summing(StandardUpdater):
    def update_core(self):
        optimizer = self.get_optimizer("main")
        if not self.iteration:
            optimizer.target.cleargrads()
        optimizer.target(*chainer_ext.concat_examples(self.get_iterator("main").next())).backward()
        if self.iteration % 3 == 2:
            optimizer.update()
            optimizer.target.cleargrads()


@pytest.mark.parametrize("every", [6, 7, 8])
def test_gradients_that_are_being_summed(every, tmp_path):
    assert_exact(functools.partial(script, updater=Summing, every=(every, "iteration")), tmp_path)


@pytest.mark.parametrize("updater", [StandardUpdater, Summing])
@pytest.mark.parametrize("declare", [["scale"], ["rng"]])
def test_state_that_is_not_declared_gives_one_warning(declare, updater, tmp_path):
    make = functools.partial(
        noisy_script, tmp_path, declare, updater=updater, every=(9, "iteration")
    )
    train(make(), until=17)
    iteration = 10 if updater is StandardUpdater else 12
    with pytest.warns(RuntimeWarning, match=f"iteration {iteration}: .*edited.*extra=") as caught:
        train(make(), until=17)
    assert len(caught) == 1
    assert train(make())[0] == 10  # The notes are now those of the second run.


def test_rounding_timings_and_cut_notes_are_no_departure(tmp_path):
    def make(factor):
        def net():  # The first bias has only noise for a gradient.
            layers = L.Linear(4, 5), L.BatchNormalization(5), L.Linear(5, 3)
            return chainer.Sequential(lambda x: x * numpy.float32(factor), *layers)

        timing = lambda _: chainer.report({"time": time.perf_counter()})  # noqa: E731
        return script(tmp_path, net=net, optimizer=chainer.optimizers.Adam, extensions=[timing])

    notes = tmp_path / ".notes-iter7.jsonl"
    train(make(1), until=13)
    first = notes.read_text()
    assert [json.loads(line)[0] for line in first.splitlines()] == [8, 9, 11]
    train(make(1 + 1e-6), until=13)
    assert notes.read_text() != first
    notes.write_text(notes.read_text()[:-30])
    assert train(make(1 + 1e-6))[0] == 8


def test_optimizers_that_take_turns_give_no_false_alarm(tmp_path):
    class InTurn(StandardUpdater):
        def __init__(self, iterator, optimizer):
            other = chainer.optimizers.Adam().setup(L.Classifier(L.Linear(4, 3)))
            super().__init__(iterator, {"main": optimizer, "other": other})

        def update_core(self):
            optimizer = self.get_optimizer("main" if self.iteration % 3 else "other")
            optimizer.update(optimizer.target, *self.converter(self.get_iterator("main").next()))

    assert_exact(functools.partial(script, updater=InTurn), tmp_path)


@pytest.mark.parametrize("as_method", [False, True])
def test_a_loss_function_that_is_a_link(as_method, tmp_path):
    def make(out):
        def updater(iterator, optimizer):
            whole.append(optimizer.target.predictor)
            model = L.Classifier(whole)
            return StandardUpdater(
                iterator, optimizer, loss_func=model.forward if as_method else model
            )

        whole = chainer.Sequential(L.BatchNormalization(4))
        trainer = script(out, updater=updater)
        function = trainer.updater.loss_func
        trainer.reporter.add_observer("whole", getattr(function, "__self__", function))
        trainer.whole = whole
        return trainer

    assert_exact(make, tmp_path, lambda trainer: values(trainer.whole))


def test_replicas_and_their_recurrent_state_in_a_tuple(tmp_path):
    class Cell(L.Linear):
        state = None

        def reset_state(self):
            self.state = None

        def forward(self, x):
            assert type(self.state or ()) is tuple
            h = super().forward(x) + sum(self.state or ())
            self.state = chainer.Variable(h.array / 2), chainer.Variable(h.array / 9)
            return h

    updater = functools.partial(chainer.training.ParallelUpdater, devices={"main": -1, "b": -1})
    assert_exact(functools.partial(script, net=lambda: Cell(4, 3), updater=updater), tmp_path)


def test_pytorchs_generator(tmp_path):
    torch = pytest.importorskip("torch")

    def net():
        torch.manual_seed(0)
        return chainer.Sequential(lambda x: x * torch.rand(4).numpy(), L.Linear(4, 3))

    assert_exact(functools.partial(script, net=net), tmp_path)


class Countdown:
    def __init__(self):
        self.left = numpy.array([15])

    def __call__(self, trainer):
        self.left -= 1
        return self.left[0] < 0

    def serialize(self, serializer):
        serializer("left", self.left)


class Either:
    def __init__(self, **parts):
        self.parts = parts

    def __call__(self, trainer):
        return any([part(trainer) for part in self.parts.values()])  # noqa: C419


@pytest.mark.parametrize("wrap", [lambda x: x, chainer_ext.AnyTrigger, lambda x: Either(one=x)])
def test_a_stop_trigger_of_any_name(wrap, tmp_path):
    assert_exact(lambda out: script(out, wrap(Countdown())), tmp_path)


def test_chainermns_early_stopping(tmp_path):
    from chainermn.extensions import MultiNodeEarlyStoppingTrigger

    alone = types.SimpleNamespace(rank=0, gather_obj=lambda x: [x], bcast_obj=lambda x: x)

    def make(out):
        stop = MultiNodeEarlyStoppingTrigger(alone, monitor="score", patience=2)
        scores = [1.0] * 5 + [9.0, 9.0, 0.0, 0.0, 0.0] + [2.0] * 99
        score = lambda t: chainer.report({"score": scores[t.updater.iteration - 1]})  # noqa: E731
        return script(out, stop, extensions=[score])

    assert_exact(make, tmp_path, lambda trainer: trainer.stop_trigger.actual_trigger.best)


def test_two_schedules_of_one_hyperparameter(tmp_path):
    def make(out):
        slow = (
            extensions.ExponentialShift("lr", 0.5),
            None,
            triggers.ManualScheduleTrigger(5, "iteration"),
        )
        warm_up = extensions.LinearShift("lr", (0.1, 0.5), (0, 9)), None, (2, "iteration")
        return script(
            out,
            extensions=[warm_up, slow, (extensions.StepShift("lr", 0.5, 1), None, (3, "epoch"))],
        )

    assert_exact(make, tmp_path)


def test_a_token_budget_that_the_run_changes(tmp_path):
    def make(out):
        sampler = chainer_ext.LengthBatchSampler([5] * 20, 20)
        iterator = functools.partial(chainer_ext.SerialIterator, table(), batch_sampler=sampler)
        change = lambda t: setattr(sampler, "max_tokens", {2: 10, 10: 25}[t.updater.iteration])  # noqa: E731
        when = triggers.ManualScheduleTrigger([2, 10], "iteration")
        return script(out, (30, "iteration"), iterator=iterator, extensions=[(change, None, when)])

    assert_exact(make, tmp_path)


def test_initializers_see_the_counters_and_may_make_state_or_set_the_dataset(tmp_path):
    class Average(chainer.training.Extension):
        def initialize(self, trainer):
            seen.append((trainer.updater.iteration, trainer.updater.epoch))
            self.mean = numpy.zeros(3)
            trainer.updater.get_iterator("main").dataset = table(12)

        def __call__(self, trainer):
            self.mean += trainer.model.predictor[2].b.array

        def serialize(self, serializer):
            serializer("mean", self.mean)

    seen, make = [], lambda out: script(out, extensions=[Average()])
    assert_exact(make, tmp_path, lambda t: values(t.model, t.get_extension("Average")))
    assert seen == [(0, 0), (0, 0), (7, 2)]


def test_an_initializer_sees_the_state_of_its_extension(tmp_path):
    class Cooling(chainer.training.Extension):
        temperature = 1.0

        def initialize(self, trainer):
            trainer.model.lossfun = lambda y, t, x=self.temperature: F.softmax_cross_entropy(
                y * x, t
            )

        def __call__(self, trainer):
            self.temperature *= 0.9
            self.initialize(trainer)

        def serialize(self, serializer):
            self.temperature = serializer("temperature", self.temperature)

    assert_exact(lambda out: script(out, extensions=[Cooling()]), tmp_path)


FORGETFUL = """
    import os, sys, chainer, chainer_ext, numpy
    communicator = __import__("chainermn").create_communicator("naive") if sys.argv[1:] else None
    scale = [1.0]
    def forward(x):
        scale[0] /= 2
        return x * scale[0]
    model = chainer.links.Classifier(chainer.Sequential(forward, chainer.links.Linear(2, 2)))
    dataset = chainer.datasets.TupleDataset(numpy.ones((8, 2), "f"), numpy.zeros(8, "i"))
    updater = chainer.training.StandardUpdater(
        chainer_ext.SerialIterator(dataset, 2), chainer.optimizers.SGD().setup(model))
    trainer = chainer.training.Trainer(updater, (6, "iteration"))
    trainer.extend(chainer_ext.Checkpoint((99, "epoch"), communicator=communicator))
    trainer.extend(lambda _: print(updater.iteration), "show")
    trainer.extend(lambda _: os.kill(os.getpid(), 15), "end", lambda _: updater.iteration == 3)
    trainer.run()
"""


def test_a_save_on_a_signal_leaves_a_note_too(tmp_path):
    first = run_script(tmp_path, FORGETFUL, check=False)
    assert (first.returncode, first.stdout, first.stderr) == (-signal.SIGTERM, "1\n2\n3\n", "")
    second = run_script(tmp_path, FORGETFUL)
    assert second.stdout == "4\n5\n6\n"
    assert "by iteration 4" in second.stderr


def test_each_rank_leaves_a_note_on_a_signal(tmp_path):
    run_ranks(write_script(tmp_path, FORGETFUL), "mpi", cwd=tmp_path, check=False)
    assert len(list(tmp_path.glob("result/.notes-iter3-rank?of2.jsonl"))) == 2
