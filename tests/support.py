"""Datasets and helpers that several test files use."""

import functools
import io
import random
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import chainer
import numpy
import pytest

import chainer_ext
from chainer_ext.systems import system

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "tests" / "fixtures"
Serial = chainer_ext.SerialIterator
Multiprocess = chainer_ext.MultiprocessIterator
Multithread = chainer_ext.MultithreadIterator
SYSTEM_IS_LINUX = system.__name__.endswith("linux")  # Not so under the imitation of macOS.
linux_only = pytest.mark.skipif(not SYSTEM_IS_LINUX, reason="needs what only Linux has")
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs fork or POSIX signals")
KINDS = {
    "serial": Serial,
    "multiprocess": functools.partial(Multiprocess, n_processes=2),
    "multithread": functools.partial(Multithread, n_threads=3),
}
#: The classes that seed the global generators.
SEEDED = ["serial", "multiprocess"]


class Computed(chainer.dataset.DatasetMixin):
    """Example i is ``function(i)``."""

    def __init__(self, length, function):
        self.length = length
        self.function = function

    def __len__(self):
        return self.length

    def get_example(self, i):
        return self.function(i)


def noisy(length):
    """Each example has its index, and draws from both global generators."""
    return Computed(length, lambda i: (i, numpy.random.randn(), random.random()))


def take(iterator, count):
    return [list(iterator.next()) for _ in range(count)]


def flat(iterator, count):
    return [example for batch in take(iterator, count) for example in batch]


def save(target):
    stream = io.BytesIO()
    chainer.serializers.save_npz(stream, target, compression=False)
    return stream.getvalue()


def load(snapshot, target, **options):
    chainer.serializers.load_npz(io.BytesIO(snapshot), target, **options)
    return target


def assert_same(actual, expected):
    """Equal in type, dtype, shape and value, however nested."""
    assert type(actual) is type(expected)
    if isinstance(expected, (numpy.ndarray, numpy.generic)):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if isinstance(expected, numpy.ma.MaskedArray):
            assert_same(actual.mask, expected.mask)
            assert_same(actual.fill_value, expected.fill_value)
            assert_same(actual.data, expected.data)
        elif expected.dtype.hasobject:
            assert_same(actual.tolist(), expected.tolist())
        else:
            assert actual.tobytes() == expected.tobytes()
    elif isinstance(expected, dict):
        assert list(actual) == list(expected)
        assert_same(list(actual.values()), list(expected.values()))
    elif isinstance(expected, (list, tuple)):
        assert len(actual) == len(expected)
        for pair in zip(actual, expected):
            assert_same(*pair)
    else:
        assert repr(actual) == repr(expected)


class Recorder(chainer.training.StandardUpdater):
    """An updater that only records the batches it is given."""

    def __init__(self, iterator):
        super().__init__(iterator, {})
        self.batches = []

    def update_core(self):
        self.batches.append(list(self.get_iterator("main").next()))

    @property
    def examples(self):
        return [example for batch in self.batches for example in batch]


def recording_trainer(iterator, stop, out):
    return chainer.training.Trainer(Recorder(iterator), stop, out=str(out))


def write_script(folder, source):
    path = Path(folder, "script.py")
    path.write_text(textwrap.dedent(source))
    return path


def run(*command, check=True, timeout=220, **options):
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, timeout=timeout, **options
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def run_script(folder, source, *arguments, **options):
    return run(sys.executable, write_script(folder, source), *arguments, cwd=folder, **options)


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.01)


def run_ranks(script, *arguments, ranks=2, **options):
    mpiexec = Path(sys.executable).with_name("mpiexec")  # From the mpich wheel.
    return run(mpiexec, "-n", ranks, sys.executable, script, *arguments, **options)
