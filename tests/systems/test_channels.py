"""Faults of one system's sockets, pipes and libraries."""

import errno
import os
import socket
import sys
import time
import tracemalloc

import pytest
from support import Computed, Multiprocess, posix_only

from chainer_ext.systems import system


@posix_only
def test_a_descriptor_that_a_full_buffer_refuses_is_sent_again(monkeypatch):
    """As XNU refuses it."""
    refusals, send_fds = [OSError(errno.EMSGSIZE, "Message too long")] * 2, socket.send_fds

    def refusing(*arguments):
        if refusals:
            raise refusals.pop()
        return send_fds(*arguments)

    monkeypatch.setattr(socket, "send_fds", refusing)
    worker, trainer = (system.Channel(end, True) for end in system.Channel.pair())
    worker.send(("batch",), 0)
    assert (trainer.receive() or trainer.receive()) == [("batch",)]
    assert len(trainer.descriptors) == 1
    worker.close()
    trainer.close()


@posix_only
def test_a_hang_up_sees_a_message_that_the_shutdown_drops():
    class Dropping(socket.socket):
        def shutdown(self, how):  # As in XNU.
            self.recv(1000)
            super().shutdown(how)

    theirs, ours = system.Channel.pair()
    worker = system.Channel(theirs, True)
    trainer = system.Channel(Dropping(fileno=ours.detach()), False)
    worker.send(("ready",))
    assert trainer.hang_up()
    worker.close()
    trainer.close()


def test_accelerate_gets_one_thread_in_a_child_alone(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.delenv("VECLIB_MAXIMUM_THREADS", raising=False)
    dataset = Computed(1, lambda _: os.environ.get("VECLIB_MAXIMUM_THREADS"))
    with Multiprocess(dataset, 1, n_processes=1) as batches:
        assert batches.next() == ["1"]
    assert "VECLIB_MAXIMUM_THREADS" not in os.environ


@pytest.mark.skipif(sys.platform != "win32", reason="concerns named pipes")
def test_answered_requests_leave_no_memory_behind():
    dataset = Computed(300_000, lambda i: 0 if i % 4096 else time.sleep(0.01) or 0)
    with Multiprocess(dataset, 4096, shuffle=False, n_processes=1) as batches:
        batches.next()
        tracemalloc.start()
        try:
            held = []
            for count in (5, 40):
                for _ in range(count):
                    batches.next()
                held.append(tracemalloc.get_traced_memory()[0])
        finally:
            tracemalloc.stop()
    assert held[1] - held[0] < 300_000
