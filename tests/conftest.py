import os
import sys

# Before NumPy loads. BLAS threads only spin while the tests keep every core busy, and without
# bytecode each of the many interpreters that they start would compile Chainer again.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # Or importing it goes to the network.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

import gc
import importlib
import multiprocessing
import signal

import hypothesis
import pytest
from support import KINDS, SEEDED, SYSTEM_IS_LINUX

from chainer_ext.data.batches._devices import _has_gpu

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

# Forking is quickest. Tests for which the start method matters take the fixture below.
if SYSTEM_IS_LINUX:
    multiprocessing.set_start_method("fork")
    multiprocessing.set_forkserver_preload(["chainer", "chainer_ext.iterators", "pytest"])

# A shell starts background jobs with SIGINT ignored, and the scripts under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(params=multiprocessing.get_all_start_methods())
def start_method(request):
    return request.param


@pytest.fixture
def make(request):
    """Makes iterators of each class in turn, and finalizes them after the test."""
    made = []

    def make(*args, **kwargs):
        made.append(KINDS[request.param](*args, **kwargs))
        return made[-1]

    yield make
    for iterator in made:
        iterator.finalize()


def pytest_generate_tests(metafunc):
    if "make" in metafunc.fixturenames:
        kinds = SEEDED if metafunc.definition.get_closest_marker("no_threads") else KINDS
        metafunc.parametrize("make", kinds, indirect=True)


@pytest.fixture(params=[0, 1])
def device(request):
    """The number of each of two GPUs in turn."""
    if request.param >= pytest.importorskip("cupy").cuda.runtime.getDeviceCount():
        pytest.skip("there is only one GPU")
    return request.param


def pytest_runtest_setup(item):
    gc.freeze()  # Or each collection, here and in every fork, walks all that PyTorch has imported.
    if item.get_closest_marker("gpu"):
        if os.environ.get("GPU_TESTS_MUST_RUN"):
            assert _has_gpu(importlib.import_module("cupy"))
        elif not _has_gpu(pytest.importorskip("cupy")):
            pytest.skip("CuPy finds no CUDA device")
