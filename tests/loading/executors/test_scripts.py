"""Whole trainer processes: killed, interrupted, or started in hard places."""

import os
import signal
import subprocess
import sys

import numpy
import psutil
import pytest
from support import run, run_script, wait_until, write_script

STUCK = """
    import ctypes, os, sys, numpy, chainer, chainer_ext

    def example(i):
        if i >= 2:
            os.write(1, b"stuck\\n")
            ctypes.PyDLL(None).sleep(1000)  # Holds the GIL.
        return numpy.zeros(100000)

    if __name__ == "__main__":
        dataset = chainer.datasets.TransformDataset(range(9), example)
        iterator = chainer_ext.ToggleableShufflingMultiprocessIterator(
            dataset, 1, shuffle=False, n_processes=2, start_method=sys.argv[1])
        held = iterator.next()
        os.write(1, b"served\\n")
        if sys.argv[2] == "wait":
            list(iterator)
        sys.stdin.readline()
"""


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("ending", ["SIGKILL", "SIGTERM", "Ctrl-C", "exit"])
def test_nothing_outlives_the_trainer(start_method, ending, tmp_path):
    script = write_script(tmp_path, STUCK)
    command = [sys.executable, script, start_method, "idle" if ending == "exit" else "wait"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with psutil.Popen(command, start_new_session=True, **pipes) as trainer:
        try:
            lines = [trainer.stdout.readline() for _ in range(3)]
            assert sorted(lines) == [b"served\n", b"stuck\n", b"stuck\n"]
            family = trainer.children(recursive=True)
            shared = [m.path for m in trainer.memory_maps() if m.path.startswith("/dev/shm")]
            assert len(family) >= 2
            assert shared
            if ending == "Ctrl-C":
                os.killpg(trainer.pid, signal.SIGINT)
            elif ending == "exit":
                trainer.stdin.close()
            else:
                trainer.send_signal(getattr(signal, ending))
            # The workers sleep for far longer, so these limits only end a test that has failed.
            trainer.wait(120)
            wait_until(lambda: all(map(is_gone, family)), 120)
            assert not any(map(os.path.exists, shared))
            assert trainer.stderr.read().count(b"Traceback") == (ending == "Ctrl-C")
        finally:
            if not is_gone(trainer):
                trainer.kill()


@pytest.mark.parametrize("start_method", ["spawn", "forkserver"])
def test_a_script_without_a_main_guard(start_method, tmp_path):
    script = f"""
        import numpy, chainer_ext
        print("started", flush=True)
        chainer_ext.ToggleableShufflingMultiprocessIterator(
            numpy.zeros((1000, 1000)), 1, n_processes=2, start_method={start_method!r}).next()
    """
    done = run_script(tmp_path, script, check=False, timeout=60)
    assert 'if __name__ == "__main__"' in done.stderr.splitlines()[-1]
    assert done.stdout.count("started") <= 4


def test_lambdas_and_classes_of_the_main_script(start_method, tmp_path):
    script = f"""
        import collections, chainer, chainer_ext

        Pair = collections.namedtuple("Pair", "a b")

        class Bad(Exception):
            pass

        def example(i):
            if i == 2:
                raise Bad(i)
            return Pair(i, offset())

        if __name__ == "__main__":
            offset = lambda: 10
            iterator = chainer_ext.ToggleableShufflingMultiprocessIterator(
                chainer.datasets.TransformDataset(range(4), lambda i: example(i)), 2,
                shuffle=False, n_processes=1, start_method={start_method!r})
            print([(type(pair) is Pair, *pair) for pair in iterator.next()])
            try:
                iterator.next()
            except Bad:
                print("caught")
    """
    done = run_script(tmp_path, script)
    assert done.stdout == "[(True, 0, 10), (True, 1, 10)]\ncaught\n"
    assert done.stderr == ""


@pytest.mark.parametrize(("size", "filled"), [("64m", False), ("1m", True)])
def test_a_small_or_full_dev_shm(size, filled, tmp_path):
    unshare = ["unshare", "--map-root-user", "--mount"] if os.geteuid() else ["unshare", "--mount"]
    mount = f"mount -t tmpfs -o size={size} tmpfs /dev/shm"
    if run(*unshare, "sh", "-c", mount, check=False).returncode:
        pytest.skip("cannot mount a /dev/shm of our own")
    script = f"""
        import warnings, numpy, chainer, chainer_ext
        if {filled}:
            open("/dev/shm/filler", "wb").write(bytes(2**20))
        warnings.simplefilter("always", RuntimeWarning)
        dataset = chainer.datasets.TransformDataset(range(40), lambda i: numpy.full(2**20, i))
        iterator = chainer_ext.ToggleableShufflingMultiprocessIterator(
            dataset, 4, repeat=False, shuffle=False, n_processes=2, start_method="fork")
        print([(x.min(), x.max()) for b in iterator for x in b] == [(i, i) for i in range(40)])
    """
    command = f'{mount} && exec "$0" "$1"'
    done = run(*unshare, "sh", "-c", command, sys.executable, write_script(tmp_path, script))
    assert done.stdout == "True\n"
    assert done.stderr.count("Enlarge /dev/shm") == 1


TRAINING = """
    import os, signal, sys, numpy, chainer, chainer_ext
    from chainer.training import extensions

    class Noisy(chainer_ext.EpochDataset):
        def __len__(self):
            return 50

        def get_example(self, i):
            x = numpy.random.randn(5) + self.rng(i).normal(size=5) + i % 3 + self.elapsed_epochs
            return x.astype("f"), numpy.int32(i % 3)

    if __name__ == "__main__":
        out, seed, killed_at = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
        numpy.random.seed(seed)
        iterator = chainer_ext.ToggleableShufflingMultiprocessIterator(
            Noisy(), 8, shuffle=False, n_processes=2, n_prefetch=4)
        model = chainer.links.Classifier(chainer.links.Linear(5, 3))
        updater = chainer.training.StandardUpdater(
            iterator, chainer.optimizers.Adam().setup(model), chainer_ext.concat_examples)
        trainer = chainer.training.Trainer(updater, (60, "iteration"), out)
        trainer.extend(chainer_ext.ShufflingEnabler(iterator), trigger=(2, "epoch"))
        trainer.extend(extensions.snapshot(autoload=True), trigger=(7, "iteration"))
        trainer.extend(
            lambda _: os.kill(os.getpid(), signal.SIGKILL), name="kill",
            trigger=lambda _: updater.iteration == killed_at)
        trainer.run()
        chainer.serializers.save_npz(f"{out}/model.npz", model)
"""


def test_a_killed_trainer_resumes_to_the_same_weights(tmp_path):
    run_script(tmp_path, TRAINING, "whole", 0, 0)
    for seed, killed_at in [(0, 10), (1, 33)]:  # Before the switch, and after it.
        done = run_script(tmp_path, TRAINING, "broken", seed, killed_at, check=False)
        assert done.returncode == -signal.SIGKILL
    run_script(tmp_path, TRAINING, "broken", 2, 0)
    whole, broken = (numpy.load(tmp_path / out / "model.npz") for out in ("whole", "broken"))
    for name in ("predictor/W", "predictor/b"):
        assert whole[name].tobytes() == broken[name].tobytes()
