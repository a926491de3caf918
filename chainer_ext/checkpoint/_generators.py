"""The global generators, which dropout and its like draw from."""

from __future__ import annotations

import random
import sys
import zlib
from typing import Any

import chainer
import numpy

from chainer_ext.checkpoint._format import CheckpointData

_TORCH = "chainer_ext/torch_random"


def save(data: CheckpointData) -> None:
    data.header["numpy_random"] = numpy.random.get_state(legacy=False)
    data.header["python_random"] = random.getstate()
    if torch := sys.modules.get("torch"):
        data.arrays[_TORCH] = torch.get_rng_state().numpy()


def restore(data: CheckpointData) -> None:
    numpy.random.set_state(data.header["numpy_random"])
    version, state, spare = data.header["python_random"]
    random.setstate((version, tuple(state), spare))
    if (torch := sys.modules.get("torch")) and _TORCH in data.arrays:
        torch.set_rng_state(torch.tensor(data.arrays[_TORCH]))


def reseed_cupy(links: dict[str, Any], iteration: int, rank: int) -> None:
    """Its state cannot be read, so it starts anew at each checkpoint, saved or resumed from."""
    devices = [link.device for link in links.values()]
    gpus = {x.device.id: x for x in devices if isinstance(x, chainer.backend.GpuDevice)}
    for number, gpu in enumerate(gpus.values()):
        key = repr((iteration, rank, numpy.random.get_state(legacy=False)))
        with chainer.using_device(gpu):
            gpu.xp.random.seed(zlib.crc32(key.encode()) + number)
