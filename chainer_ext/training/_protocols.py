"""What our extensions and triggers use of Chainer's classes, which have no annotations."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol


class Updater(Protocol):
    iteration: int
    epoch: int
    epoch_detail: float
    previous_epoch_detail: float | None

    def get_iterator(self, name: str) -> Any: ...


class Trainer(Protocol):
    updater: Updater


Trigger = Callable[[Trainer], bool]
