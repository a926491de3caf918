"""How we speak to the user: values in messages, warnings, and progress bars."""

from __future__ import annotations

import reprlib
import sys
import threading
import warnings
from types import FrameType
from typing import Any

from chainer_ext.protocols import Indices


def brief(value: object, longest: int = 200) -> str:
    """Shows a user's value in a message, without printing their data."""
    if getattr(value, "shape", ()):
        return f"a {type(value).__name__} of shape {value.shape}"  # type: ignore[attr-defined]
    shortener = reprlib.Repr()
    shortener.maxother = shortener.maxstring = longest // 2
    shortener.maxlevel = 2
    return shortener.repr(value)[:longest]


def list_indices(indices: Indices) -> str:
    more = f" and {len(indices) - 256} more" if len(indices) > 256 else ""
    return f"indices {indices[:256].tolist()}{more}"


def add_note(error: BaseException, note: str) -> None:
    """As the method of that name, which Python has from 3.11 on."""
    vars(error)["__notes__"] = [*getattr(error, "__notes__", ()), note]


def warn(message: str) -> None:
    """Gives a ``RuntimeWarning`` that points at the line which has called this package."""
    warnings.warn(message, RuntimeWarning, stacklevel=_caller()[1])


def warn_again(message: str, category: type[Warning]) -> None:
    """Like `warn`, but without a registry of what has been shown, so that it may repeat."""
    frame = _caller()[0]
    module = frame.f_globals.get("__name__", "")
    warnings.warn_explicit(message, category, frame.f_code.co_filename, frame.f_lineno, module)


def _caller() -> tuple[FrameType, int]:
    """The frame that has called this package, and its stack level for the caller of this."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("chainer_ext."):
        frame, level = frame.f_back, level + 1
    return frame, level


def progress_bar(name: str, total: int | None, unit: str = "example", delay: float = 0) -> Any:
    """One of tqdm, which shows once `delay` seconds have passed. A log file gets none."""
    from tqdm import tqdm

    # tqdm's own thread would be there at a fork, and its own lock would fix the start method.
    bar = type("Bar", (tqdm,), {"monitor_interval": 0, "_lock": threading.RLock()})
    options: dict[str, Any] = {"total": total, "desc": name, "unit": unit, "delay": delay}
    is_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    is_terminal = hasattr(sys.stderr, "isatty") and sys.stderr.isatty()
    if not (is_terminal or is_notebook):
        options["disable"] = True
    return bar(**options)
