"""The table of LoaderReport. A clock that the test moves makes its figures exact."""

import re
import time

import chainer
import pytest
import threadpoolctl
from small_runs import assert_exact, script, table
from support import Multiprocess, Serial

import chainer_ext
from chainer_ext.systems import system


@pytest.fixture
def spend(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    def spend(seconds, result=None):
        clock[0] += seconds
        return result

    return spend


def report_of(spend, out, example=0.0, converter=0.0, sampling=0.0, kind=Serial):
    class Updater(chainer.training.StandardUpdater):
        def update_core(self):
            spend(1, super().update_core())

    def convert(batch, device):
        return spend(converter, chainer.dataset.concat_examples(batch))

    dataset = chainer.datasets.TransformDataset(table(), lambda row: spend(example, row))
    report = chainer_ext.LoaderReport()
    trainer = script(
        out,
        (2, "epoch"),
        iterator=lambda: kind(dataset, 4),
        updater=lambda *arguments: Updater(*arguments, convert),
        extensions=[report, (lambda _: spend(sampling), "sampling", (1, "epoch"))],
    )
    trainer.run()
    spend(99)
    return str(report)


@pytest.mark.parametrize("kind", [Serial, chainer.iterators.SerialIterator])
def test_the_shares_add_up_to_the_run(kind, spend, tmp_path):
    text = report_of(spend, tmp_path, example=0.5, converter=3, sampling=20, kind=kind)
    assert text.startswith("Where 100.0 s have gone")
    assert dict(re.findall(r"  (\S.*?) +([\d.]+)%", text)) == {
        "waiting for batches": "20.0",
        "the converter": "30.0",
        "the rest of the update": "10.0",
        "sampling": "40.0",
        "saves": "0.0",
    }


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({}, "does not matter"),
        ({"example": 1}, "tune"),
        ({"converter": 1}, "converter="),
        ({"sampling": 9}, "to sampling"),
    ],
)
def test_the_advice_follows_from_the_figures(options, advice, spend, tmp_path):
    assert advice in report_of(spend, tmp_path, **options).splitlines()[-1]


def test_the_advice_spares_the_copy_of_a_converted_batch(spend, tmp_path):
    advice = report_of(spend, tmp_path, converter=1).splitlines()[-1]
    name = re.search(r"the updater converter=chainer_ext\.(\w+)", advice)[1]
    with Multiprocess(table(), 4, converter=chainer.dataset.concat_examples) as iterator:
        batch = iterator.next()
    assert getattr(chainer_ext, name)(batch, -1)[0] is batch.arrays[0]
    assert chainer.dataset.concat_examples(batch, -1)[0] is not batch.arrays[0]


def test_blas_threads_beside_workers_are_pointed_out(tmp_path, monkeypatch):
    monkeypatch.setattr(system, "usable_cpus", lambda: 4)
    monkeypatch.setattr(
        threadpoolctl, "threadpool_info", lambda: [{"user_api": "blas", "num_threads": 4}]
    )
    report = chainer_ext.LoaderReport()
    script(
        tmp_path, iterator=lambda: Multiprocess(table(), 4, n_processes=1), extensions=[report]
    ).run()
    assert "OMP_NUM_THREADS=3" in str(report)


def test_timing_hides_no_extension_from_the_trainer_or_a_checkpoint(tmp_path):
    def make(out):
        shift = chainer.training.extensions.ExponentialShift("lr", 0.9)

        def look(trainer):
            assert trainer.get_extension("ExponentialShift") is shift

        return script(out, extensions=[chainer_ext.LoaderReport(), shift, look])

    assert_exact(make, tmp_path)
