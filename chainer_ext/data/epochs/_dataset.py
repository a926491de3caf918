"""The base of datasets whose examples depend on the epoch."""

from __future__ import annotations

import functools
import json
import threading
import weakref
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

import chainer
import numpy

from chainer_ext import checks, messages
from chainer_ext.protocols import Serializer
from chainer_ext.serializing import as_bytes, is_loading, optional, whole_number
from chainer_ext.systems import new_lock
from chainer_ext.user_code import calling, inspection, randomness
from chainer_ext.user_code.calling import Scope, background, call_user_code
from chainer_ext.user_code.randomness import HeldGenerators

#: One for each ``prepare_epoch`` that is running, so that it runs once and blocks nothing else.
_preparing: weakref.WeakValueDictionary[object, threading.RLock] = weakref.WeakValueDictionary()
_preparing_lock = new_lock()
#: The attributes that change as epochs pass, which is no edit to the dataset.
BOOKKEEPING = ("_own_epoch", "_prepared", "_revision", "_has_just_ended_epoch", "_hook_states")
#: Those that `EpochDataset` and `BatchedDataset` save, or that follow from the script.
OWN_ATTRIBUTES = frozenset(
    {*BOOKKEEPING, "seed", "_first_epoch", "_generator_keys", "_is_sharded", "_batch_size"}
)


class Prepared(NamedTuple):
    """What ``prepare_epoch`` has returned, and the generators that only that holds."""

    state: Any
    generators: HeldGenerators


