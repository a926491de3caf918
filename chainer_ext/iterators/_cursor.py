"""Which indices come next. A position is a value, and each move is a function of it.

An order is never written to once it is in a `State`, so states may share it with each other and
with a snapshot that another thread is still writing.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Optional

import numpy
from numpy.typing import NDArray

from chainer_ext import _seeding
from chainer_ext.datasets._epoch import current_pass

Indices = NDArray[numpy.intp]
#: A user's order sampler, or None for a plain shuffle.
Sampler = Optional[Callable[[Any, int], Any]]


class Lap(NamedTuple):
    """What stays the same from batch to batch within an epoch."""

    seed: int
    dataset_size: int
    shuffling: bool
    #: Finished passes. With `attempt` and the position it keys all randomness.
    passes: int = 0
    #: Tells apart the resets and reshuffles that happen at one value of `passes`.
    attempt: int = 0
    #: Whether `passes` is set from outside and does not count.
    pinned: bool = False
    #: Whether the order has the sampler's length, which the sampler must then keep.
    sampled: bool = False


class State(NamedTuple):
    """The first four fields are stock's ``IteratorState``. No order means index order."""

    current_position: int
    epoch: int
    is_new_epoch: bool
    order: Indices | None
    lap: Lap

    @property
    def epoch_size(self) -> int:
        return self.lap.dataset_size if self.order is None else len(self.order)

    def full_order(self) -> Indices:
        return numpy.arange(self.epoch_size, dtype=numpy.intp) if self.order is None else self.order


class Segment(NamedTuple):
    """The part of a batch that lies in one epoch."""

    lap: Lap
    position: int
    indices: Indices


def start(lap: Lap, sampler: Sampler) -> State:
    return _with_new_order(State(0, 0, False, None, lap._replace(sampled=False)), sampler, 0)


def step(
    state: State, batch_size: int, repeat: bool, last_batch: str, sampler: Sampler
) -> tuple[State, list[Segment]]:
    """The state after the next batch, and that batch. No segments means the end."""
    position, epoch, _, _, lap = state
    size = state.epoch_size
    if epoch and not repeat:
        return state, []
    least = batch_size if last_batch == "drop" else 1  # The fewest examples that make a batch.
    if position + batch_size + least <= size:
        after = State(position + batch_size, epoch, False, state.order, lap)
        return after, [_segment(state, batch_size)]

    segments = []
    missing = batch_size
    while missing:
        if repeat:
            check_can_repeat(state, batch_size, last_batch)
        position, left = state.current_position, state.epoch_size - state.current_position
        count = min(missing, left) if left >= least else 0
        if count:
            segments.append(_segment(state, count))
            missing -= count
        if left - count >= least:
            return state._replace(current_position=position + count), segments
        # A sampler can tell from this position how much of the last batch is left to fill.
        state = _next_epoch(state, sampler, position if last_batch == "wrap" else state.epoch_size)
        if not repeat or (segments and last_batch != "wrap"):
            break
    return state, segments


def check_can_repeat(state: State, batch_size: int, last_batch: str) -> None:
    if state.epoch_size == 0:
        raise ValueError("an iterator that repeats needs examples, but the epoch's size is 0")
    if last_batch == "drop" and state.epoch_size < batch_size:
        raise ValueError(
            f'last_batch="drop" leaves no batch: batch_size={batch_size} is more than the '
            f"{state.epoch_size} examples of an epoch"
        )


def _segment(state: State, count: int) -> Segment:
    begin = state.current_position
    if state.order is None:
        return Segment(state.lap, begin, numpy.arange(begin, begin + count, dtype=numpy.intp))
    return Segment(state.lap, begin, state.order[begin : begin + count])


def _next_epoch(state: State, sampler: Sampler, position: int) -> State:
    lap = state.lap
    lap = retry(lap) if lap.pinned else lap._replace(passes=lap.passes + 1, attempt=0)
    return _with_new_order(State(0, state.epoch + 1, True, state.order, lap), sampler, position)


def retry(lap: Lap) -> Lap:
    return lap._replace(attempt=lap.attempt + 1)


