"""A queue of tasks, answered in order whatever happens to the workers.

There is no thread. Workers go on with what they have been sent while the trainer computes, and
everything else happens inside `Pool.take`.
"""

from __future__ import annotations

import atexit
import os
import time
import warnings
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from chainer_ext.workers._codec import Failure, decode
from chainer_ext.workers._crew import Crew, Settings
from chainer_ext.workers._slabs import MAX_HELD, Leases
from chainer_ext.workers._worker import Ticket

_TICK = 0.1  # Seconds between looks at what raises no event.
_BUDGET = 1 << 30  # Bytes in flight, unless `prefetch` asks for more.


class Pool:
    """Keeps at least `prefetch` tasks in flight behind the one that is being taken."""

    def __init__(self, settings: Settings, prefetch: int) -> None:
        self.settings = settings
        self._prefetch = prefetch
        self._crew = Crew(settings)
        self._closed = False
        self.warned_of_memory = False
        self._disown()
        _pools.add(self)

    def _disown(self) -> None:
        self._crew.disown()
        # Not a lock, which Ctrl-C at the wrong instruction would leave held for ever.
        self._taking = False
        self._forget_tasks()

    def _forget_tasks(self) -> None:
        self._queue: deque[Ticket] = deque()
        self._leases = Leases()

    @property
    def _depth(self) -> int:
        # Two tasks a worker: one to run, and one to go on with while the trainer is away.
        affordable = _BUDGET // self._crew.result_bytes if self._crew.result_bytes else 8
        return max(self._prefetch, min(2 * self.settings.size, affordable))

    @property
    def room(self) -> int:
        """How many more tasks are worth submitting."""
        return self._depth + 1 - len(self._queue)

    def submit(self, task: bytes) -> None:
        self._crew.has_orphans = True
        self._queue.append(Ticket(task))

    def expect(self, task: bytes) -> int:
        """Makes `task` the head, by dropping the queue if need be. Returns the queue's length."""
        if not self._queue or self._queue[0].task != task:
            unwanted, self._queue = self._queue, deque()
            for ticket in unwanted:
                ticket.dropped = True
                if ticket.reply is not None:
                    ticket.free_slab()
            self.submit(task)
        return len(self._queue)

    def take(self, timeout: float | None, on_stall: Callable[[], None]) -> Any:
        """The result or `Failure` of the first task. Calls `on_stall` every `timeout` seconds."""
        try:
            self._taking = True
            return self._take(timeout, on_stall)
        except BaseException:
            # Ctrl-C can land in the middle of any bookkeeping. Tasks can be run again.
            self._stop()
            raise
        finally:
            self._taking = False
            if self._closed:
                self._stop()

    def _take(self, timeout: float | None, on_stall: Callable[[], None]) -> Any:
        crew = self._crew
        if not self._closed:
            self._leases.collect()
            crew.listen(0)
        began = warned = inspected = time.monotonic()
        while not self._closed:
            ticket = self._queue[0]
            if len(ticket.deaths) > 1:
                self._queue.popleft()
                what, how = self.settings.describe(ticket.task), ", the second ".join(ticket.deaths)
                return Failure(RuntimeError(f"two workers died loading {what}: the first {how}"))
            if crew.has_orphans or ticket.worker is None:
                self._assign()
            if crew.news or crew.starved:
                self._warn()
            if ticket.reply is not None:
                return self._open(self._queue.popleft())
            crew.listen(_TICK)
            now = time.monotonic()
            if now - inspected >= _TICK and ticket.reply is None:
                inspected = now
                crew.inspect(ticket, began)
                if timeout is not None and now - warned >= timeout:
                    warned = now
                    on_stall()
        raise RuntimeError("the iterator was finalized while next() was waiting for a batch")

    def _assign(self) -> None:
        self._crew.has_orphans = False
        for ticket in self._queue:
            # A task that may have killed a worker waits for its turn. So it is blamed for a second
            # death only if that comes within one `take`, not for any two kills from outside.
            waits = ticket.worker is not None or (ticket.deaths and ticket is not self._queue[0])
            if not waits and not self._crew.give(ticket):
                break
        self._crew.limit_slabs(2 * self._depth + MAX_HELD)

    def _warn(self) -> None:
        news = self._crew.news
        if self._crew.starved and not self.warned_of_memory:
            self.warned_of_memory = True
            news.append(
                "shared memory (/dev/shm) is full, so batches take a slower way. Enlarge it "
                "(in Docker: --shm-size), or lower n_processes or n_prefetch"
            )
        while news:
            warnings.warn(news.pop(0), RuntimeWarning, stacklevel=1)

    def _open(self, ticket: Ticket) -> Any:
        assert ticket.worker is not None and ticket.reply is not None
        encoded, size = ticket.reply
        memory = self._leases.open(ticket.worker.shelf, ticket.slab, size)
        try:
            return decode(encoded, memory)
        except Exception as error:
            what = self.settings.describe(ticket.task)
            failure = RuntimeError(f"cannot unpickle what a worker loaded for {what}: {error!r}")
            failure.__cause__ = error
            return Failure(failure)

    def _stop(self) -> None:
        self._forget_tasks()
        self._crew.stop()

    def close(self) -> None:
        """Ends the workers. Safe from any thread, and from a signal handler."""
        if self._closed:  # Also at the interpreter's very end, when modules are gone.
            return
        self._closed = True
        self._crew.kill()
        # A `take` in another thread ends within a tick. One that we interrupted cleans up later.
        deadline = time.monotonic() + 1.0
        while self._taking and time.monotonic() < deadline:
            time.sleep(0.01)
        if not self._taking:
            self._stop()


_pools: weakref.WeakSet[Pool] = weakref.WeakSet()


def _for_all(method: Callable[[Pool], None]) -> None:
    for pool in list(_pools):
        method(pool)


os.register_at_fork(after_in_child=lambda: _for_all(Pool._disown))
atexit.register(_for_all, Pool.close)
