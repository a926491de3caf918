"""Evaluation as the mean over examples."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import chainer
import numpy
from chainer.training import extensions

from chainer_ext import checks, messages
from chainer_ext.data.batches import fetch_scalars
from chainer_ext.data.epochs import BatchedDataset
from chainer_ext.iterators import communicator_of, has_batch_items, is_endless, unwrap
from chainer_ext.protocols import Communicator, Converter, Example, from_all_ranks
from chainer_ext.training._protocols import Trainer
from chainer_ext.training._targets import scalar
from chainer_ext.user_code.inspection import nests

#: The scores of so many batches are fetched from a GPU at once, since each fetch waits for it.
_BLOCK = 1000


class Evaluator(extensions.Evaluator):  # type: ignore[misc]
    """Chainer's ``Evaluator``, whose result is the mean over examples and not over batches.

    A value that is reported as ``(value, weight)`` keeps its weight. An item that is known to be a
    whole batch counts by its rows. The other arguments are Chainer's.

    Args:
        communicator: ChainerMN's. The mean is then over the examples of all ranks. By default,
            the one that the iterator was given as ``shard``.
        count: Called with the converted arrays, as the model is. It returns how much the batch
            counts, such as its tokens that are no padding.
    """

    @checks.known_keywords
    def __init__(
        self,
        iterator: Any,
        target: Any,
        converter: Converter = chainer.dataset.concat_examples,
        device: Any = None,
        eval_hook: Callable[[Any], object] | None = None,
        eval_func: Callable[..., object] | None = None,
        *,
        progress_bar: bool = False,
        communicator: Communicator | None = None,
        count: Callable[..., Any] | None = None,
    ) -> None:
        super().__init__(iterator, target, converter, device, eval_hook, eval_func)
        self._progress_bar = progress_bar
        self._communicator = communicator
        self._count = checks.callable_or_none("count", count)
        #: The keys that a ``MicroAverage`` divides. They are counts already.
        self._unweighted: set[str] = set()

    def initialize(self, trainer: Trainer) -> None:
        # A refusal comes now, and not after the first epoch.
        self._ranks()
        if type(self).evaluate is Evaluator.evaluate:
            _refuse_endless(self.get_iterator("main"))

    def __call__(self, trainer: Trainer | None = None) -> dict[str, float]:
        for entry in getattr(trainer, "_extensions", {}).values():
            if isinstance(average := entry.extension, extensions.MicroAverage):
                self._unweighted |= {average._numerator_key, average._denominator_key}
        return super().__call__(trainer)  # type: ignore[no-any-return]

    def _ranks(self) -> Communicator | None:
        iterator = self.get_all_iterators().get("main")
        communicator = self._communicator or communicator_of(iterator)
        rank, size = getattr(unwrap(iterator), "shard", None) or (0, 1)
        if size > 1:  # ChainerMN's create_multi_node_evaluator sets this attribute.
            communicator = communicator or getattr(self, "_mn_communicator", None)
        if size > 1 and communicator is None:
            raise ValueError(
                f"the Evaluator's iterator has shard=({rank}, {size}), so the result would be that "
                "of one rank's share: pass communicator=, or an iterator without shard"
            )
        return communicator

    def evaluate(self) -> dict[str, float]:
        communicator = self._ranks()
        if self.eval_hook:
            self.eval_hook(self)
        sums: dict[str, Any] = defaultdict(lambda: numpy.zeros(2))
        scores = self._scores()
        while block := list(islice(scores, _BLOCK)):
            for observation, size in fetch_scalars(block):
                if not 0 <= size < numpy.inf:
                    raise _bad_count(size)
                for key, (value, *weights) in observation.items():
                    weight = 1 if key in self._unweighted else size
                    if weights:
                        weight = weights[0]
                    sums[key] += (value * weight if weight else 0, weight)
        shares = from_all_ranks(communicator, dict(sums))
        keys = dict.fromkeys(key for share in shares for key in share)
        totals: dict[str, Any] = {
            key: sum(share[key] for share in shares if key in share) for key in keys
        }
        return {key: total[0] / total[1] for key, total in totals.items() if total[1]}

    def _scores(self) -> Iterator[tuple[dict[str, list[Any]], Any]]:
        """For each batch, the numbers that were reported and how much it counts."""
        iterator = self.get_iterator("main")
        _refuse_endless(iterator)
        function = self.eval_func or self.get_target("main")
        counts_rows = has_batch_items(iterator, self.converter)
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
                    if self._count:
                        size = _counted(self._count, arrays)
                    else:
                        size = _rows(iterator, arrays) if counts_rows else len(batch)
                    nests.call_with(function, arrays)
            scores = {key: scalar(value, waits=False) for key, value in observation.items()}
            yield {key: numbers for key, numbers in scores.items() if numbers}, size
            if bar:
                bar.update()
        if bar:
            bar.close()


def _refuse_endless(iterator: object) -> None:
    if is_endless(iterator):
        raise ValueError("the Evaluator's iterator repeats, so it never ends: give it repeat=False")


def _counted(count: Callable[..., Any], arrays: Example) -> Any:
    numbers = scalar(result := nests.call_with(count, arrays), waits=False)
    if len(numbers) != 1:
        raise _bad_count(result)
    return numbers[0]


def _bad_count(result: object) -> ValueError:
    return ValueError(f"count must return a number from 0 up, not {messages.brief(result)}")


def _rows(iterator: Any, arrays: Example) -> int:
    """How many rows an item has that is a whole batch."""
    dataset, indices = getattr(iterator, "dataset", None), getattr(iterator, "indices", None)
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