class EpochDataset(chainer.dataset.DatasetMixin):  # type: ignore[misc]
    """A dataset that knows which epoch each example is loaded for.

    Subclasses define ``__len__`` and ``get_example``.

    Args:
        elapsed_epochs: The epoch to start from.
        seed: Fixes `rng` and the hooks' randomness. None draws one from ``numpy.random``.
    """

    _EPOCHS_KEPT = 2  # Prefetching goes back and forth over an epoch's end.

    #: Set by a sharded iterator, under which all ranks draw as rank 0 does.
    _is_sharded = False
    # These have defaults here, since a subclass of ``DatasetMixin`` need not call its base.
    _first_epoch = _own_epoch = 0
    #: Grows with each change that a worker's copy of this dataset would miss.
    _revision = 0
    #: Whether the batch that was last served has ended an epoch.
    _has_just_ended_epoch = False
    #: By epoch, the states in which ``on_epoch_end`` found the held generators that it drew from.
    #: A resume replays the hook from these, since examples may have drawn in between.
    _hook_states: Mapping[str, dict[str, str]] = MappingProxyType({})
    #: Whether its items are whole batches.
    _has_batches = False

    def __init__(self, elapsed_epochs: int = 0, seed: int | None = None) -> None:
        self._first_epoch = self._own_epoch = checks.whole("elapsed_epochs", elapsed_epochs, 0)
        self.seed = randomness.resolve_seed(seed)

    @functools.cached_property
    def seed(self) -> int:
        """If the constructor has not run, it is drawn from ``numpy.random`` at its first use."""
        return randomness.resolve_seed(None)

    @functools.cached_property
    def _prepared(self) -> dict[tuple[int, int, int], Prepared]:
        return self.__dict__.setdefault("_prepared", {})  # type: ignore[no-any-return]

    @property
    def elapsed_epochs(self) -> int:
        """While one of our iterators loads an example, its epoch; else the dataset's own count."""
        epochs = calling.current_epoch()
        return self._own_epoch if epochs is None else self._first_epoch + epochs

    @elapsed_epochs.setter
    def elapsed_epochs(self, value: int) -> None:
        self._own_epoch = checks.whole("elapsed_epochs", value, 0)
        self._has_just_ended_epoch = False

    def rng(self, index: int) -> numpy.random.Generator:
        """A new generator fixed by the seed, the epoch, `index` and the MPI rank."""
        index = checks.position(index, len(self)) if index < 0 else index
        bits = randomness.bits("example", self.seed, self._rank, self.elapsed_epochs, index)
        return numpy.random.Generator(bits)

    def prepare_epoch(self, epoch: int) -> Any:
        """Override to compute costly state for an epoch, which `epoch_state` then gives.

        Each process calls it once an epoch, with ``numpy.random`` and ``random`` seeded alike.
        """
        return None

    @property
    def epoch_state(self) -> Any:
        """What `prepare_epoch` returned for the epoch of the example being loaded."""
        prepared = self._current()
        if prepared.generators:
            calling.seed_once(prepared.generators)
        return prepared.state

    def _current(self) -> Prepared:
        key = self._rank, self.seed, self.elapsed_epochs
        with suppress(KeyError):
            return self._prepared[key]
        background.wait()
        with _preparing_lock:
            lock = _preparing.setdefault((id(self), key), new_lock())
        with lock:
            with suppress(KeyError):
                return self._prepared[key]
            newest_first = list(self._prepared)[::-1]
            for old in newest_first[self._EPOCHS_KEPT - 1 :]:  # Room is made before it is needed.
                self._prepared.pop(old, None)
            prepared = self._prepared[key] = self._prepare(key[2])
            return prepared

    @functools.cached_property
    def _generator_keys(self) -> dict[str, int]:
        """Each process runs `prepare_epoch`, so the held generators are seeded for it."""
        return HeldGenerators(_generators(self)).take_keys()

    def _prepare(self, epoch: int) -> Prepared:
        scope = _scope("prepare", (self.seed, epoch))
        own = scope.held = HeldGenerators(_generators(self))
        own.set_keys(self._generator_keys)
        state = call_user_code(scope, self.prepare_epoch, epoch)
        return Prepared(state, HeldGenerators(x for x in _generators(state) if x.value not in own))

    def on_epoch_end(self) -> None:
        """Counts an epoch. Our iterators call it in the trainer's process.

        An override may change the dataset. Workers are then restarted after every call, and load
        nothing across an epoch's end; `prepare_epoch` has neither cost.
        """
        self._own_epoch += 1
        self._has_just_ended_epoch = False
        self._revision += self._changes_each_epoch

    def reset(self) -> None:
        """Sets the epoch to 0."""
        self._first_epoch = self._own_epoch = 0
        self._prepared = {}
        self._hook_states = {}
        self._revision += 1
        self._has_just_ended_epoch = False

    def serialize(self, serializer: Serializer) -> None:
        self._own_epoch = whole_number(serializer, "elapsed_epochs", self._own_epoch)
        self._first_epoch = whole_number(serializer, "first_epoch", self._first_epoch)
        self.seed = whole_number(serializer, "seed", numpy.uint64(self.seed))  # type: ignore[arg-type]

    def __getitem__(self, index: Any) -> Any:
        if self.elapsed_epochs > self._own_epoch and self._changes_each_epoch:
            messages.warn(
                f"{type(self).__name__}.on_epoch_end() has not run for this epoch. If the "
                "dataset is inside a wrapper, keep it in an attribute of that, or use "
                "prepare_epoch(). In an evaluation, name the iterator in an EpochCounter"
            )
        return super().__getitem__(index)

    if TYPE_CHECKING:  # Python iterates by `__getitem__`, which type checkers do not know.

        def __iter__(self) -> Iterator[Any]: ...

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_prepared": {}}

    @property
    def _rank(self) -> int:
        return 0 if self._is_sharded else calling.current_rank()

    @property
    def _changes_each_epoch(self) -> bool:
        return type(self).on_epoch_end is not EpochDataset.on_epoch_end

    def _catch_up(self, epochs: int) -> None:
        """Ends epochs until `epochs` have passed, so that two callers count none twice."""
        if not self._changes_each_epoch:
            self._own_epoch = max(self._own_epoch, self._first_epoch + epochs)
        for epoch in range(self._own_epoch, self._first_epoch + epochs):
            background.wait()
            self._run_hook(epoch)
            self._own_epoch = epoch + 1  # Also if an override does not call super().
            self._revision += self._changes_each_epoch

    def _run_hook(self, epoch: int) -> None:
        held = HeldGenerators(_generators(self))
        held.set_states(self._hook_states.get(str(epoch), {}))
        before = held.states()
        call_user_code(_scope("epoch end", (self.seed, epoch)), self.on_epoch_end)
        after = held.states()
        if drawn := {path: state for path, state in before.items() if after[path] != state}:
            self._hook_states = {**self._hook_states, str(epoch): drawn}

    def _serialize_generators(self, serializer: Serializer, key: str) -> None:
        """What it takes to run the two hooks again. Few datasets have any of it."""
        keys = vars(self).get("_generator_keys", {})
        if not is_loading(serializer):
            if keys or self._hook_states:
                serializer(key, as_bytes([keys, dict(self._hook_states)]))
        elif (saved := optional(serializer, key, None, None)) is not None:
            self._generator_keys, self._hook_states = json.loads(numpy.asarray(saved).tobytes())
            if self._generator_keys != keys:
                self._prepared = {}


def is_lasting_part(value: object) -> bool:
    """Whether to look into what a dataset refers to. An epoch's state comes and goes."""
    return type(value) is not Prepared and inspection.is_part_of_dataset(value)


def _generators(root: object) -> list[inspection.Found]:
    return inspection.find(root, randomness.is_generator, is_lasting_part)


def _scope(purpose: str, key: tuple[int, int]) -> Scope:
    return Scope(purpose, key, calling.current_epoch(), calling.current_rank())
