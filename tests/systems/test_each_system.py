"""The guarantees that rest on the operating system, in a form that runs on all three.

A process takes seconds to start under Wine, so each test starts few.
"""

import multiprocessing
import os
import random
import signal
import subprocess
import sys
import threading
import time
import zlib

import chainer
import numpy
import psutil
import pytest
from small_runs import script, train
from support import (
    ROOT,
    Computed,
    Multiprocess,
    Multithread,
    Serial,
    assert_same,
    flat,
    noisy,
    posix_only,
    run_script,
    take,
    wait_until,
    write_script,
)

import chainer_ext

pytestmark = pytest.mark.system


def test_each_class_serves_the_same_batches():
    def draw(i):
        return numpy.full(3000, i), chainer_ext.current_rng().random()

    expected = take(Serial(Computed(30, draw), 4, seed=0), 20)
    for kind, count in (Multiprocess, {"n_processes": 2}), (Multithread, {"n_threads": 2}):
        with kind(Computed(30, draw), 4, seed=0, **count) as iterator:
            assert_same(take(iterator, 20), expected)


def test_a_dead_process_is_replaced_and_an_error_names_its_example(tmp_path):
    def example(i):
        if i == 5 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(3)
        return noisy(9)[i] if i < 8 else 1 / 0

    with Multiprocess(Computed(9, example), 2, shuffle=False, seed=0, n_processes=1) as iterator:
        with pytest.warns(RuntimeWarning, match="code 3"):
            assert take(iterator, 4) == take(Serial(noisy(9), 2, shuffle=False, seed=0), 4)
        with pytest.raises(ZeroDivisionError) as caught:
            iterator.next()
    assert "index 8" in " ".join(caught.value.__notes__)
    assert not multiprocessing.active_children()


