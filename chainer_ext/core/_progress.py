"""The progress bar of long work."""

from __future__ import annotations

import threading
from typing import Any


def progress_bar(name: str, total: int | None, unit: str = "example", delay: float = 0) -> Any:
    """One of tqdm, which shows once `delay` seconds have passed."""
    from tqdm import tqdm

    # tqdm's own thread would be there at a fork, and its own lock would fix the start method.
    bar = type("Bar", (tqdm,), {"monitor_interval": 0, "_lock": threading.RLock()})
    return bar(total=total, desc=name, unit=unit, delay=delay)
