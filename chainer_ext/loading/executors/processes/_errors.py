"""Carries an exception out of a worker with its type, its message and its traceback."""

from __future__ import annotations

import contextlib
import os
import pickle
import traceback
from typing import Any

from chainer_ext.loading.executors.processes import _shipping


class WorkerTraceback(Exception):
    """The ``__cause__`` of an exception from a worker: where it happened there."""


class Portable:
    """Pickles to `error`, or to a RuntimeError that describes it if it cannot be rebuilt."""

    def __init__(self, error: BaseException) -> None:
        notes = list(getattr(error, "__notes__", ()))
        lines = traceback.format_exception(type(error), error, error.__traceback__)
        self._trace = "".join([f"in worker process {os.getpid()}\n", *lines]).rstrip()
        if not hasattr(error, "add_note"):  # Before Python 3.11 tracebacks leave notes out.
            self._trace = "\n".join([self._trace, *notes])

        kind = type(error)
        # Pickle calls the class with `args`, which fails or garbles the message if its __init__
        # takes anything else. The second form goes round __init__.
        for form in (error, _Bare(error)):
            with contextlib.suppress(Exception):
                self._data, copy = _shipping.round_trip(form)
                if type(copy) is kind and str(copy) == str(error):
                    return
        message = f"a worker raised {kind.__qualname__}, which cannot be pickled: {error}"
        self._data, _ = _shipping.round_trip(RuntimeError("; ".join([message, *notes])))

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (self._data, self._trace)


class _Bare:
    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        return _create, (type(self._error), self._error.args), vars(self._error)


def _create(kind: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    error = kind.__new__(kind)
    error.args = args
    return error


def _arrive(data: bytes, trace: str) -> Any:
    error = pickle.loads(data)
    error.__cause__ = WorkerTraceback(trace)
    return error
