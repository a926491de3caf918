"""What must stay small or flat: start-up, seeding, memory over time, and cost against size."""

import os

os.environ["OMP_NUM_THREADS"] = "1"  # Before NumPy loads.

import multiprocessing
import subprocess
import sys
from statistics import median

import chainer
import numpy
from contenders import CHAINER, bare, index_batches
from measure import memory, rate
from workloads import WORKLOADS


def build(name, length):
    images = numpy.random.default_rng(0).integers(256, size=(length, 28, 28), dtype="u1")
    return WORKLOADS[name].build(images, numpy.zeros(length, "i"))


def in_turn(*sources):
    """The median seconds a batch of each source."""
    rounds = [[1 / rate(source, 0.1) for source in sources] for _ in range(40)]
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


def seeding():
    dataset = chainer.datasets.TransformDataset(range(10**6), int)
    workload = WORKLOADS["arrays"]._replace(batch_size=1, collate=False)
    stock, ours = in_turn(*(CHAINER[name](dataset, workload, True) for name in ("stock", "step 1")))
    print(f"a serial batch of one trivial example: {ours * 1e6:.0f} us, stock {stock * 1e6:.0f} us")


def rows():
    """Where the time of the arrays workload goes."""
    dataset, workload = build("arrays", 60_000), WORKLOADS["arrays"]
    sources = {name: contender(dataset, workload, True) for name, contender in CHAINER.items()}
    sources["bare gather"] = bare(dataset, workload, True)
    x, t = dataset._datasets
    sources["bare gather, and a list of the dataset's rows"] = (
        (
            list(zip([x[i] for i in rows.tolist()], (labels := t.take(rows)).flat)),
            x.take(rows, 0),
            labels,
        )
        for rows in index_batches(dataset, workload, True)
    )
    sources["bare gather, and a list of the copy's rows"] = (
        (list(zip(a, b.flat)), a, b) for a, b in bare(dataset, workload, True)
    )
    times = in_turn(*sources.values())
    for name, time in zip(sources, times):
        print(f"arrays, {name}: {time * 1e6:.0f} us a batch, {times[0] / time:.1f} times stock")


def scaling(name):
    sources = [CHAINER["step 2"](build(name, n), WORKLOADS[name], True) for n in (60_000, 600_000)]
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
    seeding()
    rows()
    scaling("arrays")
    scaling("augment")
