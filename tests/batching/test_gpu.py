"""The GPU path against the CPU's results."""

import chainer
import numpy
import pytest
from support import Computed, Multiprocess, Serial, assert_same

from chainer_ext import BootstrapDataset, concat_examples, unwrap_batch

pytestmark = pytest.mark.gpu

X = numpy.arange(100 * 600, dtype="f").reshape(100, 600)
T = numpy.arange(100, dtype="i")


def to_gpu(array):
    return chainer.backends.cuda.to_gpu(array, 0)


def to_cpu(nest):
    if isinstance(nest, dict):
        return {key: to_cpu(value) for key, value in nest.items()}
    if isinstance(nest, (list, tuple)):
        return type(nest)(map(to_cpu, nest))
    assert isinstance(nest, chainer.backends.cuda.ndarray)
    return nest.get()


@pytest.mark.parametrize("converter", [None, concat_examples])
def test_resident_columns_are_gathered_on_the_device(converter):
    def batches(x, t):
        dataset = chainer.datasets.SubDataset(chainer.datasets.TupleDataset(x[:, ::2], t), 5, 95)
        iterator = Serial(dataset, 32, seed=0, converter=converter)
        return [concat_examples(iterator.next()) for _ in range(7)]

    assert_same(to_cpu(batches(to_gpu(X), to_gpu(T))), batches(X, T))


@pytest.mark.parametrize("converter", [None, concat_examples])
def test_an_index_out_of_range_does_not_wrap(converter):
    dataset = chainer.datasets.SubDataset(to_gpu(X[:2]), 0, 2, [0, 2])
    with pytest.raises(IndexError):
        Serial(dataset, 2, converter=converter).next()


@pytest.mark.parametrize("scheme", ["blocks", "partition", "replacement"])
def test_bootstrap_items_are_the_cpus(scheme):
    def items(x, t, **options):
        dataset = BootstrapDataset({"x": x}, [t], 3, 20, 5, 25, scheme=scheme, **options)
        with pytest.raises(IndexError):
            dataset[3]
        return dataset[:] + dataset.validation[:]

    assert_same(to_cpu(items(X, T, device=0)), items(X, T))
    assert_same(to_cpu(items(to_gpu(X), to_gpu(T))), items(X, T))


def test_host_batches_survive_the_reuse_of_their_buffers(make):
    dataset = Computed(400, lambda i: (numpy.full(2**18, i, "f"), i))
    busy = to_gpu(numpy.ones((4096, 4096), "f"))
    sent = []
    for batch in make(dataset, 8, repeat=False, shuffle=False):
        busy @ busy  # Keeps the copies waiting in the stream.
        sent.append(concat_examples(batch, 0))
    for i, pair in enumerate(sent):
        assert_same(to_cpu(pair), chainer.dataset.concat_examples(dataset[8 * i : 8 * i + 8]))


def test_unwrap_batch_sends_nests():
    item = [X.T, {"t": T, "none": T[:0], "scalar": numpy.array(1.5)}]
    assert_same(to_cpu(unwrap_batch([item], 0)), item)


def test_workers_refuse_gpu_arrays():
    for dataset in (
        chainer.datasets.TupleDataset(to_gpu(X)),
        BootstrapDataset(X, T, 1, 2, 1, device=0),
    ):
        with pytest.raises(TypeError, match="SerialIterator"):
            Multiprocess(dataset, 1)
    with Multiprocess(Computed(2, lambda i: to_gpu(X)), 1, start_method="spawn") as iterator:
        with pytest.raises(TypeError, match="SerialIterator"):
            iterator.next()


def test_a_float16_loss_is_summed_in_64_bits():
    summary = chainer.reporter.Summary()
    for _ in range(5000):
        summary.add(to_gpu(numpy.array(1, "f2")))
    assert float(summary.compute_mean()) == 1
