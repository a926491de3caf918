"""Training, evaluating and resuming on a device."""

import functools
import os
import signal
import sys

import chainer
import chainer.functions as F
import chainer.links as L
import numpy
import pytest
from chainer.training import StandardUpdater, extensions, triggers
from small_runs import assert_exact, script, table, train, values
from support import ROOT, Serial, run, run_script

import chainer_ext

pytestmark = pytest.mark.gpu


def on(device):
    return functools.partial(StandardUpdater, converter=chainer_ext.concat_examples, device=device)


def test_the_log_and_the_evaluation_are_the_cpus(device, tmp_path):
    def log(where):
        trainer = script(
            tmp_path / str(where), (2, "epoch"), net=lambda: L.Linear(4, 3), updater=on(where)
        )
        test = Serial(table(7), 4, repeat=False)
        count = lambda x, t: t.size  # noqa: E731
        trainer.extend(chainer_ext.Evaluator(test, trainer.model, device=where, count=count))
        trainer.extend(chainer_ext.LoaderReport())
        trainer.extend(report := extensions.LogReport(["main/loss", "validation/main/loss"]))
        train(trainer)
        return [[entry["main/loss"], entry["validation/main/loss"]] for entry in report.log]

    numpy.testing.assert_allclose(log(device), log(-1), rtol=1e-4)


def test_early_stopping_and_a_normalization_without_a_size_resume(device, tmp_path):
    def make(out):
        net = lambda: chainer.Sequential(L.Linear(4, 3), L.BatchNormalization(axis=0))  # noqa: E731
        stop = triggers.EarlyStoppingTrigger(patience=1, max_trigger=(4, "epoch"))
        return script(out, stop, net=net, updater=on(device))

    with chainer.using_device(device):  # Chainer compares the losses on the current device.
        assert_exact(make, tmp_path, lambda t: (values(t.model), float(t.stop_trigger.best)))


def test_declared_arrays_and_recurrent_state_stay_on_their_device(device, tmp_path):
    class Cell(L.Linear):
        h = None

        def reset_state(self):
            self.h = None

        def forward(self, x):
            y = super().forward(x) if self.h is None else super().forward(x) + self.h
            self.h = chainer.Variable(y.array)
            return y

    def make(out):
        total = chainer.get_device(device).send(numpy.zeros(3, "f"))
        trainer = script(out, net=lambda: Cell(4, 3), updater=on(device), extra={"total": total})
        trainer.extend(lambda t: total.set(total.get() + t.model.predictor.b.array.get()))
        trainer.total = total
        return trainer

    with chainer.using_device(device):
        assert_exact(
            make, tmp_path, lambda trainer: (values(trainer.model), trainer.total.tolist())
        )


@pytest.mark.parametrize("device", [1], indirect=True)
def test_dropout_on_both_devices_of_a_parallel_updater_resumes(device, tmp_path):
    class Dropped(L.Linear):
        def forward(self, x):
            return super().forward(F.dropout(x))

    def make(out):
        for number in (0, device):
            with chainer.using_device(number):
                chainer.backends.cuda.cupy.random.seed(number)
        devices = {"main": 0, "second": device}
        return script(
            out,
            net=lambda: Dropped(4, 3),
            updater=functools.partial(chainer.training.ParallelUpdater, devices=devices),
        )

    assert_exact(make, tmp_path)


def test_a_killed_run_with_dropout_resumes_exactly(device, tmp_path):
    source = """
        import functools, os, sys, chainer, cupy, small_runs
        out, device, killed_at = sys.argv[1], *map(int, sys.argv[2:])
        chainer.get_device(device).use()
        cupy.random.seed(0)
        updater = functools.partial(chainer.training.StandardUpdater, device=device)
        trainer = small_runs.script(out, updater=updater)
        kill = lambda t: t.updater.iteration == killed_at and os.kill(os.getpid(), 9)
        small_runs.train(trainer, look=kill)
        print(sorted(small_runs.values(trainer.model)[0].items()))
    """
    path = os.pathsep.join([str(ROOT / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])])
    attempt = functools.partial(
        run_script, tmp_path, source, env={**os.environ, "PYTHONPATH": path}
    )
    assert attempt("parts", device, 12, check=False).returncode == -signal.SIGKILL
    resumed = attempt("parts", device, 0)
    assert resumed.stdout == attempt("whole", device, 0).stdout
    assert resumed.stderr == "Resuming from parts/checkpoint-iter7.npz\n"


def test_predict(device):
    link, x = L.Linear(4, 3), table(9)._datasets[0]
    expected = link(x).array
    found = chainer_ext.predict(link.to_device(device), Serial(x, 4, repeat=False), device=device)
    assert type(found) is numpy.ndarray
    numpy.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-6)


def test_describe(device):
    x = chainer.get_device(device).send(numpy.array([[1.0], [numpy.nan]]))
    assert list(chainer_ext.describe(x).problems) == [1]


def test_the_benchmark_runs_to_its_end():
    assert run(sys.executable, ROOT / "benchmarks/gpu.py", "--small").stdout.count("target") == 5
