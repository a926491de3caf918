"""The trainer's handle on one worker process."""

from __future__ import annotations

import multiprocessing
import signal
import socket
import time
from collections import deque
from contextlib import closing
from typing import Any

from chainer_ext.workers import _child
from chainer_ext.workers._channel import Channel
from chainer_ext.workers._shipping import Parcel
from chainer_ext.workers._signals import SignalHold
from chainer_ext.workers._slabs import Shelf


class Ticket:
    """A task on its way through a worker."""

    __slots__ = ("begun", "deaths", "dropped", "reply", "slab", "task", "worker")

    def __init__(self, task: bytes) -> None:
        self.task = task
        self.worker: Worker | None = None
        self.slab = 0
        #: The encoded result and the bytes that it takes in the slab.
        self.reply: tuple[bytes | slice, int] | None = None
        self.dropped = False
        #: How the workers ended that died with this task at the head of their queue.
        self.deaths: list[str] = []
        self.begun = False

    def free_slab(self) -> None:
        assert self.worker is not None
        self.worker.shelf.release(self.slab)


class Worker:
    """A worker process, and what it has been given.

    Attributes:
        tickets: Sent and not yet answered, in the order in which the worker runs them.
        ready_at: When the worker had finished starting, or None.
    """

    def __init__(self, number: int) -> None:
        self.number = number
        self.tickets: deque[Ticket] = deque()
        self.tasks_given = 0
        self.ready_at: float | None = None
        self.shelf = Shelf()
        self.process: Any = None
        ours, self._their_end = socket.socketpair()
        self.channel = Channel(ours, blocking=False)
        self._their_lifeline, self._lifeline = multiprocessing.Pipe(duplex=False)

    def start(self, job: _child.Job, start_method: str) -> None:
        parcel, hold = Parcel(job), SignalHold()
        process = multiprocessing.get_context(start_method).Process(  # type: ignore[attr-defined]
            target=_child.main,
            args=(parcel, self.number, self._their_end, self._their_lifeline, hold),
            name=f"chainer_ext-worker-{self.number}",
            daemon=True,
        )
        try:
            with closing(parcel), self._their_end, self._their_lifeline:
                if start_method == "fork":
                    hold.begin()
                process.start()
                self.process = process
        finally:
            hold.end()

    def give(self, ticket: Ticket) -> None:
        ticket.worker = self
        ticket.slab, dropped = self.shelf.lend()
        self.tickets.append(ticket)
        self.tasks_given += 1
        # Only on a second attempt is it worth a message to know that the task was reached.
        self.channel.send((ticket.task, bool(ticket.deaths), ticket.slab, dropped))

    def blocks(self, ticket: Ticket, since: float, grace: float) -> bool:
        """Whether `ticket` has been waiting behind some other task for `grace` seconds."""
        if self.ready_at is None or ticket.reply or not self.tickets or self.tickets[0] is ticket:
            return False
        return time.monotonic() - max(since, self.ready_at) > grace

    def kill(self) -> None:
        if (process := self.process) is not None:
            process.kill()

    def reap(self, patience: float) -> int | None:
        """Lets go of a worker that is dead or dying, and returns its exit code."""
        code = None
        if self.process is not None:
            self.process.join(patience)
            code = self.process.exitcode
            self.kill()
        self.let_go()
        return code

    def let_go(self) -> None:
        self.channel.close()
        self._lifeline.close()
        self.process = None
        self.tickets.clear()  # They point back here, and a cycle would hold on to the slabs.


def describe_exit(code: int | None) -> str:
    if code is None:
        return "closed its connection"
    if code >= 0:
        return f"exited with code {code}"
    names = {number.value: number.name for number in signal.Signals}
    hint = ", perhaps for lack of memory" if code == -signal.SIGKILL else ""
    return f"was killed by {names.get(-code, 'a signal')} (signal {-code}){hint}"
