"""The GPU path against the CPU's results."""

import functools
import os

import chainer
import numpy
import pytest
from support import Computed, Multiprocess, Serial, assert_same, flat

from chainer_ext import BootstrapDataset, concat_examples, pack, unwrap_batch

pytestmark = pytest.mark.gpu

X = numpy.arange(100 * 600, dtype="f").reshape(100, 600)
T = numpy.arange(100, dtype="i")


def to_gpu(array, device=0):
    return chainer.backends.cuda.to_gpu(array, device)


def to_cpu(nest, device=0):
    if isinstance(nest, dict):
        return {key: to_cpu(value, device) for key, value in nest.items()}
    if isinstance(nest, (list, tuple)):
        return type(nest)([to_cpu(item, device) for item in nest])
    assert isinstance(nest, chainer.backends.cuda.ndarray) and nest.device.id == device
    return nest.get()


@pytest.mark.parametrize("converter", [None, concat_examples])
def test_resident_columns_are_gathered_on_the_device(converter, device):
    def batches(x, t):
        dataset = chainer.datasets.SubDataset(chainer.datasets.TupleDataset(x[:, ::2], t), 5, 95)
        iterator = Serial(dataset, 32, seed=0, converter=converter)
        return [concat_examples(iterator.next()) for _ in range(7)]

    assert_same(to_cpu(batches(to_gpu(X, device), to_gpu(T, device)), device), batches(X, T))


@pytest.mark.parametrize("converter", [None, concat_examples])
def test_an_index_out_of_range_does_not_wrap(converter):
    dataset = chainer.datasets.SubDataset(to_gpu(X[:2]), 0, 2, [0, 2])
    with pytest.raises(IndexError):
        Serial(dataset, 2, converter=converter).next()


@pytest.mark.parametrize("scheme", ["blocks", "partition", "replacement"])
def test_bootstrap_items_are_the_cpus(scheme, device):
    def items(x, t, **options):
        dataset = BootstrapDataset({"x": x}, [t], 3, 20, 5, 25, scheme=scheme, **options)
        with pytest.raises(IndexError):
            dataset[3]
        return dataset[:] + dataset.validation[:]

    assert_same(to_cpu(items(X, T, device=device), device), items(X, T))
    assert_same(to_cpu(items(to_gpu(X, device), to_gpu(T, device)), device), items(X, T))


def test_host_batches_survive_the_reuse_of_their_buffers(make, device):
    dataset = Computed(160, lambda i: (numpy.full(2**14, i, "f"), i))
    busy = to_gpu(numpy.ones((512, 512), "f"), device)
    sent = []
    for batch in make(dataset, 8, repeat=False, shuffle=False):
        with busy.device:
            busy @ busy  # Keeps the copies waiting in the stream.
        sent.append(concat_examples(batch, device))
    for i, pair in enumerate(sent):
        assert_same(
            to_cpu(pair, device), chainer.dataset.concat_examples(dataset[8 * i : 8 * i + 8])
        )


def test_unwrap_batch_sends_nests(device):
    item = [X.T, {"t": T, "none": T[:0], "scalar": numpy.array(1.5)}]
    assert_same(to_cpu(unwrap_batch([item], device), device), item)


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


def test_a_float16_loss_is_summed_in_64_bits(device):
    summary = chainer.reporter.Summary()
    for _ in range(5000):
        summary.add(to_gpu(numpy.array(1, "f2"), device))
    assert float(summary.compute_mean()) == 1


@pytest.mark.parametrize("where", ["updater", "iterator"])
def test_padded_and_joined_batches_reach_the_device(where, device):
    rows = [(numpy.arange(i % 4, dtype="i"), [1] * (i % 3)) for i in range(8)]
    dataset = chainer.datasets.ConcatenatedDataset(*[pack(rows, n_processes=0)] * 2)
    pad = functools.partial(concat_examples, padding=-1)
    iterator = Serial(dataset, 16, shuffle=False, converter=pad if where == "iterator" else None)
    assert_same(to_cpu(pad(iterator.next(), device), device), pad(rows * 2))


def test_joined_resident_columns(device):
    dataset = chainer.datasets.ConcatenatedDataset(to_gpu(X[:3], device), to_gpu(X[3:6], device))
    iterator = Serial(dataset, 6, seed=0, converter=concat_examples)
    assert_same(to_cpu(iterator.next().arrays, device), X[iterator.indices])


def test_a_bootstrap_view_moves_lazy_columns(device, tmp_path):
    with pytest.importorskip("h5py").File(tmp_path / "x.h5", "w") as file:
        columns = file.create_dataset("x", data=X), pytest.importorskip("scipy.sparse").csr_array(X)
        moved = BootstrapDataset(columns, None, 1, 4, 2, device=device)[0]
    assert_same(to_cpu(moved, device), BootstrapDataset((X, X), None, 1, 4, 2)[0])


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: {"x": x}])
def test_a_refilled_buffer(wrap, device):
    buffer = to_gpu(numpy.zeros(2), device)
    dataset = Computed(6, lambda i: buffer.set(numpy.full(2, float(i))) or wrap(buffer))
    rows = [
        row["x"] if isinstance(row, dict) else row
        for row in flat(Serial(dataset, 3, shuffle=False), 2)
    ]
    assert [row[0] for row in to_cpu(rows, device)] == list(range(6))


def test_a_held_generator_follows_its_own_seed():
    generator, alike = (chainer.backends.cuda.cupy.random.RandomState(0) for _ in range(2))
    dataset = Computed(4, lambda i: float(generator.rand()))
    assert flat(Serial(dataset, 2, seed=1), 2) == [float(alike.rand()) for _ in range(4)]


@pytest.mark.skipif("EMULATOR_CACHE" not in os.environ, reason="a GPU can run this kernel")
def test_a_kernel_that_the_emulator_cannot_build_raises():
    source = 'extern "C" __global__ void f(int* x) { *x = __shfl_sync(~0, *x, 0); }'
    with pytest.raises(BaseException, match="cannot build"):
        chainer.backends.cuda.cupy.RawKernel(source, "f")((1,), (1,), (to_gpu(T),))
