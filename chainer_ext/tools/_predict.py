"""A model's outputs for a whole dataset."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import chainer
import numpy

from chainer_ext import checks, messages
from chainer_ext.data.batches import concat_examples, to_host
from chainer_ext.iterators import (
    BaseIterator,
    MultithreadIterator,
    communicator_of,
    has_batch_items,
    is_whole_on_all_ranks,
    length_of,
    rehearsal,
)
from chainer_ext.messages import progress_bar
from chainer_ext.protocols import Communicator, Converter, Example, Indices
from chainer_ext.user_code.inspection import nests
from chainer_ext.user_code.randomness import globals_kept

#: A batch's indices, and the function's outputs for it.
_Outputs = tuple[Indices, Example]


@checks.known_keywords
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
    Where each item is a whole batch, as in a bootstrap's validation set, the rows are joined.

    Args:
        function: Called with each converted batch, in test mode and without a graph.
        iterator: One of ours, with ``repeat=False``. A copy of it runs from the start.
        converter: As for an Evaluator.
        device: As for an Evaluator.
        communicator: ChainerMN's, for an iterator with ``shard=``. Every rank gets all outputs. By
            default, the one that the iterator was given as ``shard``.
    """
    if not isinstance(iterator, BaseIterator):
        raise TypeError(f"iterator must be one of chainer_ext's, not {messages.brief(iterator)}")
    if iterator.repeat:
        raise ValueError("the iterator repeats: give it repeat=False")
    communicator = communicator or communicator_of(iterator)
    if is_whole_on_all_ranks(iterator):
        communicator = None
    if communicator is not None and communicator.size > 1 and iterator.shard is None:
        raise ValueError("with a communicator, the iterator needs shard= and the whole dataset")
    device = None if device is None else chainer.get_device(device)
    size = length_of(iterator)
    n_ranks = iterator.shard[1] if iterator.shard else 1
    batches: list[_Outputs] = []
    # Threads draw from the global generators.
    kept = globals_kept() if isinstance(iterator, MultithreadIterator) else nullcontext()
    duplicate: Any = rehearsal(iterator)
    with kept, duplicate, progress_bar("predict", size, delay=2) as bar:
        with chainer.using_config("train", False), chainer.no_backprop_mode(), _Deaf().scope({}):
            for batch in duplicate:
                arrays = chainer.dataset.convert._call_converter(converter, batch, device)
                batches.append((duplicate.indices, _kept(_call(function, arrays))))
                bar.update(len(batch) * n_ranks)
    if communicator is not None:
        batches = communicator.allreduce_obj(batches)
    places = _places(batches, size)
    if has_batch_items(iterator, converter):
        return _join([batches[place][1] for place in places.tolist()], None, None)
    return _join([outputs for _, outputs in batches], [len(x) for x, _ in batches], places)


def _call(function: Callable[..., Example], arrays: Example) -> Example:
    try:
        return nests.call_with(function, arrays)
    except TypeError as error:
        if isinstance(arrays, (tuple, dict)) and len(arrays) > 1 and not _takes(function, arrays):
            how = "lambda x, t: model(x)"
            if isinstance(arrays, dict):
                how = "lambda **batch: model(batch['x'])"
            raise TypeError(
                f"the function cannot take a batch's {len(arrays)} fields: {error}. To leave the "
                f"labels out, pass one such as `{how}`"
            ) from error
        raise


def _takes(function: Any, arrays: Example) -> bool:
    """Whether its signature admits these fields. A link takes any, and passes them on."""
    while isinstance(function, chainer.Sequential) and len(function):
        function = function[0]
    if isinstance(function, chainer.Link):
        function = getattr(function, "forward", function)
    try:
        nests.call_with(inspect.signature(function).bind, arrays)
    except (TypeError, ValueError) as error:
        return isinstance(error, ValueError)  # It has no signature.
    return True


class _Deaf(chainer.Reporter):  # type: ignore[misc]
    """What the model reports must not reach a trainer that is running."""

    def report(self, values: object, observer: object = None) -> None:
        pass


def _kept(outputs: Example) -> Example:
    """A copy, since the function may reuse its memory, or return that of the batch."""

    def keep(output: Example) -> Example:
        if isinstance(output, Mapping):
            return _kept(dict(output))
        output = to_host(output)
        return output.copy() if isinstance(output, numpy.ndarray) else output

    return nests.map_leaves(keep, outputs)


def _places(batches: list[_Outputs], size: int) -> Indices:
    """For each example, its place among all that were served."""
    places = numpy.full(size, -1, numpy.intp)
    served = numpy.concatenate([numpy.empty(0, numpy.intp), *(indices for indices, _ in batches)])
    places[served] = numpy.arange(len(served))
    if not size or places.min() < 0:
        missing = messages.list_indices(numpy.flatnonzero(places < 0))
        raise ValueError(f"the iterator has not served the examples at {missing}")
    return places


def _join(parts: Sequence[Example], sizes: list[int] | None, places: Indices | None) -> Example:
    """Joins the same output of each batch.

    Args:
        sizes: The examples of each batch, if those are known.
        places: The order of the result's rows, unless they are in order.
    """
    first = parts[0]
    for part in parts:
        if _fields(part) != _fields(first):
            raise ValueError(
                f"every batch must give the same outputs, but one has given {messages.brief(first)}"
                f" and another {messages.brief(part)}"
            )
    if isinstance(first, dict):
        joined = copy.copy(first)
        for key in first:
            joined[key] = _join([part[key] for part in parts], sizes, places)
        return joined
    if isinstance(first, tuple):
        make = getattr(first, "_make", tuple)
        return make([_join(column, sizes, places) for column in zip(*parts)])

    for number, part in enumerate(parts):
        shape = (len(part),) if isinstance(part, list) else numpy.shape(part)
        if not shape or (sizes and shape[0] != sizes[number]):
            count = f"{sizes[number]} " if sizes else ""
            raise ValueError(
                f"each output must have a row for each of a batch's {count}examples, but one is "
                f"{messages.brief(part)}"
            )
    if not any(map(nests.is_list, parts)) and len({part.shape[1:] for part in parts}) == 1:
        array = numpy.concatenate(parts)
        return array if places is None else array[places]
    rows = [row for part in parts for row in part]
    return rows if places is None else [rows[place] for place in places.tolist()]


def _fields(outputs: Example) -> object:
    if isinstance(outputs, dict):
        return outputs.keys()
    return len(outputs) if isinstance(outputs, tuple) else None
