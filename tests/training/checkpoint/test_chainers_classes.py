"""Every optimizer, stateful link, trigger and extension that Chainer ships resumes exactly."""

import functools
import inspect
import io
import operator

import chainer
import chainer.functions as F
import chainer.link_hooks
import chainer.links as L
import numpy
import pytest
from chainer.training import extensions as E
from chainer.training import triggers as T
from small_runs import assert_exact, script, table, values

import chainer_ext

EVERY_3 = (3, "iteration")


def public_classes(module, is_wanted=lambda kind: True):
    members = inspect.getmembers(module, inspect.isclass)
    return {name for name, kind in members if name[0] != "_" and is_wanted(kind)}


@pytest.mark.parametrize("name", sorted(public_classes(chainer.optimizers)))
def test_optimizers(name, tmp_path):
    kind = getattr(chainer.optimizers, name)
    assert_exact(functools.partial(script, optimizer=kind, net=lambda: L.Linear(None, 3)), tmp_path)


@pytest.mark.parametrize("name", sorted(public_classes(chainer.optimizer_hooks)))
def test_optimizer_hooks(name, tmp_path):
    def make(out):
        trainer, arguments = script(out), (-0.1, 0.1) if "Hard" in name else (0.01,)
        trainer.optimizer.add_hook(getattr(chainer.optimizer_hooks, name)(*arguments))
        return trainer

    assert_exact(make, tmp_path)


def normalized(link, **options):
    return link.add_hook(chainer.link_hooks.SpectralNormalization(**options))


LINKS = {
    "LSTM": lambda: L.LSTM(None, 4),
    "GRU": lambda: L.GRU(4, 4),
    "StatefulGRU": lambda: L.StatefulGRU(4, 4),
    "StatefulMGU": lambda: L.StatefulMGU(4, 4),
    "StatefulPeepholeLSTM": lambda: L.StatefulPeepholeLSTM(4, 4),
    "StatefulZoneoutLSTM": lambda: L.StatefulZoneoutLSTM(4, 4),
    "BatchNormalization": lambda: L.BatchNormalization(4),
    "BatchNormalization, no size": lambda: L.BatchNormalization(axis=0),
    "BatchRenormalization": lambda: L.BatchRenormalization(4, 3, 5),
    "DecorrelatedBatchNormalization": lambda: L.DecorrelatedBatchNormalization(4, 2),
    "SimplifiedDropconnect": lambda: L.SimplifiedDropconnect(4, 4),
    "spectral": lambda: normalized(L.Linear(4, 4)),
    "spectral, no size": lambda: normalized(L.Linear(None, 4)),
    "spectral, no size, with gamma": lambda: normalized(L.Linear(None, 4), use_gamma=True),
}


class Truncated(chainer.Chain):
    def __init__(self, link):
        super().__init__()
        with self.init_scope():
            self.inner, self.out = link, L.Linear(4, 3)

    def forward(self, x):
        for value in vars(self.inner).values():
            if type(value) is chainer.Variable:
                value.unchain()
        return self.out(F.tanh(self.inner(x)))


@pytest.mark.parametrize("name", LINKS)
def test_stateful_links(name, tmp_path):
    assert_exact(functools.partial(script, net=lambda: Truncated(LINKS[name]())), tmp_path)


TRIGGERS = {
    "BestValueTrigger": lambda: T.BestValueTrigger("main/loss", operator.gt, EVERY_3),
    "EarlyStoppingTrigger": lambda: T.EarlyStoppingTrigger(EVERY_3, patience=2),
    "IntervalTrigger": lambda: T.IntervalTrigger(0.7, "epoch"),
    "ManualScheduleTrigger": lambda: T.ManualScheduleTrigger([2, 7, 15], "iteration"),
    "MaxValueTrigger": lambda: T.MaxValueTrigger("main/loss", EVERY_3),
    "MinValueTrigger": lambda: T.MinValueTrigger("main/loss", EVERY_3),
    "OnceTrigger": T.OnceTrigger,
    "TimeTrigger": lambda: T.TimeTrigger(999),
}


@pytest.mark.parametrize("wrap", [lambda x: x, chainer_ext.AnyTrigger, lambda x: lambda t: x(t)])
@pytest.mark.parametrize("name", TRIGGERS)
def test_triggers(name, wrap, tmp_path):
    def make(out):
        return script(
            out, extensions=[(E.ExponentialShift("lr", 0.5), None, wrap(TRIGGERS[name]()))]
        )

    assert_exact(make, tmp_path)


def evaluation():
    return chainer_ext.SerialIterator(table(6), 4, repeat=False)


EXTENSIONS = {
    "DumpGraph": lambda _: E.DumpGraph("main/loss"),
    "Evaluator": lambda model: E.Evaluator(evaluation(), model),
    "ExponentialShift": lambda _: E.ExponentialShift("lr", 0.9),
    "FailOnNonNumber": lambda _: E.FailOnNonNumber(),
    "InverseShift": lambda _: E.InverseShift("lr", 0.1, 1),
    "LinearShift": lambda _: E.LinearShift("lr", (0.1, 0.01), (2, 15)),
    "LogReport": lambda _: E.LogReport(filename="other", trigger=EVERY_3),
    "MicroAverage": lambda _: E.MicroAverage("number", "number", "one", EVERY_3),
    "MultistepShift": lambda _: E.MultistepShift("lr", 0.5, [3, 10], 0.1),
    "ParameterStatistics": lambda model: E.ParameterStatistics(model, trigger=EVERY_3),
    "PlotReport": lambda _: E.PlotReport(["main/loss"], trigger=(16, "iteration")),
    "PolynomialShift": lambda _: E.PolynomialShift("lr", 2, 30),
    "PrintReport": lambda _: E.PrintReport(["epoch"], E.LogReport(filename="own"), io.StringIO()),
    "ProgressBar": lambda _: E.ProgressBar(update_interval=5, out=io.StringIO()),
    "StepShift": lambda _: E.StepShift("lr", 0.5, 4),
    "VariableStatisticsPlot": lambda model: E.VariableStatisticsPlot(
        model, 3, trigger=(9, "epoch")
    ),
    "WarmupShift": lambda _: E.WarmupShift("lr", 0.001, 10, 0.1),
    "observe_lr": lambda _: E.observe_lr(),
    "snapshot": lambda _: E.snapshot(),
    "snapshot_object": lambda model: E.snapshot_object(model, "model"),
    "unchain_variables": lambda _: E.unchain_variables(),
}


@pytest.mark.parametrize("name", EXTENSIONS)
def test_extensions(name, tmp_path):
    def make(out):
        trainer = script(out, extensions=[E.LogReport(trigger=(4, "iteration"))])
        trainer.extend(lambda _: chainer.report({"number": numpy.float32(2)}), priority=400)
        trainer.extend(EXTENSIONS[name](trainer.model), "tested")
        return trainer

    def result(trainer):
        log = [{**entry, "elapsed_time": 0} for entry in trainer.get_extension("LogReport").log]
        return values(trainer.model), log, getattr(trainer.get_extension("tested"), "_data", None)

    assert_exact(make, tmp_path, result)


def test_the_tables_are_complete():
    def is_stateful(kind):
        return hasattr(kind, "reset_state") or "BatchNorm" in kind.__name__

    assert public_classes(L, is_stateful) <= set(LINKS)
    assert public_classes(T) == set(TRIGGERS)
    assert public_classes(E) - {"dump_graph"} <= set(EXTENSIONS)
