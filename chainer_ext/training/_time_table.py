"""Where a run's time has gone, as a table with advice."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import threadpoolctl

from chainer_ext.systems import system

# From these shares of the run on, a change is worth the user's while.
_LONG_WAIT = 0.05
_LONG_CONVERSION = 0.05
_LONG_EXTENSION = 0.3


class Seconds(NamedTuple):
    total: float
    waiting: float
    converting: float
    #: By name: each extension, and saves.
    others: dict[str, float]


def time_table(seconds: Seconds, iterator: Any) -> str:
    total, waiting, converting, others = seconds
    rows = [
        ("waiting for batches", waiting),
        ("the converter", converting),
        ("the rest of the update", total - waiting - converting - sum(others.values())),
        *sorted(others.items(), key=lambda row: -row[1]),
    ]
    width = max(len(name) for name, _ in rows)
    lines = [f"Where {total:,.1f} s have gone:"]
    lines += [f"  {name:<{width}} {amount / total:7.1%}" for name, amount in rows]
    return "\n".join([*lines, *list(_advice(seconds, iterator))[:2]])


def _advice(seconds: Seconds, iterator: Any) -> Iterator[str]:
    total, waiting, converting, others = seconds
    n_workers = getattr(iterator, "n_processes", None) or getattr(iterator, "n_threads", 0)
    n_cpus = system.usable_cpus()
    pools = threadpoolctl.threadpool_info()
    n_threads = max((x["num_threads"] for x in pools if x["user_api"] == "blas"), default=1)
    is_crowded = n_workers and n_threads > 1 and n_threads + n_workers > n_cpus
    if is_crowded:
        yield (
            f"{n_threads} BLAS threads and {n_workers} workers share {n_cpus} cores: start the "
            f"script with OMP_NUM_THREADS={max(n_cpus - n_workers, 1)}."
        )
    is_waiting = waiting > _LONG_WAIT * total
    if is_waiting:
        yield "Run chainer_ext.tune(dataset, batch_size) to find a quicker iterator."
    is_converting = converting > _LONG_CONVERSION * total
    if is_converting:
        yield (
            "Give the converter to one of our iterators, as converter=, so that workers run it, "
            "and give the updater converter=chainer_ext.concat_examples, which makes no copy."
        )
    if not (is_crowded or is_waiting or is_converting):
        share = (waiting + converting) / total
        yield f"The loader does not matter here: a perfect one would save {share:.1%}."
    for name, amount in others.items():
        if amount > _LONG_EXTENSION * total:
            yield f"Much of the time goes to {name}: see whether a rarer trigger will do."
