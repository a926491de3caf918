"""Evaluation as the mean over examples."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Sized
from typing import Any

import chainer
import numpy
from chainer.training import extensions

from chainer_ext.core import Communicator, Example, checks, nests
from chainer_ext.epochs import BatchedDataset
from chainer_ext.training._targets import gather, scalar


class Evaluator(extensions.Evaluator):  # type: ignore[misc]
    """Chainer's ``Evaluator``, whose result is the mean over examples and not over batches.

    A value that is reported as ``(value, weight)`` keeps its weight. An item that is a whole batch
    counts by its rows. The other arguments are Chainer's.

    Args:
        communicator: ChainerMN's. The mean is then over the examples of all ranks.
        count: Called with the converted arrays, as the model is. It returns how much the batch
            counts, such as its tokens that are no padding.
    """

    def __init__(
        self,
        *args: Any,
        communicator: Communicator | None = None,
        count: Callable[..., Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self._communicator, self._count = communicator, checks.callable_or_none("count", count)

    def evaluate(self) -> dict[str, float]:
        if self.eval_hook:
            self.eval_hook(self)
        sums: dict[str, Any] = defaultdict(lambda: numpy.zeros(2))
        for observation, size in self._observations():
            for key, reported in observation.items():
                if numbers := scalar(reported):
                    value, weight = (*numbers, size)[:2]
                    sums[key] += (value * weight if weight else 0, weight)
        shares = gather(self._communicator, dict(sums))
        keys = dict.fromkeys(key for share in shares for key in share)
        totals: dict[str, Any] = {
            key: sum(share[key] for share in shares if key in share) for key in keys
        }
        return {key: total[0] / total[1] for key, total in totals.items() if total[1]}

    def _observations(self) -> Iterator[tuple[dict[str, object], float]]:
        iterator, function = self.get_iterator("main"), self.eval_func or self.get_target("main")
        if hasattr(iterator, "reset"):
            iterator.reset()
        else:
            iterator = copy.copy(iterator)
        shows = getattr(self, "_progress_bar", False)
        bar = extensions.evaluator._IteratorProgressBar(iterator) if shows else None
        for batch in iterator:
            observation: dict[str, object] = {}
            with chainer.reporter.report_scope(observation):
                arrays = chainer.dataset.convert._call_converter(self.converter, batch, self.device)
                with chainer.no_backprop_mode():
                    count = self._count
                    size = _counted(count, arrays) if count else _size(iterator, batch, arrays)
                    nests.call_with(function, arrays)
            yield observation, size
            if bar:
                bar.update()
        if bar:
            bar.close()


def _counted(count: Callable[..., Any], arrays: Example) -> float:
    numbers = scalar(result := nests.call_with(count, arrays))
    if len(numbers) != 1 or not 0 <= numbers[0] < numpy.inf:
        raise ValueError(f"count must return a number from 0 up, not {checks.brief(result)}")
    return numbers[0]


def _size(iterator: Any, batch: Sized, arrays: Example) -> int:
    """How many examples a batch counts for."""
    dataset, indices = getattr(iterator, "dataset", None), getattr(iterator, "indices", None)
    if len(batch) != 1 or getattr(iterator, "batch_size", 1) != 1:
        return len(batch)
    if isinstance(dataset, BatchedDataset) and indices is not None:
        rows = dataset.rows(indices[0])
        return int(rows.stop - rows.start)
    fields = list(nests.leaves(arrays, nests.is_list))
    # The least, since frames or tokens may be laid end to end beside one label an example.
    if sizes := [x.shape[0] for x in fields if getattr(x, "shape", ())]:
        return int(min(sizes))
    # Lists side by side are columns. A lone list, or lists of unequal lengths, may hold fields.
    lengths = [len(x) for x in fields if isinstance(x, list)] or [1]
    axes = {(getattr(x, "shape", None) or [0])[0] for x in nests.leaves(arrays)}
    holds_fields = (len(lengths) == 1 or len(set(lengths)) > 1) and len(axes) == 1 and 0 not in axes
    return int(min(axes if holds_fields else lengths))
