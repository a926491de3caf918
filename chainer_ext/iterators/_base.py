"""All that the iterators share. They differ only in their executor."""

from __future__ import annotations

import copy
import functools
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar, cast

import chainer
import numpy

from chainer_ext import checks, messages
from chainer_ext.data.columns import as_dataset, is_indexed, refuse_columns_in_tuple
from chainer_ext.data.epochs import EpochGroup
from chainer_ext.iterators import _resuming, _snapshot
from chainer_ext.iterators._arguments import (
    LastBatch,
    OnError,
    OnResize,
    Shard,
    checked_order_sampler,
    conflict,
    join_ranks,
    make_planner,
)
from chainer_ext.iterators._error_log import ErrorLog, served_indices
from chainer_ext.iterators._pipeline import Pipeline
from chainer_ext.iterators.ordering import BatchSampler, Cursor, OrderSampler, Step, ordering_for
from chainer_ext.loading import (
    EpochKey,
    EpochPlan,
    HeldObjects,
    Loader,
    LoadOptions,
    Refills,
    Span,
    Task,
    is_stored,
)
from chainer_ext.loading.executors import PATIENCE, Executor
from chainer_ext.protocols import Converter, Dataset, Indices, Serializer, T
from chainer_ext.serializing import is_loading
from chainer_ext.systems import new_lock
from chainer_ext.user_code import randomness
from chainer_ext.user_code.randomness import HeldGenerators

Self = TypeVar("Self", bound="BaseIterator")


class _default_property(Generic[T]):
    """A property that gives way if a user's subclass sets an attribute of the same name."""

    def __init__(self, getter: Callable[[Any], T]) -> None:
        self._getter, self.__doc__ = getter, getter.__doc__

    def __get__(self, owner: object, kind: type | None = None) -> T:
        return cast(T, self) if owner is None else self._getter(owner)


