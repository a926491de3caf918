"""Supervises the workers: starts them, hears their answers, and deals with their deaths."""

from __future__ import annotations

import pickle
import select
import time
from typing import Any

from chainer_ext.executors._executor import GRACE, PATIENCE
from chainer_ext.executors.processes import _child
from chainer_ext.executors.processes._buffers import Mapping
from chainer_ext.executors.processes._worker import Request, Worker, describe_exit, stop
from chainer_ext.sources import Loader


class Supervisor:
    """Up to ``options.n_workers`` workers, each started when there is a task for it.

    Attributes:
        warnings: Messages for the user, which the caller issues.
        has_unassigned: Set when requests have lost their worker, or a place has come free.
        starved: Whether a worker has found shared memory full.
        result_bytes: The size of the largest recent result, or 0 before the first.
    """

    def __init__(self, loader: Loader, options: _child.WorkerOptions) -> None:
        self._loader = loader
        self._options = options
        self._workers: dict[int, Worker] = {}
        self._poller = select.poll()
        self._failed_starts = 0
        self.warnings: list[str] = []
        self.has_unassigned = False
        self.starved = False
        self.result_bytes = 0

    def give(self, request: Request) -> bool:
        """Sends a task to the least busy worker. False if none may take another."""
        best = None
        for worker in self._workers.values():
            if worker.tasks_given != self._options.max_tasks and (
                best is None or len(worker.requests) < len(best.requests)
            ):
                best = worker
        if len(self._workers) < self._options.n_workers and (best is None or best.requests):
            best = self._start_worker()
        if best is None:
            return False
        best.give(request)
        if best.channel.unsent:
            self._poller.modify(best.channel.socket, select.POLLIN | select.POLLOUT)
        return True

    def _start_worker(self) -> Worker:
        taken = {worker.number for worker in self._workers.values()}
        worker = Worker(min(set(range(self._options.n_workers)) - taken))
        # Listed before the fork, so that the child closes our ends of its own pipes too.
        self._workers[worker.channel.socket.fileno()] = worker
        self._poller.register(worker.channel.socket, select.POLLIN)
        try:
            worker.start(self._loader, self._options)
        except (ConnectionError, EOFError) as error:  # The fork server runs the main script too.
            raise self._start_error("was lost") from error
        return worker

    def listen(self, timeout: float) -> None:
        for descriptor, events in self._poller.poll(timeout * 1000):
            worker = self._workers[descriptor]
            if events & select.POLLOUT:
                worker.channel.flush()
                if not worker.channel.unsent:
                    self._poller.modify(descriptor, select.POLLIN)
            if events == select.POLLOUT:
                continue
            try:
                messages = worker.channel.receive()
            except EOFError:
                self._bury(worker)
                continue
            for message in messages:
                self._hear(worker, *message)

    def _hear(self, worker: Worker, kind: int, *details: Any) -> None:
        if kind == _child.DONE:
            self._record(worker, *details)
        elif kind == _child.BEGUN:
            worker.requests[0].begun = True
        elif kind == _child.READY:
            worker.ready_at = time.monotonic()
            self._failed_starts = 0
        else:
            raise pickle.loads(details[0])

    def _record(
        self, worker: Worker, encoded: bytes | slice, size: int, grown: bool, starved: bool
    ) -> None:
        request = worker.requests.popleft()
        request.reply = encoded, size
        self.starved |= starved
        # The peak fades, so that one outsized batch does not throttle the rest of the run.
        total = size + (len(encoded) if isinstance(encoded, bytes) else 0)
        self.result_bytes = max(total, self.result_bytes * 7 // 8)
        if grown:
            worker.buffers.maps[request.buffer] = Mapping(worker.channel.descriptors.popleft())
        if request.dropped:
            request.free_buffer()
        if worker.tasks_given == self._options.max_tasks and not worker.requests:
            stop([self._remove(worker)], PATIENCE)

    def limit_buffers(self, most: int) -> None:
        """Closes the idle buffers if there are too many in all."""
        if sum([len(worker.buffers.maps) for worker in self._workers.values()]) > most:
            for worker in self._workers.values():
                worker.buffers.trim()

    def inspect(self, wanted: Request, since: float) -> None:
        """Looks for what keeps `wanted` from its answer without raising an event."""
        for worker in list(self._workers.values()):
            # A process that the dataset started can hold a dead worker's socket open.
            if worker.process is not None and not worker.process.is_alive():
                self.listen(0)
                if worker.process is not None:
                    self._bury(worker)
        for worker in list(self._workers.values()):
            if wanted.worker in (worker, None) and worker.blocks(wanted, since, GRACE):
                stop([self._remove(worker)], PATIENCE)

    def _bury(self, worker: Worker) -> None:
        suspect = worker.requests[0] if worker.requests else None
        guilty = suspect is not None and (suspect.begun or not suspect.deaths)
        code = self._remove(worker).reap(patience=1.0)
        ending = describe_exit(code)
        if worker.ready_at is None:
            self._failed_starts += 1
            # A signal may come from outside and hit every worker at once; an exit will recur.
            if (code or 0) > 0 or self._failed_starts > 2 * self._options.n_workers + 1:
                raise self._start_error(ending)
        elif suspect is not None and guilty:
            suspect.deaths.append(ending)
            if len(suspect.deaths) > 1:
                return
            ending += f" while loading {suspect.task}"
        self.warnings.append(f"worker {worker.number} {ending}; it is being replaced")

    def _start_error(self, ending: str) -> RuntimeError:
        method, advice = self._options.start_method, "check worker_init"
        if method != "fork":
            advice = (
                f"the {method!r} start method imports the main script again, so that must be a "
                'file that keeps its work under `if __name__ == "__main__":`. Add that guard, or '
                'pass start_method="fork"'
            )
        return RuntimeError(f"a worker {ending} while starting: {advice}")

    def _remove(self, worker: Worker) -> Worker:
        self._poller.unregister(worker.channel.socket)
        del self._workers[worker.channel.socket.fileno()]
        for request in worker.requests:
            request.worker, request.begun = None, False
        self.has_unassigned = True
        return worker

    def stop(self, patience: float) -> None:
        stop(self._dismiss(), patience)

    def disown(self) -> None:
        """Forgets the workers without touching them, as a forked child of the trainer must."""
        for worker in self._dismiss():
            worker.let_go()

    def _dismiss(self) -> list[Worker]:
        workers, self._workers = self._workers, {}
        self._poller = select.poll()
        self._failed_starts = 0
        return list(workers.values())
