"""The picture of `describe`."""

from __future__ import annotations

import os
from typing import Any

import numpy

from chainer_ext.core import Indices
from chainer_ext.tools._fields import Field

_MOST_PANELS = 24
_COLUMNS = 3


def plot(fields: list[Field], indices: Indices, path: str | os.PathLike[str]) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    grids = [field for field in fields if field.pictures][:3]
    panels = [field for field in fields if _kind_of_chart(field)][:_MOST_PANELS]
    columns = max(min(len(panels), _COLUMNS), 1)
    heights = [2.8 * max(-(-len(panels) // columns), 1), *[3.0] * len(grids)]
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}):
        figure = Figure(figsize=(11, sum(heights)), layout="constrained")
        top, *below = figure.subfigures(len(heights), height_ratios=heights, squeeze=False)[:, 0]
        if not panels:
            top.suptitle("No field holds numbers, labels or varying lengths")
        for number, field in enumerate(panels, 1):
            axes = top.add_subplot(-(-len(panels) // columns), columns, number, ylabel="examples")
            axes.set_title(f"{field.name}: {_kind_of_chart(field)}")
            _draw(axes, field)
        for part, field in zip(below, grids):
            part.suptitle(f"{field.name}: examples by index")
            for number, (row, picture) in enumerate(field.pictures.items(), 1):
                picture = numpy.nan_to_num(picture, posinf=0, neginf=0)
                axes = part.add_subplot(
                    2, 8, number, xticks=[], yticks=[], xlabel=str(indices[row])
                )
                axes.imshow((picture - picture.min()) / (numpy.ptp(picture) or 1), "gray")
        figure.savefig(path)


def _kind_of_chart(field: Field) -> str:
    if field.has_labels:
        return "counts"
    if not field.has_one_shape:
        return "lengths"
    return "" if not field.means else "values" if () in field.shapes else "mean of an example"


def _draw(axes: Any, field: Field) -> None:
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
        shapes = field.shapes
        sizes = numpy.array(list(shapes))
        lengths = sizes[:, numpy.ptp(sizes, 0).argmax()]  # Along the axis that varies most.
        width = numpy.ptp(lengths) // 50 + 1
        edges = numpy.arange(lengths.min(), lengths.max() + 1 + width, width)
        axes.hist(lengths, edges - 0.5, weights=list(shapes.values()))
    else:
        axes.hist(field.means, 40)