def test_ctrl_c_ends_a_wait_and_loses_no_batch(tmp_path):
    def example(i):
        if i and not (tmp_path / "go").exists():
            time.sleep(1000)
        return i

    with Multiprocess(Computed(4, example), 1, shuffle=False, n_processes=1) as iterator:
        iterator.next()
        threading.Timer(0.3, signal.raise_signal, [signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            iterator.next()
        (tmp_path / "go").touch()
        assert iterator.next() == [1]


def test_no_process_or_buffer_outlives_a_killed_trainer(tmp_path):
    source = """
        import os, numpy, chainer, chainer_ext

        def example(i):
            if i:
                print(os.getpid(), flush=True)
                sum(range(10**15))  # Holds the GIL.
            return numpy.zeros(100000)

        if __name__ == "__main__":
            dataset = chainer.datasets.TransformDataset(range(9), example)
            list(chainer_ext.MultiprocessIterator(dataset, 1, False, False, n_processes=1))
    """
    (temporary := tmp_path / "temporary").mkdir()
    env = {**os.environ, "TMPDIR": str(temporary)}
    command = [sys.executable, write_script(tmp_path, source)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=env) as trainer:
        try:
            worker = psutil.Process(int(trainer.stdout.readline()))
        finally:
            trainer.kill()
        assert trainer.stdout.read() == b""  # The worker holds this pipe until it ends.
    wait_until(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE, 10)
    # Python's fork server has a socket in a folder, which only an orderly exit removes.
    wait_until(lambda: not any(path.is_file() for path in temporary.rglob("*")), 10)
    assert all(name.startswith("pymp-") for name in os.listdir(temporary))


def test_mapped_and_open_files_reach_a_process(tmp_path):
    h5py = pytest.importorskip("h5py")
    rows = numpy.arange(4000.0).reshape(4, -1)
    numpy.save(tmp_path / "rows.npy", rows)
    with h5py.File(tmp_path / "rows.h5", "w") as file:
        file["x"] = rows
    with h5py.File(tmp_path / "rows.h5") as file:
        columns = [
            numpy.load(tmp_path / "rows.npy", mmap_mode="r"),
            file["x"],
            chainer_ext.pack(rows, tmp_path / "pack", n_processes=0),
            chainer_ext.pack(rows, n_processes=0),
        ]
        dataset = chainer.datasets.TupleDataset(*columns)
        with Multiprocess(dataset, 4, shuffle=False, n_processes=1) as iterator:
            assert_same(chainer_ext.concat_examples(iterator.next()), (rows,) * 4)


@posix_only
def test_forked_processes_each_have_their_offset_in_a_file(tmp_path):
    (tmp_path / "bytes").write_bytes(bytes(range(200)))
    with open(tmp_path / "bytes", "rb", 0) as file:

        def read(i):
            file.seek(i)
            time.sleep(0.0005)
            return file.read(1)[0]

        options = {"shuffle": False, "n_processes": 2, "start_method": "fork"}
        with Multiprocess(Computed(200, read), 20, **options) as iterator:
            assert flat(iterator, 10) == list(range(200))


@posix_only
def test_two_iterators_of_16_processes_fit_the_limit_on_open_files():
    dataset = Computed(999, lambda i: numpy.full(3000, i))
    options = {"n_processes": 16, "start_method": "fork"}
    with Multiprocess(dataset, 4, **options) as one, Multiprocess(dataset, 4, **options) as other:
        assert len(flat(one, 99) + flat(other, 99)) == 792


def test_files_are_packed_and_described_by_the_default_number_of_processes(tmp_path):
    def read(count):
        return [[[n, 2**40]] * n for n in range(1, count)]

    for _ in range(2):  # The second call compares.
        packed = chainer_ext.pack([3, 5], tmp_path / "pack", read=read, exist_ok=True)
    assert_same(packed[5], numpy.array([[4, 2**40]] * 4, "i8"))
    assert_same(chainer_ext.pack(iter([[[1]]]))[0], numpy.ones((1, 1), "i8"))
    assert chainer_ext.describe(packed).problems == {}


def test_a_second_live_run_is_refused(tmp_path):
    source = f"""
        import sys
        sys.path.append({str(ROOT / "tests")!r})
        import small_runs
        small_runs.script("out").run()
    """
    errors = []

    def start_another(_):
        errors.append(run_script(tmp_path, source, check=False).stderr)

    train(script(tmp_path / "out", (1, "iteration"), extensions=[start_another]))
    assert "another" in errors[0].splitlines()[-1]


@pytest.mark.parametrize("is_loop", [False, True])
def test_a_killed_run_resumes_exactly(is_loop, tmp_path):
    sys.path.append(str(ROOT / "tests" / "training" / "checkpoint"))
    from whole_run import run_with_kills

    options = {"stop": [60, "iteration"], "every": 2, "width": 4000, "is_loop": is_loop}
    run_with_kills(tmp_path / "whole", 0, None, **options)
    run_with_kills(tmp_path / "killed", 2, random.Random(0), workers=1, **options)
    whole, killed = ((tmp_path / name / "ending0").read_text() for name in ("whole", "killed"))
    assert killed == whole


def test_large_counts_give_the_same_rows_where_the_default_integer_has_32_bits():
    rows = numpy.arange(200_000)
    options = {"seed": 0, "scheme": "partition"}
    views = [
        chainer_ext.BootstrapDataset(rows, None, 2, 60_000, 1, 20_000, strata=rows % 3, **options),
        chainer_ext.BootstrapDataset(rows, None, 2, 60_000, 1, 20_000, groups=rows // 4, **options),
    ]
    sampler = chainer_ext.BucketOrderSampler(numpy.arange(10**6) % 9001, 2)
    found = [view.validation.indices(0) for view in views] + [views[0].indices(0)]
    found.append(Serial(range(10**6), 10**4, order_sampler=sampler, seed=0).next())
    assert [zlib.crc32(numpy.array(each, "<i8")) for each in found] == [
        3630509377,
        1722673176,
        3964881331,
        3027496765,
    ]
