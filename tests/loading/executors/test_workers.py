"""What a worker process inherits, and what it leaves behind."""

import gzip
import io
import multiprocessing
import os
import sys
import tarfile
import time
import zipfile

import chainer
import numpy
import psutil
import pytest
from support import Computed, Multiprocess, flat, linux_only, run_script, take

from chainer_ext.systems import system

pytestmark = pytest.mark.timeout(60)
RECORDS = [b"%07d\n" % i * 40 for i in range(300)]


def in_order(function, length=12, batch_size=2, **options):
    options = {"shuffle": False, "n_processes": 2, **options}
    return Multiprocess(Computed(length, function), batch_size, **options)


def seeking(seek, read):
    return lambda i: (seek(320 * int(i)), time.sleep(0.0003), read(320))[-1]


@pytest.mark.parametrize("kind", ["descriptor", "read-write", "deleted", "gzip", "zip", "tar"])
def test_each_worker_has_its_own_offset_in_an_open_file(kind, tmp_path):
    path = tmp_path / "data"
    path.write_bytes((gzip.compress if kind == "gzip" else bytes)(b"".join(RECORDS)))
    if kind == "zip":
        with zipfile.ZipFile(path, "w") as archive:
            for i, record in enumerate(RECORDS):
                archive.writestr(str(i), record)
    if kind == "tar":
        with tarfile.open(path, "w") as archive:
            for i, record in enumerate(RECORDS):
                member = tarfile.TarInfo(str(i))
                member.size = 320
                archive.addfile(member, io.BytesIO(record))
    opener = {"gzip": gzip.open, "zip": zipfile.ZipFile, "tar": tarfile.open}.get(kind)
    with opener(path) if opener else open(path, "r+b", 0) as file:
        if kind == "deleted":
            path.unlink()
        read = {
            "zip": lambda: lambda i: time.sleep(0.0003) or file.read(str(i)),
            "tar": lambda: lambda i: time.sleep(0.0003) or file.extractfile(str(i)).read(),
            "descriptor": lambda: seeking(
                lambda at: os.lseek(file.fileno(), at, 0), lambda n: os.read(file.fileno(), n)
            ),
        }.get(kind, lambda: seeking(file.seek, file.read))()
        with in_order(read, 300, 5) as iterator:
            assert flat(iterator, 60) == RECORDS


def test_chainers_text_dataset(start_method, tmp_path):
    lines = [f"{i} {'a' * (i % 90)}\n" for i in range(6000)]
    (tmp_path / "text").write_text("".join(lines))
    dataset = chainer.datasets.TextDataset(str(tmp_path / "text"))
    options = {"n_processes": 2, "start_method": start_method}
    with Multiprocess(dataset, 10, shuffle=False, **options) as iterator:
        assert flat(iterator, 600) == lines
    dataset.close()


def test_a_worker_starts_at_the_trainers_offset_and_leaves_it_alone(tmp_path):
    (tmp_path / "data").write_bytes(b"0123456789")
    with open(tmp_path / "data", "rb", 0) as file:
        file.seek(3)
        with in_order(lambda i: file.read(1), n_processes=1) as iterator:
            assert iterator.next() == [b"3", b"4"]
        assert file.read(1) == b"3"


def test_workers_do_not_overwrite_each_others_output(capfd):
    with in_order(lambda i: os.write(1, b"%d\n" % i), repeat=False) as iterator:
        list(iterator)
    assert sorted(map(int, capfd.readouterr().out.split())) == list(range(12))


@pytest.mark.parametrize("seconds", [0.2, 30])
@pytest.mark.parametrize("change", ["dataset", "reset", "finalize"])
def test_a_worker_releases_the_users_lock(change, seconds):
    lock, held = multiprocessing.Lock(), multiprocessing.Event()

    def example(i):
        with lock:
            if i == 2 and not held.is_set():
                held.set()
                time.sleep(seconds)
        return i

    with in_order(example, n_processes=1) as iterator:
        iterator.next()
        held.wait()
        if change == "dataset":
            iterator.dataset = iterator.dataset
        else:
            getattr(iterator, change)()
        assert change == "finalize" or len(flat(iterator, 3)) == 6
    assert lock.acquire(timeout=1)


def test_cpu_tensors_travel():
    torch = pytest.importorskip("torch")
    table = torch.arange(6000.0).reshape(3, 2000)

    def example(i):
        return table[i], table[i, :2].bfloat16(), table[i, 0].clone().requires_grad_()

    with in_order(example, 3, 3) as iterator:
        for i, tensors in enumerate(iterator.next()):
            for ours, theirs in zip(tensors, example(i)):
                assert torch.equal(ours, theirs)
                assert (ours.dtype, ours.requires_grad) == (theirs.dtype, theirs.requires_grad)


@pytest.mark.parametrize("kind", ["closed", "none", "odd"])
def test_any_stdout_will_do(kind, monkeypatch):
    with open(os.devnull, "w") as closed:
        monkeypatch.setattr(sys, "stdout", {"closed": closed, "none": None, "odd": object()}[kind])
    with in_order(int) as iterator:
        assert flat(iterator, 2) == [0, 1, 2, 3]


