"""The one way into user code: datasets, converters, samplers and epoch hooks."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar

from chainer_ext.core import _seeding
from chainer_ext.core._types import T


class Scope:
    """What user code may see during one call.

    Attributes:
        purpose, key: The name and the numbers of its random streams.
        epoch: The iterator's epoch that the call belongs to, if any.
        seeds_globals: Whether ``numpy.random`` and its like are seeded, and restored afterwards.
        offset: While examples are read one by one, the place of the current one in its span.
    """

    __slots__ = ("epoch", "key", "offset", "purpose", "rank", "seeds_globals")

    def __init__(self, purpose: str, key: tuple[int, ...], epoch: int | None, rank: int) -> None:
        self.purpose, self.key, self.epoch, self.rank = purpose, key, epoch, rank
        self.seeds_globals = True
        self.offset: int | None = None


# Unlike an attribute of the dataset, this passes through any wrapper and can run ahead.
_scope: ContextVar[Scope | None] = ContextVar("scope", default=None)


def call_user_code(scope: Scope, function: Callable[..., T], *arguments: object) -> T:
    """Calls `function` within `scope`, and leaves the caller's generators as they were.

    Saving changes nothing and restoring can be repeated, so a signal handler may raise anywhere.
    """
    outer = _scope.get()
    saved = _seeding.save_globals() if scope.seeds_globals else None
    try:
        try:
            _scope.set(scope)
            if saved:
                _seeding.seed_globals(scope.purpose, scope.key)
            return function(*arguments)
        finally:
            _leave(outer, saved)
    except BaseException:
        _leave(outer, saved)
        raise


def _leave(outer: Scope | None, saved: _seeding.Saved | None) -> None:
    _scope.set(outer)
    if saved:
        _seeding.restore_globals(saved)


def current_epoch() -> int | None:
    scope = _scope.get()
    return None if scope is None else scope.epoch


def current_rank() -> int:
    scope = _scope.get()
    return _seeding.launcher_rank() if scope is None else scope.rank