def _with_new_order(state: State, sampler: Sampler, position: int) -> State:
    lap = state.lap
    if not lap.shuffling:
        return state._replace(order=None, lap=lap._replace(sampled=False))
    if sampler is None:
        return state._replace(order=_permute(lap, lap.dataset_size), lap=lap._replace(sampled=True))
    order = _ask(lap, sampler, state.full_order().copy(), position)
    if lap.sampled and len(order) != state.epoch_size:
        raise ValueError(
            f"order_sampler returned {len(order)} indices after {state.epoch_size}: "
            "the size of an order must not change"
        )
    return state._replace(order=order, lap=lap._replace(sampled=True))


def _permute(lap: Lap, values: Any) -> Indices:
    # RandomState, because NumPy may change what a Generator draws.
    generator = numpy.random.RandomState(_seeding.bits("order", lap.seed, lap.passes, lap.attempt))
    return numpy.asarray(generator.permutation(values), numpy.intp)


def _ask(lap: Lap, function: Callable[..., Any], *arguments: Any) -> Indices:
    """Calls a user's sampler, and checks what it returns."""
    token = current_pass.set(lap.passes)
    try:
        with _seeding.KeptGlobals():
            _seeding.seed_globals("sampler", lap.seed, lap.passes, lap.attempt)
            order = numpy.asarray(function(*arguments))
    finally:
        current_pass.reset(token)
    if order.ndim != 1 or (order.size and order.dtype.kind not in "iu"):
        raise TypeError(f"order_sampler must return a sequence of integers, not {order!r}")
    size = lap.dataset_size
    for index in (order.min(), order.max()) if order.size else ():
        if not -size <= int(index) < size:
            raise IndexError(f"order_sampler returned index {index} for {size} examples")
    return order.astype(numpy.intp) % max(size, 1)


def start_shuffle(state: State, sampler: Sampler) -> State:
    """Reorders what this epoch has not served."""
    lap = retry(state.lap._replace(shuffling=True))
    position = state.current_position
    if position == 0:
        return _with_new_order(state._replace(lap=lap), sampler, 0)

    rest = state.full_order()[position:]
    reorder = getattr(sampler, "reorder", None)
    if sampler is None:
        shuffled = _permute(lap, rest)
    elif reorder is not None:
        shuffled = _ask(lap, reorder, rest.copy())
        if not numpy.array_equal(numpy.sort(shuffled), numpy.sort(rest)):
            raise ValueError("order_sampler.reorder() must return the indices that it is given")
    else:
        drawn = _ask(lap, sampler, state.full_order().copy(), position)
        shuffled = drawn[numpy.isin(drawn, rest)]
        # A sampler that repeats or omits examples cannot order this rest: it starts next epoch.
        if not numpy.array_equal(numpy.sort(shuffled), numpy.sort(rest)):
            shuffled = _permute(lap, rest)
    return _with_rest(state._replace(lap=lap), shuffled)


def stop_shuffle(state: State) -> State:
    """Returns what this epoch has not served to index order."""
    state = state._replace(lap=state.lap._replace(shuffling=False))
    if state.current_position == 0:
        return _with_new_order(state, None, 0)
    return _with_rest(state, numpy.sort(state.full_order()[state.current_position :]))


def _with_rest(state: State, rest: Indices) -> State:
    served = state.full_order()[: state.current_position]
    return state._replace(order=numpy.concatenate([served, rest]))


def resize(state: State, dataset_size: int, sampler: Sampler) -> State:
    """Follows a dataset whose length has changed."""
    position, old_size = state.current_position, state.lap.dataset_size
    state = state._replace(lap=state.lap._replace(dataset_size=dataset_size, sampled=False))
    if position == 0:
        return _with_new_order(state._replace(order=None), sampler, 0)
    # A shuffled epoch goes on with its order, so new examples join in the next one.
    if dataset_size > (position if state.order is None else old_size):
        return state
    raise ValueError(
        f"the dataset shrank from {old_size} to {dataset_size} examples in the middle of an "
        "epoch: change it between epochs, or call reset() on the iterator"
    )