def test_a_dataset_may_keep_a_pool_which_ends_with_the_worker(tmp_path):
    script = """
        import os, time, psutil, chainer, chainer_ext
        from concurrent.futures import ProcessPoolExecutor
        import multiprocessing

        pools = []
        def example(i):
            pools.append(ProcessPoolExecutor(1, multiprocessing.get_context("fork")))
            return pools[0].submit(os.getpid).result()

        dataset = chainer.datasets.TransformDataset(range(2), example)
        with chainer_ext.MultiprocessIterator(dataset, 2, False, start_method="fork") as iterator:
            helper = psutil.Process(iterator.next()[0])
        time.sleep(0.5)
        print(helper.is_running() and helper.status() != "zombie")
    """
    assert run_script(tmp_path, script).stdout == "False\n"


def first_batch(_):
    return in_order(int).next()


def test_a_daemon_process_is_pointed_to_threads():
    with multiprocessing.Pool(1) as pool, pytest.raises(RuntimeError, match="MultithreadIterator"):
        pool.apply(first_batch, [0])


def test_held_batches_cost_no_descriptors():
    with in_order(lambda i: numpy.full(999, i), 99, 1, maxtasksperchild=3) as iterator:
        held = take(iterator, 2)
        before = psutil.Process().num_fds()
        for _ in range(30):
            iterator.dataset = iterator.dataset
            held += take(iterator, 1)
        assert psutil.Process().num_fds() - before < 8
    assert [batch[0][-1] for batch in held] == list(range(32))


@pytest.mark.parametrize("start_method", ["spawn", "forkserver"])
def test_views_of_a_memmap_are_mapped_not_copied(start_method, tmp_path):
    whole = numpy.lib.format.open_memmap(tmp_path / "x.npy", "w+", "i8", (4, 6))
    views = [whole[1:], whole[::-1, 2], numpy.asarray(whole).T, whole.reshape(-1).view("i4")]
    options = {"n_processes": 1, "start_method": start_method}
    with in_order(lambda i: views[i].tolist(), 4, 4, **options) as iterator:
        iterator.next()
        whole[:] = numpy.arange(24).reshape(4, 6)
        iterator.reset()
        assert iterator.next() == [view.tolist() for view in views]


def test_opencv_has_one_thread_in_a_worker_even_after_the_trainer_used_many(monkeypatch):
    cv2 = pytest.importorskip("cv2")
    monkeypatch.delenv("OPENCV_FOR_THREADS_NUM", raising=False)
    image = numpy.zeros((2000, 2000), "u1")
    cv2.resize(image, (3000, 3000))
    with in_order(lambda i: (cv2.resize(image, (3000, 3000)), cv2.getNumThreads())[1]) as iterator:
        assert iterator.next() == [1, 1]


@pytest.mark.parametrize(
    ("files", "cpus"),
    [
        ({"cgroup": "0::/a/b", "/a/cpu.max": "250000 100000", "/a/b/cpu.max": "max 100000"}, 3),
        (
            {
                "cgroup": "4:cpu,cpuacct:/x",
                "/cpu/cpu.cfs_quota_us": "50",
                "/cpu/cpu.cfs_period_us": "100",
            },
            1,
        ),
        ({"cgroup": "4:cpu:/", "/cpu/cpu.cfs_quota_us": "-1", "/cpu/cpu.cfs_period_us": "100"}, 64),
    ],
)
@linux_only
def test_the_default_worker_count_keeps_to_a_quota(files, cpus, monkeypatch):
    def read(path):
        name = os.path.normpath(path).removeprefix("/proc/self/").removeprefix("/sys/fs/cgroup")
        if name not in files:
            raise FileNotFoundError(path)
        return files[name]

    monkeypatch.setattr(system, "_read", read)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    assert Multiprocess([1], 1).n_processes == cpus


@pytest.mark.parametrize("kind", ["Multiprocess", "Multithread"])
def test_the_stall_warning_repeats(kind, tmp_path):
    script = f"""
        import time, chainer, chainer_ext
        if __name__ == "__main__":
            dataset = chainer.datasets.TransformDataset([1], time.sleep)
            chainer_ext.{kind}Iterator(dataset, 1, False, dataset_timeout=0.15).next()
    """
    assert run_script(tmp_path, script).stderr.count("still waiting") >= 3


def test_pytorch_does_not_hang_in_a_forked_worker_whatever_omp_num_threads_is(tmp_path):
    pytest.importorskip("torch")
    script = """
        import torch, chainer, chainer_ext
        ones = torch.ones(500, 500) * 1  # This starts OpenMP's threads.
        dataset = chainer.datasets.TransformDataset(range(2), lambda i: int((ones + ones).max()))
        iterator = chainer_ext.MultiprocessIterator(dataset, 2, n_processes=1, start_method="fork")
        print(iterator.next())
    """
    variables = {**os.environ, "OMP_NUM_THREADS": "2"}
    assert run_script(tmp_path, script, env=variables, timeout=50).stdout == "[2, 2]\n"
