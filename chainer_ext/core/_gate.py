"""The one way into user code: datasets, converters, samplers and epoch hooks."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar

import numpy

from chainer_ext.core import _seeding, _settings
from chainer_ext.core._types import T


class Scope:
    """What user code may see during one call.

    Attributes:
        purpose, key: The name and the numbers of its random streams. For examples the last
            number is the position of their span.
        epoch: The iterator's epoch that the call belongs to, if any.
        offset: While examples are read one by one, the place of the current one in its span.
    """

    __slots__ = ("epoch", "generator", "key", "offset", "purpose", "rank")

    def __init__(self, purpose: str, key: tuple[int, ...], epoch: int | None, rank: int) -> None:
        self.purpose, self.key, self.epoch, self.rank = purpose, key, epoch, rank
        self.offset: int | None = None
        #: What `current_rng` has last given, and for which offset.
        self.generator: tuple[int | None, numpy.random.Generator] | None = None


# An attribute of the dataset would not pass through wrappers, nor let workers run ahead.
_scope: ContextVar[Scope | None] = ContextVar("scope", default=None)
#: Loader threads share the global generators with the trainer, so they must not seed them.
in_loader_thread: ContextVar[bool] = ContextVar("in_loader_thread", default=False)
#: A worker process draws nothing between its tasks, so its generators need no restoring there.
in_worker: ContextVar[bool] = ContextVar("in_worker", default=False)


def call_user_code(scope: Scope, function: Callable[..., T], *arguments: object) -> T:
    """Calls `function` within `scope`, then restores the caller's generators and settings.

    A signal handler may raise in the middle of restoring, which is then done a second time.
    """
    outer, config, seeds = _scope.get(), _settings.local_config(), not in_loader_thread.get()
    generators = _seeding.SavedGenerators() if seeds and (outer or not in_worker.get()) else None
    saved = outer, config, config.copy(), generators
    try:
        try:
            _scope.set(scope)
            if generators:
                generators.take_spare()
            if seeds:
                _seeding.seed_globals(scope.purpose, scope.key)
            return function(*arguments)
        finally:
            _leave(*saved)
    except BaseException:
        _leave(*saved)
        raise


def _leave(
    outer: Scope | None,
    config: dict[str, object],
    values: dict[str, object],
    generators: _seeding.SavedGenerators | None,
) -> None:
    _scope.set(outer)
    config.clear()
    config.update(values)
    if generators:
        generators.restore()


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
            bits = _seeding.bits(f"rng {scope.purpose}", *scope.key)
        else:
            bits = _seeding.bits("rng", *scope.key[:-1], scope.key[-1] + scope.offset)
        scope.generator = scope.offset, numpy.random.Generator(bits)
    return scope.generator[1]


def current_epoch() -> int | None:
    scope = _scope.get()
    return None if scope is None else scope.epoch


def current_rank() -> int:
    scope = _scope.get()
    return _seeding.launcher_rank() if scope is None else scope.rank
