"""The picture of `describe`."""

from __future__ import annotations

import io
import math
import os
from typing import Any

import numpy

from chainer_ext.protocols import Indices
from chainer_ext.tools._fields import Tally

_MOST_PANELS = 24
_COLUMNS = 3
_PICTURES_IN_ROW = 8
_PROBLEM_COLOUR = "tab:red"
_PLAIN_TEXT = {"text.parse_math": False, "text.usetex": False}  # A "$" in a label stays one.


def plot(
    fields: list[Tally], indices: Indices, problems: list[int], path: str | os.PathLike[str] | None
) -> Any:
    import matplotlib

    grids = [field for field in fields if field.pictures][:3]
    panels = [field for field in fields if _kind_of_chart(field)][:_MOST_PANELS]
    heights = [2.8 * max(math.ceil(len(panels) / _COLUMNS), 1)]
    heights += [0.4 + 1.4 * math.ceil(len(field.pictures) / _PICTURES_IN_ROW) for field in grids]
    if problems:
        heights.append(1.1)
    with matplotlib.rc_context(_PLAIN_TEXT):
        figure = _new_figure(sum(heights))
        top, *below = figure.subfigures(len(heights), height_ratios=heights, squeeze=False)[:, 0]
        _draw_charts(top, panels)
        for part, field in zip(below, grids):
            _draw_pictures(part, field, indices, set(problems))
        if problems:
            axes = below[-1].add_subplot(yticks=[], xlim=(-0.5, indices[-1] + 0.5), xlabel="index")
            axes.set_title(f"Problems: {len(problems):,}")
            axes.vlines(problems, 0, 1, _PROBLEM_COLOUR)
        if path is None:
            return figure
        figure.savefig(path)
        return None


def _new_figure(height: float) -> Any:
    from matplotlib.figure import Figure

    def as_png() -> bytes:
        picture = io.BytesIO()
        figure.savefig(picture, format="png")
        return picture.getvalue()

    figure = Figure(figsize=(11, height), layout="constrained")
    figure._repr_png_ = as_png  # By itself a notebook shows figures only once pyplot is in use.
    return figure


def _draw_charts(part: Any, panels: list[Tally]) -> None:
    if not panels:
        part.suptitle("No field holds numbers, labels or varying lengths")
    columns = min(len(panels), _COLUMNS)
    for number, field in enumerate(panels, 1):
        rows = math.ceil(len(panels) / columns)
        axes = part.add_subplot(rows, columns, number, ylabel="examples")
        axes.set_title(f"{field.name}: {_kind_of_chart(field)}")
        _draw(axes, field)


def _draw_pictures(part: Any, field: Tally, indices: Indices, problems: set[int]) -> None:
    part.suptitle(f"{field.name}: examples by index")
    rows = math.ceil(len(field.pictures) / _PICTURES_IN_ROW)
    for number, row in enumerate(sorted(field.pictures), 1):
        picture = numpy.nan_to_num(field.pictures[row], posinf=0, neginf=0)
        axes = part.add_subplot(rows, _PICTURES_IN_ROW, number, xticks=[], yticks=[])
        axes.imshow((picture - picture.min()) / (numpy.ptp(picture) or 1), "gray")
        axes.set_xlabel(str(indices[row]))
        if indices[row] in problems:
            axes.set_xlabel(f"{indices[row]}: problem", color=_PROBLEM_COLOUR)
            axes.spines[:].set(color=_PROBLEM_COLOUR, linewidth=3)


def _kind_of_chart(field: Tally) -> str:
    if field.has_labels:
        return "counts"
    if not field.has_one_shape:
        return "lengths"
    if not field.means:
        return ""
    return "values" if () in field.shapes else "mean of an example"


def _draw(axes: Any, field: Tally) -> None:
    if field.has_labels:
        counts = {label: n for label, n in field.labels.most_common() if label is not None}
        if all(isinstance(label, int) for label in counts) and len(counts) > 20:
            axes.bar(list(counts), list(counts.values()), width=1)
            return
        labels = sorted(list(counts)[:20], key=lambda label: (isinstance(label, str), label))
        axes.bar(range(len(labels)), [counts[label] for label in labels])
        is_long = sum(len(str(label)) for label in labels) > 30
        axes.set_xticks(range(len(labels)), list(map(str, labels)), rotation=60 * is_long)
    elif not field.has_one_shape:
        lengths, weights = field.lengths()
        width = numpy.ptp(lengths) // 50 + 1
        edges = numpy.arange(lengths.min(), lengths.max() + 1 + width, width)
        axes.hist(lengths, edges - 0.5, weights=weights)
    else:
        axes.hist(field.means, 40)
