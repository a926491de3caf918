"""The global generators of PyTorch, OpenCV and CuPy, if the script has imported them."""

from __future__ import annotations

import sys
from typing import Any

_MODULES = ("torch", "cv2", "cupy.random._generator")
_inherited: list[object] = []


def imported() -> list[Any]:
    return list(map(sys.modules.get, _MODULES))


def seed(key: bytes) -> None:
    torch, cv2, cupy = imported()
    number = int.from_bytes(key, "little")
    if hasattr(torch, "default_generator"):  # Not so while it is being imported.
        torch.default_generator.manual_seed(number)
    if hasattr(cv2, "setRNGSeed"):
        cv2.setRNGSeed(number >> 33)
    if hasattr(cupy, "_random_states"):
        cupy._random_states = _SeededOnUse(cupy.RandomState, number)


def save() -> tuple[object, object]:
    """The states of PyTorch and CuPy. OpenCV's generator cannot be read."""
    torch, _, cupy = imported()
    state = torch.default_generator.get_state() if hasattr(torch, "default_generator") else None
    return state, getattr(cupy, "_random_states", None)


def restore(torch_state: object, cupy_states: object) -> None:
    if torch_state is not None:
        sys.modules["torch"].default_generator.set_state(torch_state)
    if cupy_states is not None:
        vars(sys.modules["cupy.random._generator"])["_random_states"] = cupy_states


def keep_inherited() -> None:
    """For a forked worker. Dropping a generator of CuPy calls cuRAND, which a fork must not do."""
    _inherited.append(getattr(imported()[2], "_random_states", None))


class _SeededOnUse(dict[int, Any]):
    """Stands in for CuPy's generator of each device. Making one is slow, and needs a GPU."""

    def __init__(self, kind: type, number: int) -> None:
        self._kind, self._number = kind, number

    def get(self, device: int, default: object = None) -> Any:
        if device not in self:
            self[device] = self._kind((self._number + device) % 2**64)
        return self[device]
