"""All that the iterators share. They differ only in their executor."""

from __future__ import annotations

import copy
import functools
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import chainer

from chainer_ext import snapshots
from chainer_ext.core import (
    Converter,
    Dataset,
    EpochKey,
    Failure,
    Serializer,
    checks,
    is_loading,
    new_lock,
    seeding,
)
from chainer_ext.datasets import EpochGroup
from chainer_ext.iterators._attachments import Attachments
from chainer_ext.iterators._pipeline import Pipeline
from chainer_ext.ordering import (
    BucketOrderSampler,
    Cursor,
    EpochPlan,
    OrderSampler,
    Planner,
    ordering_for,
)
from chainer_ext.sources import Loader, warn_of_held_generator

_Method = TypeVar("_Method", bound=Callable[..., object])


def _locked(method: _Method) -> _Method:
    """Lets threads share an iterator."""

    @functools.wraps(method)
    def locked(self: ToggleableShuffling, *args: object, **kwargs: object) -> object:
        with self._lock:
            return method(self, *args, **kwargs)

    return cast(_Method, locked)


class ToggleableShuffling(Pipeline):
    """Comes before Chainer's iterator in the bases, and replaces all but its simplest getters.

    Attributes:
        examples_served: How many examples this object has returned.
        seconds_waited: How long that took.
    """

    def _set_up(
        self,
        dataset: Dataset,
        batch_size: int,
        repeat: bool,
        shuffle: bool | None,
        order_sampler: OrderSampler | None,
        seed: int | None,
        last_batch: str,
        converter: Converter | None,
    ) -> None:
        if shuffle and order_sampler is not None:
            raise ValueError(
                f"shuffle={shuffle!r} conflicts with an order_sampler: pass shuffle=None to use "
                "the sampler now, or shuffle=False to use it once shuffling starts"
            )
        self._lock = new_lock()
        self._shuffle, self._repeat = shuffle, repeat
        self._sampler = checks.callable_or_none("order_sampler", order_sampler)
        self._planner = Planner(
            ordering_for(order_sampler),
            checks.whole("batch_size", batch_size),
            repeat,
            checks.one_of("last_batch", last_batch, ("wrap", "short", "drop")),
        )
        self._converter = checks.callable_or_none("converter", converter)
        self.dataset = dataset
        if isinstance(order_sampler, BucketOrderSampler):  # Now, not epochs later at the switch.
            order_sampler._check_size(len(dataset))
        self._start(EpochKey(seeding.resolve(seed)), shuffle is None or bool(shuffle), False)
        self._planner.check(self._state)
        self.examples_served = 0
        self.seconds_waited = 0.0

    def _start(self, key: EpochKey, shuffling: bool, follows: bool) -> None:
        cursor = Cursor(0, 0, False, EpochPlan(0), key, shuffling, follows)
        self._state: Cursor = self._planner.start(cursor, len(self.dataset))
        self._previous_epoch_detail = -1.0

    def __next__(self) -> Any:
        began = time.perf_counter()
        try:
            with self._lock:
                self._check_open()
                before = self._current()
                after, batch = self._serve(before)
                # A batch that failed is passed over, as in Chainer. One cut short by Ctrl-C is not.
                self._previous_epoch_detail, self._state = before.epoch_detail, after
                if after.is_new_epoch:
                    self._epoch_datasets.catch_up(after.key.epoch)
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

    def _current(self) -> Cursor:
        """The cursor, once it has followed the dataset's length."""
        if (size := len(self._loader.dataset)) != self._state.plan.dataset_size:
            self._drop_guesses()
            self._state = self._planner.resize(self._state, size)
        return self._state

    @_locked
    def start_shuffle(self) -> None:
        """Shuffles what this epoch has not served yet, and every later epoch."""
        self._drop_guesses()
        self._state = self._planner.toggle(self._current(), True)

    @_locked
    def stop_shuffle(self) -> None:
        """Serves the rest of this epoch, and every later epoch, in index order."""
        self._state = self._planner.toggle(self._state, False)

    @_locked
    def reset(self) -> None:
        """Goes back to the start, with a new order if shuffling. `elapsed_epochs` is kept."""
        self._drop_guesses()
        self._start(self._state.restarted_key, self._state.shuffling, self._state.follows)

    @_locked
    def set_epoch(self, epoch: int) -> None:
        """Sets `elapsed_epochs`, which from now on changes only through this method."""
        epoch, key = checks.whole("epoch", epoch, minimum=0), self._state.key
        key = key if epoch == key.epoch else EpochKey(key.seed, epoch)
        self._state = self._state._replace(key=key, follows=True)
        self._epoch_datasets.catch_up(epoch)

    @_locked
    def serialize(self, serializer: Serializer) -> None:
        sampler = self._planner.ordering.sampler
        attached = Attachments(sampler, self._epoch_datasets)
        counts = attached.sampler is not None, len(attached.datasets.members)
        if not is_loading(serializer):
            snapshot = snapshots.Snapshot(self._current(), self._previous_epoch_detail, *counts)
            snapshots.write(serializer, snapshot)
            return attached.serialize(serializer)
        plan = self._state.plan._replace(dataset_size=len(self.dataset))
        now = snapshots.Snapshot(
            self._state._replace(plan=plan), self._previous_epoch_detail, *counts
        )
        if (saved := snapshots.read(serializer, now, sampler is not None)) is None:
            return
        self._drop_guesses()
        cursor, previous = saved[:2]
        attached.load(serializer, saved, lambda: snapshots.check_size(cursor, len(self.dataset)))
        if previous is None:  # Early versions of Chainer did not save it.
            detail, step = cursor.epoch_detail, self.batch_size / max(cursor.plan.size, 1)
            previous = max(detail - step, 0.0) if detail else -1.0
        self._state, self._previous_epoch_detail = cursor, previous

    def __copy__(self) -> Any:
        other = object.__new__(type(self))
        other.__setstate__(self.__getstate__())
        memo = {id(x): x for x in (self.dataset, seeding.NUMPY_GLOBAL, seeding.PYTHON_GLOBAL)}
        with suppress(Exception):  # A sampler that cannot be copied is shared, as in Chainer.
            other._sampler, other._planner = copy.deepcopy((self._sampler, self._planner), memo)
        return other

    def __getstate__(self) -> dict[str, object]:
        return {
            **vars(self),
            "_prefetcher": None,
            "_version": None,
            "_lock": None,
            "_finalized": False,
        }

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, _lock=new_lock())

    @property
    def shuffling(self) -> bool:
        return self._state.shuffling

    @property
    def elapsed_epochs(self) -> int:
        """The number of finished epochs. Unlike ``epoch``, it survives `reset`."""
        return self._state.key.epoch

    @property
    def epoch_detail(self) -> float:
        return self._state.epoch_detail

    @property
    def repeat(self) -> bool:
        return self._planner.repeat

    @repeat.setter
    def repeat(self, value: bool) -> None:
        self._planner = self._planner._replace(repeat=value)

    @property
    def batch_size(self) -> int:
        return self._planner.batch_size

    @batch_size.setter
    def batch_size(self, value: int) -> None:
        self._planner = self._planner._replace(batch_size=checks.whole("batch_size", value))

    @property
    def dataset(self) -> Any:
        return self._loader.dataset

    @dataset.setter
    def dataset(self, dataset: Dataset) -> None:
        self._check_dataset(dataset)
        warn_of_held_generator(dataset=dataset, converter=self._converter)
        self._epoch_datasets = EpochGroup(dataset)
        self._loader = Loader(dataset, self._converter, self._epoch_datasets.changes_each_epoch)

    def _check_dataset(self, dataset: Dataset) -> None:
        if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
            raise TypeError(
                f"dataset must have __len__ and __getitem__, but is {checks.brief(dataset)}"
            )

    @property
    def order_sampler(self) -> OrderSampler | None:
        is_default = self._sampler is None and self.shuffling
        return chainer.iterators.ShuffleOrderSampler() if is_default else self._sampler

    @order_sampler.setter
    def order_sampler(self, sampler: OrderSampler | None) -> None:
        self._sampler = checks.callable_or_none("order_sampler", sampler)
        self._planner = self._planner._replace(ordering=ordering_for(sampler))
        # As in Chainer, having a sampler means shuffling. But ChainerMN's synchronized iterator,
        # which first sets `communicator` on us, only means to give all ranks the same one.
        if sampler is None or not hasattr(self, "communicator"):
            self._state = self._state._replace(shuffling=sampler is not None)
