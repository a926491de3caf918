"""The folder is tried and locked, no work is lost, and nothing hangs."""

import errno
import os
import signal
import subprocess
import sys
import time
import types

import chainer
import numpy
import pytest
from small_runs import Interruption, script, train
from support import ROOT, run, run_ranks, write_script

from chainer_ext.training.checkpoint import _signal_catcher

HERE = {**os.environ, "PYTHONPATH": str(ROOT / "tests")}
OTHER_RUN = "import sys, small_runs as s; s.train(s.script(sys.argv[1]))"


def other_run(out, **variables):
    return run(sys.executable, "-c", OTHER_RUN, out, env={**HERE, **variables}, check=False)


def test_a_second_live_run_is_refused_also_if_it_is_another_rank(tmp_path):
    def look(_):
        return other_run(tmp_path, PMI_RANK="1").stderr

    (message,) = train(script(tmp_path), 1, look)
    assert f"another run is using {tmp_path}" in message


def test_the_lock_ends_with_a_start_that_fails(tmp_path):
    def fail_once(_):
        if not attempts.append(0) and len(attempts) == 1:
            raise Interruption

    attempts, extension = [], chainer.training.make_extension(initializer=fail_once)(lambda _: None)
    trainer = script(tmp_path, (20, "iteration"), extensions=[extension])
    assert train(trainer) == []
    assert other_run(tmp_path).returncode == 0
    assert train(trainer) == [19, 20]


def test_a_folder_that_cannot_be_written_is_refused_before_training(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError):
        train(trainer := script(tmp_path / "file" / "out"))
    assert trainer.updater.iteration == 0


def test_a_file_system_that_can_neither_lock_nor_sync_a_folder(tmp_path, monkeypatch):
    def refuse(code):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr("fcntl.lockf", lambda *_: refuse(errno.ENOLCK))
    monkeypatch.setattr(os, "fsync", lambda fd: os.path.isdir(fd) and refuse(errno.EINVAL))
    train(script(tmp_path), until=8)
    assert train(script(tmp_path))[0] == 8


@pytest.mark.filterwarnings("ignore:invalid value")
def test_the_last_checkpoint_without_a_nan_is_kept(tmp_path):
    def spoil(trainer):
        trainer.model.predictor[0].b.array[0] = numpy.nan

    extensions = [(spoil, None, lambda trainer: trainer.updater.iteration == 5)]
    trainer = script(
        tmp_path, (14, "iteration"), every=(2, "iteration"), extensions=extensions, keep=1
    )
    with pytest.warns(RuntimeWarning, match="NaN.*checkpoint-iter4.npz"):
        train(trainer)
    assert {path.name for path in tmp_path.iterdir()} == {
        "checkpoint-iter4.npz", ".notes-iter4.jsonl", "checkpoint-iter14.npz"
    }  # fmt: skip


def test_a_later_second_signal_ends_a_stuck_run(tmp_path):
    assert _signal_catcher._ECHO == 5
    code = """if True:
        import time, small_runs, chainer_ext.training.checkpoint
        chainer_ext.training.checkpoint._signal_catcher._ECHO = 1
        small_runs.train(small_runs.script("."), look=lambda _: print(flush=True) or time.sleep(99))
    """
    with subprocess.Popen(
        [sys.executable, "-c", code], stdout=subprocess.PIPE, cwd=tmp_path, env=HERE
    ) as job:
        try:
            job.stdout.readline()
            for pause in (0.1, 1.2):
                job.terminate()
                time.sleep(pause)
                assert job.poll() is None
            job.terminate()
            assert job.wait(9) == -signal.SIGTERM
        finally:
            job.kill()


def test_ranks_fail_together_and_one_without_a_communicator_is_refused(tmp_path):
    source = """
        import os, warnings, chainer, chainermn, small_runs
        ranks = chainermn.create_communicator("naive")
        optimizer = lambda: chainermn.create_multi_node_optimizer(chainer.optimizers.SGD(), ranks)
        warnings.simplefilter("error", RuntimeWarning)
        own = ["out", "script.py/out"][ranks.rank]
        for out, options in [(own, {"communicator": ranks}), ("out", {})]:
            try:
                small_runs.script(out, optimizer=optimizer, **options).run()
            except (NotADirectoryError, ValueError) as error:
                os.write(1, f"{error}\\n".encode())
    """
    output = run_ranks(write_script(tmp_path, source), cwd=tmp_path, env=HERE).stdout
    assert (output.count("Not a directory"), output.count("give every rank")) == (2, 2)


def test_double_buffering_is_refused_by_name(tmp_path, monkeypatch):
    from chainermn.optimizers import _DoubleBufferingOptimizer

    train(script(tmp_path, (2, "iteration")))
    monkeypatch.setattr(chainer.cuda, "Stream", dict, raising=False)  # It needs NCCL to update.
    alone = types.SimpleNamespace(rank=0, size=1, allreduce_obj=list)
    optimizer = _DoubleBufferingOptimizer(chainer.optimizers.MomentumSGD(), alone, True)
    with pytest.raises(ValueError, match="double_buffering=True"):
        train(script(tmp_path, optimizer=lambda: optimizer, communicator=alone))
