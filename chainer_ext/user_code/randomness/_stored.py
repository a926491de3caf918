"""The states of generators, as snapshots and checkpoints store them."""

from __future__ import annotations

import json
import sys
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import chainer
import numpy

from chainer_ext.protocols import Array, Serializer
from chainer_ext.user_code.randomness._globals import NUMPY_GLOBAL, PYTHON_GLOBAL
from chainer_ext.user_code.randomness._held import get_state, set_state, state_as_text

_TORCH = "chainer_ext/torch_random"


class SavedGenerator:
    """Gives a generator of NumPy, Python or PyTorch a ``serialize`` method."""

    def __init__(self, generator: Any) -> None:
        self._generator = generator

    def serialize(self, serializer: Serializer) -> None:
        generator = self._generator
        if hasattr(generator, "manual_seed"):
            state = get_state(generator)
            serializer("generator", state.numpy())  # It is loaded in place.
        else:
            # Padded, since an array is loaded into one of the same size.
            text = state_as_text(generator).ljust(8192).encode()
            stored = serializer("generator", numpy.frombuffer(text, "u1").copy())
            state = json.loads(stored.tobytes())
        if isinstance(serializer, chainer.Deserializer):  # Or a save would undo a thread's draws.
            set_state(generator, state)


def save_globals(header: dict[str, Any], arrays: dict[str, Array]) -> None:
    """Adds the global generators, which dropout and its like draw from, to a checkpoint."""
    header["numpy_random"] = get_state(NUMPY_GLOBAL)
    header["python_random"] = get_state(PYTHON_GLOBAL)
    if torch := sys.modules.get("torch"):
        arrays[_TORCH] = torch.get_rng_state().numpy()


def load_globals(header: Mapping[str, Any], arrays: Mapping[str, Array]) -> None:
    set_state(NUMPY_GLOBAL, header["numpy_random"])
    set_state(PYTHON_GLOBAL, header["python_random"])
    if (torch := sys.modules.get("torch")) and _TORCH in arrays:
        torch.set_rng_state(torch.tensor(arrays[_TORCH]))


def reseed_cupy(devices: Iterable[Any], iteration: int, rank: int) -> None:
    """Its state cannot be read, so it starts anew at each checkpoint, saved or resumed from."""
    gpus = {x.device.id: x for x in devices if isinstance(x, chainer.backend.GpuDevice)}
    for number, gpu in enumerate(gpus.values()):
        key = repr((iteration, rank, get_state(NUMPY_GLOBAL)))
        with chainer.using_device(gpu):
            gpu.xp.random.seed(zlib.crc32(key.encode()) + number)
