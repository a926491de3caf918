"""Which checkpoints to keep."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple


class Marks(NamedTuple):
    """The iterations whose checkpoints are never deleted. Each checkpoint records them."""

    #: The newest whose weights and persistent values are finite.
    last_finite: int | None = None
    best: int | None = None
    milestones: tuple[int, ...] = ()

    @classmethod
    def of(cls, header: Mapping[str, Any]) -> Marks:
        milestones = tuple(header.get("milestones", ()))
        return cls(header.get("last_finite"), header.get("best"), milestones)

    def after_save(
        self, iteration: int, is_finite: bool, is_best: bool, is_milestone: bool
    ) -> Marks:
        return Marks(
            iteration if is_finite else self.last_finite,
            iteration if is_best else self.best,
            (*self.milestones, iteration) if is_milestone else self.milestones,
        )
