"""How many CPUs this process may keep busy."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import PurePath


def usable_cpus() -> int:
    """The CPUs of the affinity mask, or fewer if a container has a quota."""
    return min([len(os.sched_getaffinity(0)), *_quotas()])


def _quotas() -> Iterator[int]:
    """Those of this process's control group and of its ancestors, in either version."""
    with suppress(OSError):
        for line in _read("/proc/self/cgroup").splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers:
                root, names = "/sys/fs/cgroup", ["cpu.max"]
            elif "cpu" in controllers.split(","):
                root, names = "/sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
            else:
                continue
            for folder in (PurePath(group), *PurePath(group).parents):
                with suppress(OSError, ValueError):  # No such file, or "max".
                    text = " ".join(_read(f"{root}{folder}/{name}") for name in names)
                    quota, period = map(int, text.split())
                    if quota > 0:
                        yield math.ceil(quota / period)


def _read(path: str) -> str:
    with open(path) as file:
        return file.read()
