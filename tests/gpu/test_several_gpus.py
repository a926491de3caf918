"""The kernels with which Chainer and ChainerMN pack gradients for an exchange."""

import chainer
import numpy
import pytest
from chainer.training.updaters import multiprocess_parallel_updater as parallel

pytestmark = pytest.mark.gpu


def test_chainermns_kernels_compile():
    from chainermn.communicators import _memory_utility

    for make in ("_cupy_batched_pack_params", "_cupy_batched_unpack_params"):
        assert getattr(_memory_utility, make)().kernel.ptr


@pytest.mark.parametrize("dtype", ["f", "e"])
def test_the_parallel_updater_gathers_and_scatters(dtype):
    with chainer.using_config("dtype", numpy.dtype(dtype)):
        link = chainer.links.Linear(3, 1, initialW=2).to_device(0)
    flat = parallel.gather_params(link)
    assert flat.get().tolist() == [2, 2, 2, 0]
    parallel.scatter_params(link, flat + 1)
    assert link.W.array.get().tolist() == [[3, 3, 3]]


@pytest.mark.parametrize("name", ["pure_nccl", "non_cuda_aware", "flat"])
def test_chainermn_updates_on_one_rank(name):
    import chainermn

    if not chainermn.nccl._available:
        pytest.skip("needs NCCL")
    link = chainer.links.Linear(3, 1, initialW=0).to_device(0)
    ranks = chainermn.create_communicator(name)
    optimizer = chainermn.create_multi_node_optimizer(chainer.optimizers.SGD(1), ranks).setup(link)
    for _ in range(2):  # The first call only copies the weights.
        optimizer.update(lambda: chainer.functions.sum(link(link.xp.ones_like(link.W.array))))
    assert link.W.array.get().tolist() == [[-1, -1, -1]]
