"""All that the two iterators share. They differ only in where a batch is loaded."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable
from typing import Any

import chainer

from chainer_ext import _checks, _seeding
from chainer_ext._serializing import is_loading
from chainer_ext.batching._structure import detach
from chainer_ext.datasets._group import EpochGroup
from chainer_ext.iterators import _cursor, _snapshot
from chainer_ext.iterators._cursor import Lap, Sampler, Segment, State
from chainer_ext.iterators._fetch import Fetcher
from chainer_ext.iterators._samplers import BucketOrderSampler
from chainer_ext.workers._codec import Failure


class ToggleableShuffling:
    """Comes before a stock iterator in the bases, and replaces all of it but the simplest getters.

    Attributes:
        examples_served: How many examples this object has returned.
        seconds_waited: How long that took.
    """

    repeat = True  # Hides the stock serial iterator's read-only property.
    _state: State

    def _set_up(
        self,
        dataset: Any,
        batch_size: int,
        repeat: bool,
        shuffle: bool | None,
        order_sampler: Sampler,
        seed: int | None,
        last_batch: str,
        converter: Callable[..., Any] | None,
    ) -> None:
        if shuffle and order_sampler is not None:
            raise ValueError(
                f"shuffle={shuffle!r} conflicts with an order_sampler: pass shuffle=None to use "
                "the sampler now, or shuffle=False to use it once shuffling starts"
            )
        self.batch_size = batch_size
        self.repeat = self._repeat = repeat
        self._last_batch = _checks.one_of("last_batch", last_batch, ("wrap", "short", "drop"))
        self._converter = _checks.callable_or_none("converter", converter)
        self._use_sampler(order_sampler)
        self.dataset = dataset
        if isinstance(order_sampler, BucketOrderSampler):  # Now, not epochs later at the switch.
            order_sampler._check_size(len(dataset))
        lap = Lap(_seeding.resolve(seed), len(dataset), shuffle is None or bool(shuffle))
        self._state = _cursor.start(lap, self._sampler)
        self._previous_epoch_detail = -1.0
        self.examples_served = 0
        self.seconds_waited = 0.0
        if repeat:
            _cursor.check_can_repeat(self._state, self._batch_size, self._last_batch)

    def _load(self, segments: list[Segment], convert: bool, after: State | None) -> Any:
        """Returns the batch, or its `Failure`. `after` is the state to prefetch from, if any."""
        raise NotImplementedError

    def __next__(self) -> Any:
        began = time.perf_counter()
        try:
            batch = self._advance()
        except StopIteration as error:  # It would pass for the end of the data.
            raise RuntimeError("StopIteration was raised by a sampler or a hook") from error
        if type(batch) is Failure:
            try:
                raise batch.error
            finally:
                del batch  # Or a cycle through the traceback would keep the workers alive.
        self.examples_served += len(batch)
        self.seconds_waited += time.perf_counter() - began
        return batch

    def next(self) -> Any:
        return self.__next__()

    def _advance(self) -> Any:
        self._follow_dataset_size()
        before = self._state
        after, segments = _cursor.step(
            before, self._batch_size, self.repeat, self._last_batch, self._sampler
        )
        if not segments:
            batch = Failure(StopIteration())
        elif self._epoch_datasets.changes_each_epoch:
            batch = self._load_by_epoch(segments, after)
        else:
            batch = self._load(segments, self._converter is not None, after)

        # A batch that failed is passed over, as in stock. One cut short by Ctrl-C is not.
        self._previous_epoch_detail = _detail(before)
        self._state = after
        if after.is_new_epoch:
            self._epoch_datasets.catch_up(after.lap.passes)
        return batch

    def _load_by_epoch(self, segments: list[Segment], after: State) -> Any:
        """Runs the datasets' ``on_epoch_end`` between the parts of a batch that spans epochs."""
        self._epoch_datasets.catch_up(segments[0].lap.passes)
        if self.repeat:  # An evaluation follows its epoch, so it is meant to see later state.
            self._epoch_datasets.warn_if_ahead(segments[0].lap.passes)
        if len(segments) == 1:
            return self._load(segments, self._converter is not None, after)
        batch: list[Any] = []
        for segment in segments:
            self._epoch_datasets.catch_up(segment.lap.passes)
            part = self._load([segment], False, None)
            if type(part) is Failure:
                return part
            batch += map(detach, part)  # on_epoch_end may rewrite the arrays under these rows.
        try:
            return batch if self._converter is None else self._fetcher.convert(batch, segments)
        except Exception as error:
            return Failure(error)

    def _follow_dataset_size(self) -> None:
        size = len(self._fetcher.dataset)
        if size != self._state.lap.dataset_size:
            self._state = _cursor.resize(self._state, size, self._sampler)

    def start_shuffle(self) -> None:
        """Shuffles what this epoch has not served yet, and every later epoch."""
        self._follow_dataset_size()
        self._state = _cursor.start_shuffle(self._state, self._sampler)

    def stop_shuffle(self) -> None:
        """Serves the rest of this epoch, and every later epoch, in index order."""
        self._state = _cursor.stop_shuffle(self._state)

    def reset(self) -> None:
        """Goes back to the start, with a new order if shuffling. `elapsed_epochs` is kept."""
        lap = _cursor.retry(self._state.lap._replace(dataset_size=len(self.dataset)))
        self._state = _cursor.start(lap, self._sampler)
        self._previous_epoch_detail = -1.0

    def set_epoch(self, epoch: int) -> None:
        """Sets `elapsed_epochs`, which from now on changes only through this method."""
        epoch, lap = _checks.whole("epoch", epoch, minimum=0), self._state.lap
        if epoch != lap.passes or not lap.pinned:
            attempt = lap.attempt if epoch == lap.passes else 0
            lap = lap._replace(passes=epoch, attempt=attempt, pinned=True)
            self._state = self._state._replace(lap=lap)
            self._epoch_datasets.catch_up(epoch)

    def serialize(self, serializer: Any) -> None:
        attached = _snapshot.Attachments(self._sampler, self._epoch_datasets)
        if not is_loading(serializer):
            self._follow_dataset_size()  # As the next batch would, so that the sizes saved agree.
            _snapshot.save(serializer, self._state, self._previous_epoch_detail, attached)
            return
        loaded = _snapshot.load(serializer, self._state, self.dataset, self._sampler, attached)
        if loaded is None:
            return
        self._state, previous = loaded
        if previous is None:  # Early versions of Chainer did not save it.
            detail = self.epoch_detail
            previous = (
                max(detail - self._batch_size / max(self._epoch_size, 1), 0.0) if detail else -1.0
            )
        self._previous_epoch_detail = previous

    def __copy__(self) -> Any:
        other = object.__new__(type(self))
        state = self.__getstate__()
        shared = (self.dataset, _seeding.NUMPY_GLOBAL, _seeding.PYTHON_GLOBAL)
        memo = {id(value): value for value in shared}
        for name in ("_sampler", "_given_sampler"):
            state[name] = copy.deepcopy(state[name], memo)
        other.__setstate__(state)
        return other

    def __getstate__(self) -> dict[str, Any]:
        return dict(vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    @property
    def shuffling(self) -> bool:
        return bool(self._state.lap.shuffling)

    @property
    def elapsed_epochs(self) -> int:
        """The number of finished passes. Unlike ``epoch``, it survives `reset`."""
        return self._state.lap.passes

    @property
    def epoch_detail(self) -> float:
        return _detail(self._state)

    @property
    def _epoch_size(self) -> int:
        return self._state.epoch_size

    @property
    def batch_size(self) -> int:
        return self._batch_size

    @batch_size.setter
    def batch_size(self, value: int) -> None:
        self._batch_size = _checks.whole("batch_size", value)

    @property
    def dataset(self) -> Any:
        return self._fetcher.dataset

    @dataset.setter
    def dataset(self, dataset: Any) -> None:
        if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
            raise TypeError(f"dataset must have __len__ and __getitem__, but is {dataset!r}")
        self._check_dataset(dataset)
        self._fetcher = Fetcher(dataset, self._converter)
        self._epoch_datasets = EpochGroup(dataset)

    def _check_dataset(self, dataset: Any) -> None:
        pass

    @property
    def order_sampler(self) -> Sampler:
        if self._given_sampler is None and self.shuffling:
            return chainer.iterators.ShuffleOrderSampler()  # type: ignore[no-any-return]
        return self._given_sampler

    @order_sampler.setter
    def order_sampler(self, sampler: Sampler) -> None:
        self._use_sampler(sampler)
        # As in stock, having a sampler means shuffling. But ChainerMN's synchronized iterator,
        # which first sets `communicator` on us, only means to give all ranks the same one.
        if sampler is None or not hasattr(self, "communicator"):
            lap = self._state.lap._replace(shuffling=sampler is not None)
            self._state = self._state._replace(lap=lap)

    def _use_sampler(self, sampler: Sampler) -> None:
        self._given_sampler: Sampler = _checks.callable_or_none("order_sampler", sampler)
        is_plain_shuffle = (
            type(sampler) is chainer.iterators.ShuffleOrderSampler
            and sampler._random is _seeding.NUMPY_GLOBAL  # type: ignore[union-attr]
        )
        self._sampler = None if is_plain_shuffle else sampler


def _detail(state: State) -> float:
    return state.epoch + state.current_position / (state.epoch_size or 1)
