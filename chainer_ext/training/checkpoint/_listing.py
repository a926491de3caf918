"""Lists the checkpoints of a run."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

from chainer_ext.training.checkpoint import _format
from chainer_ext.training.checkpoint._retention import Marks


class CheckpointRecord(NamedTuple):
    path: Path
    iteration: int
    epoch: float
    is_best: bool
    is_milestone: bool
    is_final: bool
    score: float | None


class _Table(list[CheckpointRecord]):
    def __repr__(self) -> str:
        lines = [f"{'iteration':>9} {'epoch':>8} {'score':>10}  {'':20}  path"]
        for each in self:
            marks = {"best": each.is_best, "milestone": each.is_milestone, "final": each.is_final}
            words = " ".join(word for word in marks if marks[word])
            score = "" if each.score is None else f"{each.score:.5g}"
            numbers = f"{each.iteration:9} {each.epoch:8.2f} {score:>10}"
            lines.append(f"{numbers}  {words:20}  {each.path}")
        return "\n".join(lines)


def checkpoints(out: str | os.PathLike[str]) -> list[CheckpointRecord]:
    """The checkpoints in a run's folder, oldest first. The list prints as a table.

    Returns:
        Records of ``path``, ``iteration``, ``epoch``, ``is_best``, ``is_milestone``, ``is_final``
        and ``score``, which is the value that ``best`` has judged in that iteration, or None. Of
        several ranks' files, each record has the lowest rank's.
    """
    headers = {}
    for iteration, path in files_by_iteration(Path(out)).items():
        if header := _format.read_header(path):
            headers[iteration] = path, header
    newest = max(headers, default=0)
    marks = Marks.of(headers[newest][1] if headers else {})
    milestones = set(marks.milestones)
    return _Table(
        CheckpointRecord(
            path,
            iteration,
            header.get("epoch_detail", 0.0),
            iteration == marks.best,
            iteration in milestones,
            iteration == newest and bool(header.get("final")),
            header.get("score"),
        )
        for iteration, (path, header) in headers.items()
    )


def files_by_iteration(folder: Path) -> dict[int, Path]:
    """Oldest first, and of several ranks the lowest."""
    found: dict[int, Path] = {}
    for name in _format.list_checkpoints(folder):
        found.setdefault(name.iteration, folder / str(name))
    return found
