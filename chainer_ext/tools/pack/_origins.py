"""What a few examples tell of a source, for a cache that has a version."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy

from chainer_ext.loading.reading import summaries_differ, summarize
from chainer_ext.protocols import Example
from chainer_ext.tools.pack._values import plain_copy
from chainer_ext.user_code.inspection import nests


def sketch(examples: Sequence[Example]) -> list[Any]:
    """For each example its outline, which is its structure, dtypes and shapes, and its summary."""
    examples = list(map(plain_copy, examples))
    return [[_outline(x), summary] for x, summary in zip(examples, summarize(examples))]


def _outline(example: Example) -> str:
    def form(value: Example) -> str:
        if isinstance(value, (numpy.ndarray, numpy.generic)):
            return f"{value.dtype}{value.shape}"
        return f"list({len(value)})" if isinstance(value, list) else type(value).__name__

    return repr(nests.map_leaves(form, example, nests.is_list))


def sketches_differ(some: Sequence[Any], others: Sequence[Any]) -> bool:
    if [x and x[0] for x in some] != [x and x[0] for x in others]:
        return True
    return summaries_differ([x and x[1] for x in some], [x and x[1] for x in others])
