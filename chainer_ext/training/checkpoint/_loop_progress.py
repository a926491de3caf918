"""How far a hand-written loop has come."""

from __future__ import annotations

import sys
import time
from collections.abc import Mapping
from typing import Any

from chainer_ext.iterators import BaseIterator, unwrap
from chainer_ext.protocols import Serializer
from chainer_ext.serializing import is_loading


class LoopProgress:
    """What triggers take for a trainer and for its updater. It is saved as those are."""

    def __init__(self, out: str, iterators: dict[str, Any], optimizers: dict[str, Any]) -> None:
        self.out = out
        self.iterators, self.optimizers = iterators, optimizers
        self.iteration = 0
        self.observation: Mapping[str, object] = {}
        #: What the iteration under way has reported.
        self.reported: dict[str, object] = {}
        self._began = time.perf_counter()
        self._seconds_before = 0.0
        self.main: Any = iterators.get("main", next(iter(iterators.values()), None))
        #: The run counts its own epochs, since its iterator may be reset or may have served before.
        self.epoch_detail = self.previous_epoch_detail = 0.0
        self._passes = self._iterators_passes()

    def begin(self, header: Mapping[str, Any]) -> None:
        """`header` is that of the checkpoint which is about to be loaded, or empty."""
        self._began = time.perf_counter()
        self.reported = {}
        self._passes = self._iterators_passes()
        self._saved_epoch_detail = header.get("epoch_detail")

    @property
    def is_one_pass(self) -> bool:
        return not getattr(self.main, "repeat", True)

    @property
    def is_within_pass(self) -> bool:
        """Whether the iterator does not repeat, and has served only a part of its pass."""
        return self.is_one_pass and bool(0 < self.main.epoch_detail < 1)

    def end_pass(self) -> None:
        """Leaves out the rest of the pass. One of our iterators counts that as an epoch too."""
        if isinstance(self.main, BaseIterator):
            self.main.skip(sys.maxsize)
        else:
            self.main.reset()

    @property
    def updater(self) -> LoopProgress:
        return self

    @property
    def epoch(self) -> int:
        return int(self.epoch_detail)

    @property
    def is_new_epoch(self) -> bool:
        return self.epoch > int(self.previous_epoch_detail)

    @property
    def elapsed_time(self) -> float:
        return self._seconds_before + time.perf_counter() - self._began

    def get_iterator(self, name: str) -> Any:
        return self.iterators[name]

    def get_optimizer(self, name: str) -> Any:
        return self.optimizers[name]

    def sums_of_weights(self) -> str:
        """As text, so that NaN equals itself."""
        models = [optimizer.target for optimizer in self.optimizers.values()]
        return repr([float(each.array.sum()) for model in models for each in model.params(False)])

    def _iterators_passes(self) -> float:
        """A loop may reset its iterator after each pass, which ``elapsed_epochs`` outlasts."""
        main = self.main
        if main is None:
            return self.iteration
        resets = getattr(unwrap(main), "elapsed_epochs", main.epoch) - main.epoch
        return float(main.epoch_detail + resets)

    def advance(self, ends_epoch: bool | None) -> None:
        """Ends an iteration. With None, the iterator tells whether that has ended an epoch."""
        self.iteration += 1
        self.observation, self.reported = self.reported, {}
        before, self._passes = self._passes, self._iterators_passes()
        ended = max(int(self._passes) - int(before), 0) if ends_epoch is None else int(ends_epoch)
        self.previous_epoch_detail = self.epoch_detail
        self.epoch_detail = self.epoch + ended + self._passes % 1

    def serialize(self, serializer: Serializer) -> None:
        updater = serializer["updater"]
        for name, iterator in self.iterators.items():
            iterator.serialize(updater[f"iterator:{name}"])
        for name, optimizer in self.optimizers.items():
            optimizer.serialize(updater[f"optimizer:{name}"])
            optimizer.target.serialize(updater[f"model:{name}"])
        self.iteration = updater("iteration", self.iteration)
        seconds = serializer("_snapshot_elapsed_time", self.elapsed_time)
        if is_loading(serializer):
            self._seconds_before = seconds
            self._began = time.perf_counter()
            self._passes = self._iterators_passes()
            saved = self._saved_epoch_detail  # Formats 1 and 2 have none.
            self.epoch_detail = self._passes if saved is None else saved
            self.previous_epoch_detail = self.epoch_detail
