"""A run with every source of state, for tests and benchmarks/kills.py: ``whole_run.py OUT [JSON]``.

It prints each iteration's number, and ends by writing its weights and log to ``OUT/ending<rank>``.
"""

import hashlib
import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path

import chainer
import chainer.functions as F
import chainer.links as L
import numpy
from chainer.training import extensions

import chainer_ext


def example(i):
    x = numpy.cos(numpy.arange(6) * i) + numpy.random.randn(6) / 9 + random.random() / 9
    return x.astype("f"), numpy.int32(i % 3)


def build(out, stop=(40, "iteration"), every=4, workers=0, width=8, communicator=None, **options):
    numpy.random.seed(communicator.rank if communicator else 0)
    layers = L.Linear(6, width), L.BatchNormalization(width), F.dropout, L.Linear(None, 3)
    model = L.Classifier(chainer.Sequential(*layers))
    optimizer = chainer.optimizers.Adam(0.01)
    if communicator:
        import chainermn

        optimizer = chainermn.create_multi_node_optimizer(optimizer, communicator)
    optimizer.setup(model)
    dataset = chainer.datasets.TransformDataset(range(26), example)
    train, test = chainer_ext.make_iterators(
        dataset, dataset, 4, shuffle=False, n_processes=workers, seed=0, shard=communicator
    )
    updater = chainer.training.StandardUpdater(train, optimizer, chainer_ext.concat_examples)
    trainer = chainer.training.Trainer(updater, stop, str(out))
    trainer.extend(chainer_ext.ShufflingEnabler(train))
    trainer.extend(extensions.ExponentialShift("alpha", 0.9), trigger=(3, "iteration"))
    trainer.extend(chainer_ext.Evaluator(test, model, communicator=communicator))
    trainer.extend(extensions.LogReport(trigger=(5, "iteration"), log_name=None))
    trainer.extend(
        chainer_ext.Checkpoint((every, "iteration"), communicator=communicator, **options)
    )
    return trainer


def ending(trainer):
    model = chainer.serializers.npz.serialize(trainer.updater.get_optimizer("main").target)
    log = [{**entry, "elapsed_time": 0} for entry in trainer.get_extension("LogReport").log]
    weights = {key: hashlib.sha256(numpy.array(model[key])).hexdigest() for key in sorted(model)}
    return {"iteration": trainer.updater.iteration, "log": log, "weights": weights}


def loop(out, stop, every, **options):
    """The same model and data without a Trainer, with a schedule and a log of its own."""
    trainer = build(out, stop, every, **options)
    train, optimizer = trainer.updater.get_iterator("main"), trainer.updater.get_optimizer("main")
    losses = []
    when = every, "iteration"
    with chainer_ext.LoopCheckpoint(out, train, optimizer, when, extra={"losses": losses}) as run:
        while run.iteration < stop[0]:
            optimizer.update(optimizer.target, *chainer_ext.concat_examples(train.next()))
            losses.append(float(optimizer.target.loss.array))
            optimizer.alpha *= 0.99
            if train.is_new_epoch and not train.shuffling:
                train.start_shuffle()
            os.write(1, b"%d\n" % run.iteration)
            run.step()
    Path(out, "ending0").write_text(json.dumps({**ending(trainer), "log": losses}))


def main(out, options="{}"):
    options, rank = json.loads(options), 0
    if options.pop("mpi", False):
        import chainermn

        options["communicator"] = chainermn.create_communicator("naive")
        rank = options["communicator"].rank
    if options.pop("is_loop", False):
        return loop(out, **options)
    victim, moment, number = options.pop("signal", [0, 0, 0])
    trainer = build(out, **options)

    def report(trainer):
        iterator, iteration = trainer.updater.get_iterator("main"), trainer.updater.iteration
        os.write(1, f"{json.dumps([iteration, rank, iterator.indices.tolist()])}\n".encode())
        if (rank, iteration) == (victim, moment):
            os.kill(os.getpid(), number)

    trainer.extend(report)
    trainer.run()
    Path(out, f"ending{rank}").write_text(json.dumps(ending(trainer)))


def run_with_kills(out, kills, chance, **options):
    """Kills the run at random moments, and lets it end. Returns how many kills hit a write."""
    command, hits = [sys.executable, __file__, str(out), json.dumps(options)], 0
    draft = Path(out, ".checkpoint-rank0.tmp")
    for number in range(kills):
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as run:
            for _ in range(chance.randint(1, 6)):
                assert run.stdout.readline(), "the run ended before it was killed"
            while number % 2 and not draft.exists() and run.poll() is None:
                pass
            time.sleep(chance.uniform(0, 0.001 if number % 2 else 0.02))
            run.kill()
            assert b"Warning" not in run.stderr.read()
        hits += draft.exists()
        draft.unlink(missing_ok=True)
    assert b"Warning" not in subprocess.run(command, check=True, capture_output=True).stderr
    return hits


if __name__ == "__main__":
    main(*sys.argv[1:])
