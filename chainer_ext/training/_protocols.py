"""What our extensions and triggers use of Chainer's classes, which have no annotations."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

from chainer_ext.protocols import Serializer


class Updater(Protocol):
    iteration: int
    epoch: int
    epoch_detail: float
    previous_epoch_detail: float | None

    def get_iterator(self, name: str) -> Any: ...
    def get_all_optimizers(self) -> dict[str, Any]: ...
    def update(self) -> None: ...
    def finalize(self) -> None: ...


class Trainer(Protocol):
    updater: Updater
    out: str
    elapsed_time: float
    reporter: Any
    observation: dict[str, Any]
    stop_trigger: Trigger
    #: Chainer has no public list of a trainer's extensions.
    _extensions: dict[str, Entry]

    def serialize(self, serializer: Serializer) -> None: ...


class Entry(Protocol):
    extension: Any
    trigger: Trigger


Trigger = Callable[[Trainer], bool]
