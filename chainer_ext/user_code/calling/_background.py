"""Loader threads that are at work. They share the global generators with samplers and hooks.

An iterator leaves its own threads idle at an epoch's end, but those of another may be loading
ahead, and would take some of the seeded draws. So samplers and hooks first wait for those batches.
"""

from __future__ import annotations

import time

from chainer_ext import messages
from chainer_ext.systems import system
from chainer_ext.user_code.calling._gate import in_loader_thread

_PATIENCE = 30.0  # Seconds for each batch.

#: An object for each batch that threads have yet to finish.
loading: set[object] = set()
system.on_fork(after_in_child=loading.clear)


def wait() -> None:
    """Returns when those batches are loaded. It polls, since Ctrl-C could leave a lock held."""
    batches = set() if in_loader_thread.get() else loading.copy()
    for batch in batches:
        deadline = time.monotonic() + _PATIENCE
        while batch in loading and time.monotonic() < deadline:
            time.sleep(0.001)
        if batch in loading:
            # Forget them, or stuck threads would delay every later sampler too.
            loading.difference_update(batches)
            messages.warn(
                f"a MultithreadIterator is still loading after {_PATIENCE} s, so a sampler or an "
                "epoch hook runs beside its threads. If both draw from the global generators, the "
                "seed does not fix the result: use current_rng() in either"
            )
