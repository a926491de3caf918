"""Checkpoints of two real MPI ranks. tests/cluster has four, on hosts of their own."""

import os
import textwrap

import pytest
from small_runs import script, train
from support import ROOT, run_ranks, write_script

pytestmark = pytest.mark.slow

COMMON = """
import os, warnings, chainer, chainermn, numpy, chainer_ext, small_runs
ranks = chainermn.create_communicator("naive")
def say(*words):
    os.write(1, f"{ranks.rank}: {' '.join(map(str, words))}\\n".encode())
"""


def job(folder, source, check=True, **variables):
    path = write_script(folder, COMMON + textwrap.dedent(source))
    env = {**os.environ, "PYTHONPATH": str(ROOT / "tests"), **variables}
    return run_ranks(path, cwd=folder, env=env, check=check, timeout=90)


def test_an_error_on_one_rank_ends_the_job(tmp_path):
    source = """
        def look(trainer):
            if ranks.rank == 1:
                raise OSError("unreadable picture")
        small_runs.train(small_runs.script("out", communicator=ranks), look=look)
    """
    done = job(tmp_path, source, check=False)
    assert done.returncode and "unreadable picture" in done.stderr


def test_scripts_that_handle_their_errors_are_left_to_do_so(tmp_path):
    """A sweep that catches a trial's error, a hook that logs errors, and an early exit."""
    source = """
        import sys
        sys.excepthook = lambda kind, error, _: say("logged", error)
        for trial in "ab":
            try:
                trainer = small_runs.script(trial, communicator=ranks)
                small_runs.train(trainer, look=lambda _: 1 / 0)
            except ZeroDivisionError:
                say("caught")
        ranks.allreduce_obj(0)
        if os.environ["ENDING"] == "exit":
            sys.exit()
        if ranks.rank == 1:
            raise OSError("disk full")
        ranks.allreduce_obj(0)
    """
    caught = ["0: caught"] * 2 + ["1: caught"] * 2
    assert sorted(job(tmp_path, source, ENDING="exit").stdout.splitlines()) == caught
    done = job(tmp_path, source, check=False, ENDING="error")
    assert done.returncode and "1: logged disk full" in done.stdout


def test_a_trial_of_one_rank_that_fails_lets_the_others_finish(tmp_path):
    source = """
        import time
        alone = ranks.split(ranks.rank, 0)
        trainer = small_runs.script(f"trial{ranks.rank}", communicator=alone)
        if ranks.rank == 1:
            ranks.send_obj("failing", 0)
            raise OSError("unreadable picture")
        ranks.recv_obj(1)
        time.sleep(1)  # An abort would have come by now.
        small_runs.train(trainer)
        say("finished")
    """
    assert "0: finished" in job(tmp_path, source, check=False).stdout


def test_ranks_that_share_a_folder_without_a_communicator_end_the_job(tmp_path):
    source = """
        small_runs.train(small_runs.script("out"), look=lambda _: ranks.allreduce_obj(0))
    """
    done = job(tmp_path, source, check=False)
    assert done.returncode and "give each rank another `out`, or pass communicator=" in done.stderr


def test_a_rank_without_a_communicator_is_refused_the_file_of_another(tmp_path, monkeypatch):
    monkeypatch.setenv("PMI_RANK", "1")
    train(script(tmp_path), until=9)
    monkeypatch.setenv("PMI_RANK", "0")
    with pytest.raises(ValueError, match="saved by MPI rank 1, and this is rank 0"):
        train(script(tmp_path))


def test_a_run_without_shard_needs_each_ranks_file_from_any_disk(tmp_path):
    source = """
        def run(disks, until):
            trainer = small_runs.script(disks[ranks.rank], communicator=ranks, keep=1)
            trainer.model.predictor[0].b.array += ranks.rank
            small_runs.train(trainer, until=until)
            return small_runs.values(trainer.model)
        whole = run("xy", None)
        run("ab", 16)
        warnings.simplefilter("ignore")
        try:
            run("ac", None)
        except ValueError as error:
            say("private disks" in str(error))
        warnings.simplefilter("error", RuntimeWarning)
        say(run("ba", None) == whole)

        # Every rank has the whole test set.
        _, test = chainer_ext.make_iterators(range(9), range(9), 4, shard=ranks)
        say(chainer_ext.predict(lambda x: x, test, communicator=ranks).tolist() == list(range(9)))
        if ranks.rank == 0:
            mean = lambda x: chainer.report({"mean": x.mean()})
            say(chainer_ext.Evaluator(test, chainer.Link(), eval_func=mean)() == {"mean": 4})
    """
    assert sorted(job(tmp_path, source).stdout.splitlines()) == ["0: True"] * 4 + ["1: True"] * 3


def test_a_save_does_not_list_the_folder(tmp_path, monkeypatch):
    """Or each of many ranks would look at the files of all."""
    listed, listdir = [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: listed.append(path) or listdir(path))
    train(script(tmp_path, (20, "iteration"), every=(1, "iteration")))
    assert listed.count(tmp_path) == 2  # To find a checkpoint, and at the first save.
