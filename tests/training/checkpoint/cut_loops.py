"""Loops in both forms, cut at every point in every way: ``cut_loops.py OUT RANKS [STRIDE]``.

Each start of a loop is a forked child, which is quick. MPI does not survive a fork, so two ranks
are two children that stand in for a communicator by a socket. tests/cluster has real MPI.
"""

import itertools
import multiprocessing
import os
import pickle
import signal
import sys
import warnings
from pathlib import Path

import chainer
from small_loops import DATA, Crash, T, X, listed, parts, update, weights

import chainer_ext

WAYS_OUT = {"epochs": ["limit", "inner", "outer", "top"], "steps": ["limit", "before step"]}


def run_loop(out, form, way_out, moment, ranks=None):
    """Calls `moment` at each point of the script. Returns all that the run has ended with."""
    train, model, optimizer = parts()
    if form == "steps" or ranks:
        train = chainer_ext.SerialIterator(DATA, 18 if ranks is None else 9, shard=ranks)
    else:
        train.batch_size = 12
    state = {"sum": 0.0, "log": []}
    options = {"extra": {"state": state}, "communicator": ranks, "skip_finished": True}
    options["best"] = chainer.training.triggers.MinValueTrigger("loss")

    def learn(batch):
        moment()
        update(optimizer, batch)
        state["sum"] += float(model.loss.array)
        moment()

    def validate():
        state["log"].append([state["sum"], float(model(X, T).array)])
        run.report({"loss": state["log"][-1][1]})
        moment()

    with chainer_ext.LoopCheckpoint(out, train, optimizer, (2, "iteration"), **options) as run:
        for epoch in (
            run.epochs(2 if way_out in ("limit", "inner") else 9) if form == "epochs" else ()
        ):
            if way_out == "top" and epoch == 2:
                break
            optimizer.lr *= 0.9
            state["sum"] = 0.0
            moment()
            for batch in run.batches():
                learn(batch)
                if way_out == "inner" and run.iteration % 3 == 1:
                    break
            validate()
            if way_out == "outer" and epoch == 1:
                break
        while form == "steps" and train.epoch < 2 + (way_out != "limit") and not run.is_finished:
            learn(train.next())
            if train.is_new_epoch:
                validate()
            if way_out != "limit" and run.iteration == 4:
                break
            run.step()
        moment()
    return weights(model), state, run.iteration, listed(out, "is_best")


class SocketRanks:
    """What we use of a communicator, for two processes."""

    size = 2

    def __init__(self, rank, connection):
        self.rank, self._connection = rank, connection

    def allreduce_obj(self, value):
        self._connection.send(value)
        other = self._connection.recv()
        return other + value if self.rank else value + other


def start(out, form, way_out, n_ranks, cut=None, at=None):
    """Runs the script in children. Returns their results, or None if the last rank was cut."""
    connections, children = multiprocessing.Pipe(), []
    for rank in range(n_ranks):
        children.append(os.fork())
        if not children[-1]:
            try:
                connections[1 - rank].close()
                ranks = SocketRanks(rank, connections[rank]) if n_ranks > 1 else None
                run_rank(out, form, way_out, ranks, cut if rank == n_ranks - 1 else None, at)
            finally:
                os._exit(0)
    for connection in connections:
        connection.close()
    for child in children:
        os.waitpid(child, 0)
    files = sorted(out.glob("result*"))
    results = [pickle.loads(file.read_bytes()) for file in files]
    for file in files:
        file.unlink()
    return results if len(results) == n_ranks else None


def run_rank(out, form, way_out, ranks, cut, at):
    def moment():
        if next(moments) == at and cut is not None:
            if cut == "exception":
                raise Crash
            signal.raise_signal(getattr(signal, cut))

    moments = itertools.count()
    warnings.simplefilter("error", RuntimeWarning)
    result = run_loop(out, form, way_out, moment, ranks)
    (out / f"result{ranks.rank if ranks else 0}").write_bytes(pickle.dumps(result))


def check_all_cuts(folder, form, n_ranks, stride=1):
    """Returns how many cut runs have ended as the whole one. `stride` leaves points out."""
    count, firsts = 0, itertools.cycle(range(stride))
    for way_out in WAYS_OUT[form]:
        whole = start(folder / f"{form} {way_out}", form, way_out, n_ranks)
        assert whole is not None
        for cut in ("exception", "SIGTERM", "SIGKILL"):
            for at in itertools.count(next(firsts), stride):
                out = folder / f"{form} {way_out} {cut} {at}"
                if start(out, form, way_out, n_ranks, cut, at) is not None:
                    break  # The script has fewer points.
                assert start(out, form, way_out, n_ranks) == whole, out.name
                count += 1
    return count


if __name__ == "__main__":
    for each in WAYS_OUT:
        print(check_all_cuts(Path(sys.argv[1]), each, *map(int, sys.argv[2:])), "cuts are exact")
