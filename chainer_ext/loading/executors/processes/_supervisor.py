"""Supervises the workers: starts them, hears their answers, and deals with their deaths.

::

    executor ── give ──▶ the least busy worker ── READY, then DONE for each task ──▶ listen
        ▲                         │ dies
        └── its requests are ◀────┘
            unassigned again

A worker answers its tasks in the order in which it got them, so the head of its list is what it was
loading when it died. That request is run again, and is blamed only for a second death. Nothing runs
in the background: the executor calls `listen` and `inspect` while it waits for a batch.
"""

from __future__ import annotations

import pickle
import time
from typing import Any

from chainer_ext.loading import Loader
from chainer_ext.loading.executors._executor import GRACE, PATIENCE, TICK
from chainer_ext.loading.executors.processes import _child
from chainer_ext.loading.executors.processes._shipping import or_fork
from chainer_ext.loading.executors.processes._worker import Request, Worker, describe_exit, stop
from chainer_ext.systems import system

#: What multiprocessing reports of a worker whose fork server has died.
_SERVER_LOST = 255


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
        self._workers: dict[system.Channel, Worker] = {}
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
        return True

    def _start_worker(self, is_first_try: bool = True) -> Worker:
        taken = {worker.number for worker in self._workers.values()}
        worker = Worker(min(set(range(self._options.n_workers)) - taken))
        # Listed before the fork, so that the child closes our ends of its own pipes too.
        self._workers[worker.channel] = worker
        try:
            worker.start(self._loader, self._options)
        except (ConnectionError, EOFError) as error:
            # A signal to the whole job has killed the fork server, or the main script fails in it.
            if not is_first_try:
                raise self._start_error("was lost") from error
            self._remove(worker).let_go()
            time.sleep(TICK)  # Until multiprocessing can see that the server has ended.
            return self._start_worker(is_first_try=False)
        return worker

    def listen(self, timeout: float) -> None:
        for channel in system.readable(self._workers, timeout):
            worker = self._workers[channel]
            try:
                messages = channel.receive()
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
            descriptor = worker.channel.descriptors.popleft()
            worker.buffers.maps[request.buffer] = system.Mapping(descriptor)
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
            has_exited = code is not None and 0 < code < _SERVER_LOST
            if has_exited or self._failed_starts > 2 * self._options.n_workers + 1:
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
                'file that keeps its work under `if __name__ == "__main__":`. Add that guard'
                + or_fork()
            )
        return RuntimeError(f"a worker {ending} while starting: {advice}")

    def _remove(self, worker: Worker) -> Worker:
        del self._workers[worker.channel]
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
        self._failed_starts = 0
        return list(workers.values())
