"""What must stay small or flat: start-up, seeding, memory over time, and cost against size."""

import os

os.environ["OMP_NUM_THREADS"] = "1"  # Before NumPy loads.

import multiprocessing
import subprocess
import sys
from statistics import median

import chainer
import numpy
import psutil
from chainer.datasets import TransformDataset
from contenders import ITERATORS, bare
from measure import memory, rate, seconds
from runs import Records
from workloads import WORKLOADS

import chainer_ext


def build(name, length):
    images = numpy.random.default_rng(0).integers(256, size=(length, 28, 28), dtype="u1")
    return WORKLOADS[name].build(images, numpy.zeros(length, "i"))


def in_turn(*sources):
    """The median microseconds a batch of each source."""
    rounds = [[1e6 / rate(source, 0.05) for source in sources] for _ in range(15)]
    return numpy.median(rounds, axis=0)


def hook():
    code = """if True:
        import os, time, _chainer_ext_bundle as hook
        del os.environ["CHAINER_EXT_HOOK"]
        began = time.perf_counter()
        hook.start()
        print(time.perf_counter() - began)
    """
    options = {"env": {**os.environ, "CHAINER_EXT_HOOK": "0"}}
    times = [
        float(subprocess.check_output([sys.executable, "-c", code], **options)) for _ in range(9)
    ]
    print(f"the start-up hook takes {median(times) * 1e3:.1f} ms")


def each_batch():
    dataset = TransformDataset(range(10**6), int)
    workload = WORKLOADS["arrays"]._replace(batch_size=1, collate=False)
    sources = [ITERATORS[way, "serial"](dataset, workload, True) for way in ("swapped", "Chainer")]
    print(
        "a serial batch of one trivial example: {:.0f} us, Chainer's {:.0f}".format(
            *in_turn(*sources)
        )
    )
    arguments = build("arrays", 60_000), WORKLOADS["arrays"], True
    times = in_turn(ITERATORS["ours", "serial"](*arguments), bare(*arguments))
    print("a batch of the arrays workload: {:.0f} us, the bare gather {:.0f}".format(*times))


def computed_examples():
    """What the serial class adds to a batch of 64, where the dataset's code gives stored things."""
    vocabulary = {f"word{number}": number for number in range(20_000)}
    matrix = numpy.ones((1000, 1000), "f")
    datasets = {
        "a stored JSON record": Records(10_000),
        "one vocabulary": TransformDataset(range(10**4), lambda i: (i, vocabulary)),
        "one matrix of 4 MB": TransformDataset(range(10**4), lambda i: (i, matrix)),
    }
    for name, dataset in datasets.items():
        ours, stock = in_turn(
            chainer_ext.SerialIterator(dataset, 64), chainer.iterators.SerialIterator(dataset, 64)
        )
        print(f"each example has {name}: {ours:.0f} us a batch, Chainer's {stock:.0f}")


def looking_for_edits():
    datasets = {
        "Fashion-MNIST as floats": build("arrays", 60_000),
        "1 GB of arrays": numpy.ones((250_000, 1000), "f"),
        "10,000 JSON records": Records(10_000),
        "100,000 dicts": [{"tokens": [1, 2], "label": i} for i in range(100_000)],
    }
    for name, dataset in datasets.items():
        with chainer_ext.MultiprocessIterator(dataset, 100, False, False) as iterator:
            iterator.next()
            looking = median(seconds(iterator._follow_edits) for _ in range(5))
        print(f"looking for edits in {name} takes {looking * 1e3:.0f} ms a pass")


def starting_a_worker():
    def cpu_seconds():
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        return sum(sum(process.cpu_times()[:4]) for process in family)

    costs = []
    for _ in range(4):  # The first starts the server.
        before = cpu_seconds()
        options = {"n_processes": 1, "start_method": "forkserver"}
        with chainer_ext.MultiprocessIterator(range(9), 1, **options) as iterator:
            iterator.next()
        costs.append(cpu_seconds() - before)
    print(f"one more worker from a fork server takes {median(costs[1:]):.2f} s of CPU time")


def scaling(name, kind):
    sources = [
        ITERATORS["ours", kind](build(name, n), WORKLOADS[name], True) for n in (60_000, 600_000)
    ]
    small, large = in_turn(*sources)
    print(f"{name}: a batch costs {large / small:.2f} times as much at 10 times the size")
    sizes = []
    for _ in range(5):
        sizes.append(f"{memory() / 1e6:.0f}")
        for _ in range(2500):
            next(sources[0])
    print(f"{name}: MB in all processes, every 2,500 batches: {', '.join(sizes)}")


if __name__ == "__main__":
    multiprocessing.set_start_method("fork")
    hook()
    each_batch()
    computed_examples()
    looking_for_edits()
    scaling("arrays", "serial")
    scaling("augment", "processes")
    starting_a_worker()
