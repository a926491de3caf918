"""The cost of pack against plain iteration, and of Checkpoint against Chainer's snapshot."""

import os

os.environ["OMP_NUM_THREADS"] = "1"  # Before NumPy loads.

import contextlib
import functools
import io
import shutil
import tempfile
import time
from pathlib import Path
from statistics import median
from unittest import mock

import chainer
import numpy
from chainer.training.triggers import EarlyStoppingTrigger, IntervalTrigger
from measure import seconds
from workloads import Pictures, mlp_optimizer, sentences

import chainer_ext


def iterate(dataset, batch_size):
    with chainer_ext.MultiprocessIterator(dataset, batch_size, False, False) as iterator:
        for _ in iterator:
            pass


def packing(folder):
    images = numpy.random.default_rng(0).integers(64, size=(60000, 28, 28), dtype="u1")
    for name, dataset, size in (
        ("pictures", Pictures(images, 3200), 32),
        ("sentences", sentences(), 64),
    ):
        for path in (None, folder / name):
            ratios = []
            for _ in range(3):
                shutil.rmtree(folder / name, ignore_errors=True)
                with mock.patch("chainer_ext.systems.system.flush_file"):
                    ratios.append(
                        seconds(iterate, dataset, size) / seconds(chainer_ext.pack, dataset, path)
                    )
            where = "on disk, the flush aside" if path else "in memory"
            print(f"pack, {name} {where}: {median(ratios):.2f} of the iterator's speed, target 0.8")
    for size in (1000, 1_000_000):
        chainer_ext.pack(numpy.zeros((size, 32), "f"), folder / str(size))
        times = [seconds(chainer_ext.PackedDataset, folder / str(size)) for _ in range(20)]
        print(f"a folder of {size:,} examples opens in {median(times) * 1e3:.2f} ms")


def comparing(folder):
    images = numpy.random.default_rng(0).integers(64, size=(60000, 28, 28), dtype="u1")
    sources = {
        "pictures": Pictures(images, 3200),
        "sentences": sentences(),
        "a million rows": numpy.zeros((10**6, 32), "f"),
    }
    for name, dataset in sources.items():
        cached = functools.partial(chainer_ext.pack, dataset, folder / "cache", exist_ok=True)
        packed = seconds(cached, version=name)
        with contextlib.redirect_stderr(io.StringIO()):
            compared = seconds(cached)
        opened = seconds(cached, version=name)
        print(
            f"{name}: a comparison in full takes {compared / packed:.2f} of packing's time, "
            f"and opening by its version {opened * 1e3:.0f} ms"
        )


def saving(folder, width, beside=None):
    """`beside` is a name, and something large that the dataset holds."""

    def run(extension):
        shutil.rmtree(folder, ignore_errors=True)
        links = [chainer.links.Linear(width, width) for _ in range(3)]
        optimizer = chainer.optimizers.Adam().setup(
            chainer.links.Classifier(chainer.Sequential(*links))
        )
        x = numpy.random.randn(1000, width).astype("f")
        dataset = chainer.datasets.TupleDataset(x, numpy.zeros(1000, "i"))
        dataset.beside = beside and beside[1]
        iterator = chainer_ext.SerialIterator(dataset, 8)
        updater = chainer.training.StandardUpdater(iterator, optimizer)
        trainer = chainer.training.Trainer(updater, (saves + 1, "iteration"), str(folder))
        trainer.extend(extension, "save", (1, "iteration"))
        trainer.extend(lambda _: times.append(time.perf_counter()), "clock")
        times = []
        with mock.patch("chainer_ext.systems.system.flush_file"):
            trainer.run()
        return median(numpy.diff(times))

    saves = 3 if width > 100 or beside else 100
    where = f" beside {beside[0]}" if beside else ""
    costs = []
    for _ in range(1 if beside else 5):
        idle = run(lambda _: None)
        snapshot = chainer.training.extensions.snapshot()
        costs.append((run(chainer_ext.Checkpoint()) - idle, run(snapshot) - idle))
    print(
        f"Checkpoint, {3 * width * (width + 1):,} weights{where}: "
        f"{median(ours for ours, _ in costs) * 1e3:.1f} ms, "
        f"{median(ours / stock for ours, stock in costs):.2f} of the cost of snapshot"
    )


def between_saves(folder, stop, extension=chainer_ext.Checkpoint):
    """The time of an epoch of the benchmark's MLP that lies outside ``update_core``."""

    class Timed(chainer.training.StandardUpdater):
        def update_core(self):
            began = time.perf_counter()
            super().update_core()
            if self.epoch == 1:  # From the first update after a save to the last before the next.
                self.marks.append((began, time.perf_counter()))

    def share(*extensions):
        shutil.rmtree(folder, ignore_errors=True)
        iterator = chainer_ext.SerialIterator(dataset, 128, converter=chainer_ext.concat_examples)
        updater = Timed(iterator, mlp_optimizer(), chainer_ext.concat_examples)
        updater.marks = []
        chainer.training.Trainer(updater, stop(), str(folder), extensions).run()
        starts, ends = numpy.array(updater.marks[1:]).T
        return (ends[-1] - starts[0]) / (ends - starts).sum()

    x = numpy.random.rand(60000, 784).astype("f")
    dataset = chainer.datasets.TupleDataset(x, x[:, :10].argmax(1).astype("i"))
    added = median(share(extension()) - share() for _ in range(3))
    print(f"{extension.__name__}, until {type(stop()).__name__}: adds {added:.1%} to an iteration")


def between_a_loops_saves(folder):
    shutil.rmtree(folder, ignore_errors=True)
    optimizer = mlp_optimizer()
    x = numpy.random.rand(60000, 784).astype("f")
    batches, _ = chainer_ext.make_iterators((x, x[:, :10].argmax(1).astype("i")), None, 128)
    updates = steps = 0
    with chainer_ext.LoopCheckpoint(folder, batches, optimizer, (9, "epoch")) as run:
        while batches.epoch < 2:
            arrays = chainer_ext.concat_examples(batches.next())
            updates += seconds(optimizer.update, optimizer.target, *arrays)
            steps += seconds(run.step)
    print(f"LoopCheckpoint: adds {steps / updates:.1%} to an iteration")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=".") as name:
        packing(Path(name))
        comparing(Path(name))
        saving(Path(name, "run"), 10)
        saving(Path(name, "run"), 600)
        saving(Path(name, "run"), 10, ("1 GB of arrays", numpy.ones((250_000, 1000), "f")))
        records = [{"ids": [n, n + 1], "label": n % 10} for n in range(10**6)]
        saving(Path(name, "run"), 10, ("a million records", records))
        del records
        between_saves(Path(name, "run"), lambda: IntervalTrigger(2, "epoch"))
        between_saves(Path(name, "run"), lambda: EarlyStoppingTrigger(max_trigger=(2, "epoch")))
        between_saves(
            Path(name, "run"), lambda: IntervalTrigger(2, "epoch"), chainer_ext.LoaderReport
        )
        between_a_loops_saves(Path(name, "run"))
