"""The one way into user code: datasets, converters, samplers and epoch hooks."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar, copy_context
from typing import NamedTuple

import numpy

from chainer_ext.protocols import T
from chainer_ext.user_code import randomness
from chainer_ext.user_code.calling._config import local_config
from chainer_ext.user_code.randomness import HeldGenerators, SavedGlobals


class Scope:
    """What user code may see during one call.

    Attributes:
        purpose, key: The name and the numbers of its random streams. For examples the last
            number is the position of their span.
        epoch: The iterator's epoch that the call belongs to, if any.
        held: The generators that the code holds itself, if any.
        offset: While examples are read one by one, the place of the current one in its span.
    """

    __slots__ = ("epoch", "generator", "held", "key", "offset", "purpose", "rank", "seeded")

    def __init__(
        self,
        purpose: str,
        key: tuple[int, ...],
        epoch: int | None,
        rank: int,
        held: HeldGenerators | None = None,
    ) -> None:
        self.purpose, self.key = purpose, key
        self.epoch, self.rank = epoch, rank
        self.held = held
        self.offset: int | None = None
        #: What `current_rng` has last given, and for which offset.
        self.generator: tuple[int | None, numpy.random.Generator] | None = None
        #: The generators that `seed_once` has seeded.
        self.seeded: list[HeldGenerators] = []


# An attribute of the dataset would not pass through wrappers, nor let workers run ahead.
_scope: ContextVar[Scope | None] = ContextVar("scope", default=None)
#: Loader threads share the global generators with the trainer, so they must not seed them.
in_loader_thread: ContextVar[bool] = ContextVar("in_loader_thread", default=False)
#: A worker process draws nothing between its tasks, so its generators need no restoring there.
in_worker: ContextVar[bool] = ContextVar("in_worker", default=False)


def call_user_code(scope: Scope, function: Callable[..., T], *arguments: object) -> T:
    """Calls `function` within `scope`, then restores the caller's generators and config.

    A signal handler may raise in the middle of restoring, which is then done a second time.
    """
    outer = _scope.get()
    seeds = not in_loader_thread.get()
    restores = seeds and (outer is not None or not in_worker.get())
    caller = _Caller(
        outer,
        local_config().copy(),
        SavedGlobals() if restores else None,
        scope.held.save() if restores and scope.held else [],
    )
    try:
        try:
            _scope.set(scope)
            if caller.global_generators:
                caller.global_generators.take_cached_normal()
            if seeds:
                randomness.seed_globals(scope.purpose, scope.key)
                if scope.held:
                    scope.held.seed(scope.purpose, scope.key)
            return function(*arguments)
        finally:
            caller.restore()
    except BaseException:
        caller.restore()
        raise


class _Caller(NamedTuple):
    """What a call of user code must leave as it was."""

    scope: Scope | None
    config: dict[str, object]
    global_generators: SavedGlobals | None
    held_generators: list[tuple[object, object]]

    def restore(self) -> None:
        _scope.set(self.scope)
        config = local_config()
        config.clear()
        config.update(self.config)
        if self.held_generators:
            HeldGenerators.restore(self.held_generators)
        if self.global_generators:
            self.global_generators.restore()


def seed_once(generators: HeldGenerators) -> None:
    """Seeds generators that user code is handed during its call, unless it has had them already."""
    scope = _scope.get()
    if scope is None or generators in scope.seeded or in_loader_thread.get():
        return
    scope.seeded.append(generators)
    generators.seed(f"later {scope.purpose}", scope.key)


def in_epoch(epoch: int, function: Callable[..., T], *arguments: object) -> T:
    """Calls `function` so that epoch-counted datasets are in this epoch.

    The global generators are not seeded for it.
    """
    context = copy_context()
    context.run(_scope.set, Scope("epoch", (), epoch, current_rank()))
    return context.run(function, *arguments)


def current_rng() -> numpy.random.Generator:
    """The generator of the example that is being loaded: the same draws in every iterator class.

    It is fixed by the seed, the epoch and the example's position. Calls within one example continue
    one generator. A converter, ``__getitems__``, sampler or epoch hook gets one for its whole call.

    Raises:
        RuntimeError: Outside code that one of our iterators has called.
    """
    scope = _scope.get()
    if scope is None:
        raise RuntimeError(
            "current_rng() works only in code that a chainer_ext iterator calls, such as a dataset "
            "or a converter, and only in the thread that it is called in"
        )
    if scope.generator is None or scope.generator[0] != scope.offset:
        if scope.offset is None:
            bits = randomness.bits(f"rng {scope.purpose}", *scope.key)
        else:
            bits = randomness.bits("rng", *scope.key[:-1], scope.key[-1] + scope.offset)
        scope.generator = scope.offset, numpy.random.Generator(bits)
    return scope.generator[1]


def current_epoch() -> int | None:
    scope = _scope.get()
    return None if scope is None else scope.epoch


def current_rank() -> int:
    scope = _scope.get()
    return randomness.process_rank() if scope is None else scope.rank
