"""A model's outputs for a whole dataset."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import chainer
import numpy

from chainer_ext.batching import concat_examples
from chainer_ext.core import Communicator, Converter, Example, Indices, checks, nests, progress_bar
from chainer_ext.iterators import MultiprocessIterator, MultithreadIterator, SerialIterator
from chainer_ext.tools._common import generators_kept, to_host


def predict(
    function: Callable[..., Example],
    iterator: Any,
    converter: Converter = concat_examples,
    device: Any = None,
    *,
    communicator: Communicator | None = None,
) -> Example:
    """Runs `function` over a dataset as an Evaluator would, and returns its outputs in order.

    The result has the structure of the outputs. Each is a NumPy array with a row for each example,
    or a list if their shapes differ. A list among the outputs must have an item for each example.

    Args:
        function: Called with each converted batch, in test mode and without a graph.
        iterator: One of ours, with ``repeat=False``. A copy of it runs from the start.
        converter: As for an Evaluator.
        device: As for an Evaluator.
        communicator: ChainerMN's, for an iterator with ``shard=``. Every rank gets all outputs.
    """
    if not isinstance(iterator, (SerialIterator, MultiprocessIterator, MultithreadIterator)):
        raise TypeError(f"iterator must be one of chainer_ext's, not {checks.brief(iterator)}")
    if iterator.repeat:
        raise ValueError("the iterator repeats: give it repeat=False")
    if communicator is not None and communicator.size > 1 and iterator.shard is None:
        raise ValueError("with a communicator, the iterator needs shard= and the whole dataset")
    device = None if device is None else chainer.get_device(device)
    size, batches = len(iterator.dataset), []
    kept = generators_kept() if isinstance(iterator, MultithreadIterator) else nullcontext()
    with kept, copy.copy(iterator) as iterator, progress_bar("predict", size, delay=2) as bar:
        iterator.set_epoch(iterator.elapsed_epochs)  # So that it ends no epoch of the dataset.
        iterator.reset()
        with chainer.using_config("train", False), chainer.no_backprop_mode(), _Deaf().scope({}):
            for batch in iterator:
                arrays = chainer.dataset.convert._call_converter(converter, batch, device)
                outputs = nests.call_with(function, arrays)
                batches.append((iterator.indices, nests.map_leaves(_kept, outputs)))
                bar.update(len(batch) * (iterator.shard or (0, 1))[1])
    return _in_order(batches if communicator is None else communicator.allreduce_obj(batches), size)


class _Deaf(chainer.Reporter):  # type: ignore[misc]
    """What the model reports must not reach a trainer that is running."""

    def report(self, values: object, observer: object = None) -> None:
        pass


def _kept(output: Example) -> Example:
    """A copy, since the function may reuse its memory, or return that of the batch."""
    output = to_host(output)
    return output.copy() if isinstance(output, numpy.ndarray) else output


def _in_order(batches: list[tuple[Indices, Example]], size: int) -> Example:
    places = numpy.full(size, -1)
    served = numpy.concatenate([numpy.empty(0, numpy.intp), *(indices for indices, _ in batches)])
    places[served] = numpy.arange(len(served))
    if not size or places.min() < 0:
        missing = checks.list_indices(numpy.flatnonzero(places < 0))
        raise ValueError(f"the iterator has not served the examples at {missing}")
    by_batch = [list(nests.leaves(outputs, nests.is_list)) for _, outputs in batches]
    for (indices, _), outputs in zip(batches, by_batch):
        for output in outputs:
            rows = len(output) if isinstance(output, list) else numpy.shape(output)[:1]
            if rows not in (len(indices), (len(indices),)) or len(outputs) != len(by_batch[0]):
                raise ValueError(
                    f"each output must have a row for each of a batch's {len(indices)} examples, "
                    f"but one is {checks.brief(output)}"
                )
    joined = (_join(parts, places) for parts in zip(*by_batch))
    return nests.map_leaves(lambda _: next(joined), batches[0][1], nests.is_list)


def _join(parts: Sequence[Example], places: Indices) -> Example:
    if not any(map(nests.is_list, parts)) and len({part.shape[1:] for part in parts}) == 1:
        return numpy.concatenate(parts)[places]
    rows = [row for part in parts for row in part]
    return [rows[place] for place in places.tolist()]