class BaseIterator:
    """Comes before Chainer's iterator in the bases, and replaces all that it does.

    Attributes:
        examples_served: How many examples this object has returned.
        seconds_waited: How long that took.
        shard: This iterator's ``(rank, size)``, or None.
    """

    dataset_timeout: float | None = None
    #: Whether workers read copies of the dataset, which miss an edit.
    _reads_copies = False
    #: Whether the generators that the dataset holds are seeded for each batch, as copies must be.
    _seeds_held = False
    _served: list[Span] | Indices | None = None
    _pipeline: Pipeline | None = None
    _generators: HeldGenerators | None = None
    _epoch_datasets: EpochGroup
    _finalized = False

    @checks.known_keywords
    def __init__(
        self,
        dataset: Dataset,
        batch_size: int | None = None,
        repeat: bool = True,
        shuffle: bool | None = None,
        order_sampler: OrderSampler | None = None,
        *,
        seed: int | None = None,
        last_batch: LastBatch = "wrap",
        converter: Converter | None = None,
        batch_sampler: BatchSampler | None = None,
        shard: Shard | None = None,
        on_error: OnError = "raise",
        max_errors: int = 100,
        on_resize: OnResize = "raise",
    ) -> None:
        self._cursor_lock = new_lock()
        self._shuffle = shuffle
        self._repeat = repeat
        self._sampler = order_sampler
        checked_order_sampler(order_sampler)
        planner = make_planner(batch_size, repeat, order_sampler, batch_sampler, last_batch)
        if shuffle and order_sampler is not None:
            raise ValueError(
                f"shuffle={shuffle!r} conflicts with an order_sampler: pass shuffle=None to "
                "use the sampler now, or shuffle=False to use it once shuffling starts"
            )
        self._on_resize = checks.one_of("on_resize", on_resize, ("raise", "restart_epoch"))
        checks.one_of("on_error", on_error, ("raise", "skip", "replace"))
        self._errors = ErrorLog(on_error, checks.whole("max_errors", max_errors, 0), set())
        self._is_sharded = shard is not None
        if self._is_sharded and on_error == "skip" and repeat:
            raise ValueError(
                'on_error="skip" would put the ranks of shard out of step: use "replace"'
            )
        self._converter = checks.callable_or_none("converter", converter)
        self.dataset = dataset
        length = self._length(0)
        planner.ordering.check_size(length)  # Now, not epochs later at the switch.
        #: As the script has given it.
        self._given_seed = seed
        rank, n_ranks, seed = join_ranks(shard, seed, length, self._epoch_datasets)
        self._shard_communicator = None if isinstance(shard, (tuple, list)) else shard
        #: Set for the test iterator beside a sharded one.
        self._is_whole_on_all_ranks = False
        self.shard = (rank, n_ranks) if self._is_sharded else None
        self._planner = planner._replace(rank=rank, n_ranks=n_ranks)
        self._start(EpochKey(seed), shuffle is None or bool(shuffle), False)
        self._planner.check(self._state)
        self.examples_served = 0
        self.seconds_waited = 0.0

    def _start(self, key: EpochKey, shuffling: bool, is_pinned: bool) -> None:
        cursor = Cursor(0, 0, False, EpochPlan(0), key, shuffling, is_pinned)
        self._state: Cursor = self._planner.start(cursor, self._length(key.epoch))
        self._previous_epoch_detail = -1.0

    def _length(self, epoch: int) -> int:
        return self._epoch_datasets.length(self._rows, epoch)

    def _make_executor(self, loader: Loader) -> Executor:
        return Executor(loader)

    def _new_pipeline(self) -> Pipeline:
        held_objects = self._take(self._dataset)  # It may have been edited since it was given.
        rank = 0 if self._is_sharded else randomness.process_rank()
        tolerates_errors = self._errors.on_error != "raise"
        options = LoadOptions(self._converter, rank, tolerates_errors, None, self._seeds_held)
        executor = self._make_executor(Loader(self._rows, options, held_objects, self._refills))
        digest = (
            functools.partial(held_objects.digest, self._dataset) if self._reads_copies else None
        )
        return Pipeline(executor, self._epoch_datasets, self._errors, digest)

    def _running(self) -> Pipeline:
        pipeline = self._pipeline
        if pipeline is None:
            pipeline = self._pipeline = self._new_pipeline()
        if self._finalized:  # Checked second, as another thread may finalize at any moment.
            raise RuntimeError(
                "next() was called on a finalized iterator; a Trainer finalizes its iterators "
                "when it ends. Make a new one, or go on from here with copy.copy(iterator)"
            )
        pipeline.timeout = self.dataset_timeout
        return pipeline

    def __next__(self) -> Any:
        began = time.perf_counter()
        try:
            with self._cursor_lock:
                if self._state.is_new_epoch or not self._state.current_position:
                    self._follow_edits()
                    self._follow_training()
                pipeline = self._running()
                before = self._current()
                after, spans, (batch, bad, failure) = pipeline.serve(self._planner, before)
                # A batch that failed is passed over, as in Chainer. One cut short by Ctrl-C is not.
                self._move(before, after, served_indices(spans, bad) if bad else spans)
        except StopIteration as error:  # It would pass for the end of the data.
            raise RuntimeError("StopIteration was raised by a sampler or a hook") from error
        if failure:
            try:
                raise failure.error
            finally:
                del failure, bad  # Or a cycle through the traceback would keep the workers alive.
        self.examples_served += len(batch)
        self.seconds_waited += time.perf_counter() - began
        return batch

    def next(self) -> Any:
        """The next batch, a list of examples. Without ``repeat``, ``StopIteration`` at the end."""
        return self.__next__()

    def __iter__(self: Self) -> Self:
        return self

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.finalize()

    def _follow_edits(self) -> None:
        """Before a pass, restarts the loading if its copy of the dataset may be out of date."""
        pipeline = self._pipeline
        if pipeline is None or (self._state.epoch and not self.repeat):
            return
        # A view, as of a frame, may hold converted copies of the columns.
        is_view = self._rows is not self._dataset
        is_outdated = pipeline.is_outdated() if self._reads_copies else is_view
        if is_outdated:
            self._close(PATIENCE)

    def _training_epoch(self) -> int | None:
        """If this iterator evaluates a dataset that another trains on, the other's epoch."""
        return None if self._state.is_pinned else self._epoch_datasets.training_epoch()

    def _follow_training(self) -> None:
        if (epoch := self._training_epoch()) is not None:
            self._state = self._state._replace(key=self._state.key._replace(epoch=epoch))

    def _move(self, before: Cursor, after: Cursor, served: list[Span] | Indices) -> None:
        is_evaluation = after.is_new_epoch and self._training_epoch() is not None
        if is_evaluation:
            after = after._replace(key=before.restarted_key)  # An evaluation is no epoch.
        # One statement, so that Ctrl-C cannot come between the two.
        self._previous_epoch_detail, self._state = before.epoch_detail, after
        if len(served):
            self._served = served
        if after.is_new_epoch:
            self._epoch_datasets.catch_up(after.key.epoch)
        if self._epoch_datasets.members and len(served):
            self._epoch_datasets.note_epoch_end(after.key.epoch > before.key.epoch)
        if is_evaluation:
            self._epoch_datasets.note_evaluation()

    def _current(self) -> Cursor:
        """The cursor, once it has followed the dataset's length and the sampler's settings."""
        cursor = self._state
        size = self._length(cursor.key.epoch)
        if size != cursor.plan.dataset_size or self._planner.ordering.is_stale(cursor):
            self._drop_guesses()
            self._state = self._planner.revise(cursor, size)
        return self._state

    def _drop_guesses(self) -> None:
        if pipeline := self._pipeline:
            pipeline.executor.drop()

    def _close(self, patience: float) -> None:
        pipeline, self._pipeline = self._pipeline, None
        if pipeline:
            pipeline.executor.close(patience)

    def finalize(self) -> None:
        """Ends the threads, if there are any. The next batch starts them again."""
        self._close(1.0)

    def skip(self, n: int) -> None:
        """Moves on as `n` calls of ``next()`` would if no example failed, and loads nothing."""
        with self._cursor_lock:
            if checks.whole("n", n, minimum=0):
                self._drop_guesses()
                before = self._finish(self._planner.skip(self._current(), int(n) - 1)).cursor
                self._move(before, *self._finish(self._planner.step(before))[:2])

    def _finish(self, step: Step) -> Step:
        while step.ends_epoch:
            epoch = step.cursor.next_key.epoch
            self._epoch_datasets.catch_up(epoch)
            step = self._planner.next_epoch(step, self._length(epoch))
        return step

    def start_shuffle(self) -> None:
        """Shuffles what this epoch has not served yet, and every later epoch."""
        with self._cursor_lock:
            self._drop_guesses()
            self._state = self._planner.toggle(self._current(), True)

    def stop_shuffle(self) -> None:
        """Serves the rest of this epoch, and every later epoch, in index order."""
        with self._cursor_lock:
            self._drop_guesses()
            self._state = self._planner.toggle(self._state, False)

    def reset(self) -> None:
        """Goes back to the start, with a new order if shuffling. `elapsed_epochs` is kept."""
        with self._cursor_lock:
            self._drop_guesses()
            self._start(self._state.restarted_key, self._state.shuffling, self._state.is_pinned)

    def set_epoch(self, epoch: int) -> None:
        """Sets `elapsed_epochs`, which from now on changes only through this method."""
        with self._cursor_lock:
            epoch = checks.whole("epoch", epoch, minimum=0)
            key = self._state.key
            key = key if epoch == key.epoch else EpochKey(key.seed, epoch)
            self._state = self._state._replace(key=key, is_pinned=True)
            self._epoch_datasets.catch_up(epoch)

    def serialize(self, serializer: Serializer) -> None:
        with self._cursor_lock:
            sampler = self._planner.ordering.sampler
            parts = _resuming.StatefulParts(sampler, self._length, self._epoch_datasets)
            cursor = self._state if is_loading(serializer) else self._current()
            plan = cursor.plan._replace(dataset_size=self._length(cursor.key.epoch))
            now = _snapshot.Snapshot(
                cursor._replace(plan=plan),
                self._previous_epoch_detail,
                parts.sampler is not None,
                len(parts.datasets.members),
                numpy.array(sorted(self._errors.failed), numpy.intp),
                len(parts.generators),
                self._refills.are_seen,
                None if is_loading(serializer) else self._held_state(),
            )
            if not is_loading(serializer):
                _snapshot.write(serializer, now)
                parts.serialize(serializer)
            elif saved := _snapshot.read(serializer, now, sampler is not None):
                self._load(serializer, parts, saved)

    def _load(
        self, serializer: Serializer, parts: _resuming.StatefulParts, saved: _snapshot.Snapshot
    ) -> None:
        def fit() -> tuple[Cursor, float]:
            length = self._length(saved.cursor.key.epoch)
            return _resuming.fit(saved, self._planner, length, self._on_resize)

        self._drop_guesses()
        self._state, self._previous_epoch_detail = parts.load(serializer, saved, fit)
        self._epoch_datasets.note_epoch_end(self._state.is_new_epoch)
        self._errors.failed.clear()
        self._errors.failed.update(saved.failed.tolist())
        self._served = None
        self._refills.are_seen |= saved.refills
        if saved.held is not None:
            self._close(PATIENCE)  # Workers have the old keys.
            generators = self._look_for_generators()
            generators.set_keys(saved.held.keys)
            if saved.held.rank == self._rank:  # Or all ranks would draw the same.
                generators.set_states(saved.held.states)

    @property
    def _rank(self) -> int:
        return self.shard[0] if self.shard else randomness.process_rank()

    def _look_for_generators(self) -> HeldGenerators:
        """The dataset may have made or replaced some since the last look."""
        held_objects = HeldObjects(self._generators, dataset=self._rows, converter=self._converter)
        self._generators = held_objects.generators
        return held_objects.generators

    def _held_state(self) -> _snapshot.Held | None:
        if self._converter is None and is_stored(self._rows):  # Nothing draws while it is read.
            return None
        generators = self._look_for_generators()
        states = generators.states()
        return _snapshot.Held(self._rank, generators.take_keys(), states) if states else None

    def __repr__(self) -> str:
        sampler = self._planner.ordering.sampler
        facts = [
            f"{self._state.plan.dataset_size:,} examples",
            f"batches of {self.batch_size}" if self.batch_size else "batches by batch_sampler",
            "shuffled" if self.shuffling else "not shuffled",
            *([] if sampler is None else [messages.brief(sampler)]),
            *(f"{x}={vars(self)[x]}" for x in ("n_processes", "n_threads") if x in vars(self)),
            f"at epoch {self.epoch_detail:.4g}" + ("" if self.repeat else " of 1"),
        ]
        return f"<{type(self).__name__}: {', '.join(facts)}>"

    def __copy__(self) -> Any:
        other = object.__new__(type(self))
        other.__setstate__(self.__getstate__())
        other._shard_communicator = self._shard_communicator
        memo = {id(x): x for x in (self.dataset, randomness.NUMPY_GLOBAL, randomness.PYTHON_GLOBAL)}
        with suppress(Exception):  # A sampler that cannot be copied is shared, as in Chainer.
            other._sampler, other._planner = copy.deepcopy((self._sampler, other._planner), memo)
        return other

    def __getstate__(self) -> dict[str, object]:
        left_behind = ("_pipeline", "_cursor_lock", "_shard_communicator")
        return {
            **vars(self),
            **dict.fromkeys(left_behind),
            "_finalized": False,
            "_planner": self._planner._replace(foreseen={}),
            "_errors": copy.deepcopy(self._errors),
        }

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, _cursor_lock=new_lock())
        self._epoch_datasets = copy.copy(self._epoch_datasets)
        self._epoch_datasets.set_repeat(self._repeat)

    @_default_property
    def seed(self) -> int:
        """The seed in use."""
        return self._state.key.seed

    @_default_property
    def indices(self) -> Indices | None:
        """The indices of the batch last served or skipped, or None before the first."""
        served = self._served
        if served is None:
            return None
        return (Task(served, False).indices if isinstance(served, list) else served).copy()

    @_default_property
    def failed(self) -> list[int]:
        """The indices that ``on_error`` has let pass, in ascending order."""
        return sorted(self._errors.failed)

    @_default_property
    def batches_per_epoch(self) -> float:
        """How many calls of ``next()`` the current epoch takes on this rank.

        It is a fraction where batches or steps span epochs, as under ``last_batch="wrap"``.
        """
        with self._cursor_lock:
            return self._planner.batches_per_epoch(self._current().plan)

    @property
    def shuffling(self) -> bool:
        """Whether shuffling is on."""
        return self._state.shuffling

    @property
    def elapsed_epochs(self) -> int:
        """The number of finished epochs. Unlike ``epoch``, it survives `reset`."""
        return self._state.key.epoch

    @property
    def epoch(self) -> int:
        """The number of epochs that have ended since the start or the last `reset`."""
        return self._state.epoch

    @property
    def is_new_epoch(self) -> bool:
        """Whether the last batch has ended an epoch."""
        return self._state.is_new_epoch

    @property
    def current_position(self) -> int:
        return self._state.current_position

    @property
    def previous_epoch_detail(self) -> float | None:
        return None if self._previous_epoch_detail < 0 else self._previous_epoch_detail

    @property
    def epoch_detail(self) -> float:
        """`epoch`, plus the share of the present epoch that has been served."""
        return self._state.epoch_detail

    @property
    def repeat(self) -> bool:
        return self._planner.repeat

    @repeat.setter
    def repeat(self, value: bool) -> None:
        self._repeat = value
        self._planner = self._planner._replace(repeat=value)
        self._epoch_datasets.set_repeat(value)

    @property
    def batch_size(self) -> int | None:
        """The batch size, which may be assigned at any time. None under a ``batch_sampler``."""
        return self._planner.batch_size or None

    @batch_size.setter
    def batch_size(self, value: int) -> None:
        if self.batch_size is None:
            raise conflict("batch_size")
        self._planner = self._planner._replace(batch_size=checks.whole("batch_size", value))

    @property
    def dataset(self) -> Any:
        return self._dataset

    @dataset.setter
    def dataset(self, dataset: Dataset) -> None:
        streams = self._take(dataset).streams
        self._refills = Refills()
        if streams:
            messages.warn(
                f"{streams[0]} is a generator or an iterator, so its values repeat after a "
                "resume: read it once with chainer_ext.pack()"
            )

    def _take(self, dataset: Dataset) -> HeldObjects:
        refuse_columns_in_tuple(dataset)
        rows = as_dataset("dataset", dataset, splits_tuple=False)
        if not is_indexed(rows):
            raise TypeError(
                f"dataset must have __len__ and __getitem__, but is {messages.brief(dataset)}. "
                "For a generator or a stream, pass chainer_ext.pack(dataset)"
            )
        held_objects = HeldObjects(self._generators, dataset=rows, converter=self._converter)
        self._check_dataset(rows, held_objects)
        datasets = EpochGroup(rows, held_objects.epoch_datasets)
        datasets.set_repeat(self._repeat)
        if self._is_sharded:
            datasets.shard()
        with self._cursor_lock:
            self._close(PATIENCE)
            self._dataset = dataset
            self._rows: Dataset = rows
            self._epoch_datasets = datasets
            self._generators = held_objects.generators
        return held_objects

    def _check_dataset(self, rows: Dataset, held_objects: HeldObjects) -> None:
        """Raises if this class cannot read the dataset."""

    @property
    def order_sampler(self) -> OrderSampler | None:
        is_default = self._sampler is None and self.shuffling and self.batch_size
        return chainer.iterators.ShuffleOrderSampler() if is_default else self._sampler

    @order_sampler.setter
    def order_sampler(self, sampler: OrderSampler | None) -> None:
        if self.batch_size is None:
            raise conflict("order_sampler")
        self._sampler = checked_order_sampler(sampler)
        self._planner = self._planner._replace(ordering=ordering_for(sampler))
        # As in Chainer, having a sampler means shuffling. But ChainerMN's synchronized iterator,
        # which first sets `communicator` on us, only means to give all ranks the same one.
        if sampler is None or not hasattr(self, "communicator"):
            self._state = self._state._replace(shuffling=sampler is not None)
