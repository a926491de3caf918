"""Packing compressed files, and what the block shuffle gains from a cold page cache."""

import os

os.environ["OMP_NUM_THREADS"] = os.environ["TQDM_DISABLE"] = "1"  # Before NumPy loads.

import gzip
import json
import multiprocessing
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from statistics import median
from unittest import mock

import numpy
import psutil
from measure import seconds

import chainer_ext


def read(path):
    with gzip.open(path, "rt") as file:
        yield from map(json.loads, file)


def write(path, megabytes):
    """Records of about 200 tokens, a text and a label. The size is that of the JSON."""
    rng = numpy.random.default_rng(0)
    records = (
        {"ids": rng.integers(30000, size=n).tolist(), "text": "word " * n, "label": n % 2}
        for n in rng.integers(50, 350, 440).tolist()
    )
    path.write_bytes(
        gzip.compress("".join(f"{json.dumps(x)}\n" for x in records).encode()) * megabytes
    )
    return path


def pack(files, folder, n_processes):
    with mock.patch("chainer_ext.systems.system.flush_file"):
        taken = seconds(
            chainer_ext.pack, files, folder / "packed", read=read, n_processes=n_processes
        )
    shutil.rmtree(folder / "packed")
    return taken


def speed(folder):
    files = [write(folder / f"{i}.jsonl.gz", 10) for i in range(16)]
    rounds = [
        (
            seconds(lambda: [sum(1 for _ in read(x)) for x in files]),
            pack(files, folder, 0),
            pack(files, folder, 2),
        )
        for _ in range(9)
    ]
    bare, inline, workers = numpy.transpose(rounds)
    print(f"16 files, no workers: {median(bare / inline):.2f} of a bare loop's speed, target 0.8")
    print(f"16 files, 2 workers: {median(inline / workers):.2f} times as fast, target 1.6")


def memory(folder, count, megabytes):
    files = [write(folder / f"{i}.jsonl.gz", megabytes) for i in range(count)]
    job, peak = multiprocessing.Process(target=pack, args=(files, folder, 2)), 0
    job.start()
    while job.is_alive():
        with suppress(psutil.Error):  # One has just ended.
            family = [main := psutil.Process(job.pid), *main.children()]
            peak = max(peak, sum(each.memory_full_info().uss for each in family))
        time.sleep(0.1)
    print(f"{count} x {megabytes:,} MB: at most {peak / 1e6:.0f} MB of private memory")


def cold_reads(folder):
    """A million records of 4 KiB. Each round opens them anew, with none in the page cache."""
    row = numpy.random.default_rng(0).integers(256, size=4096, dtype="u1")
    chainer_ext.pack((row.copy() for _ in range(10**6)), folder / "records")

    def rate(sampler):
        with open(folder / "records" / "0.values.npy") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        dataset = chainer_ext.PackedDataset(folder / "records")
        iterator = chainer_ext.SerialIterator(
            dataset, 64, order_sampler=sampler, converter=chainer_ext.concat_examples
        )
        return 64 * 300 / seconds(lambda: [len(iterator.next()) for _ in range(300)])

    full, blocks = numpy.transpose(
        [(rate(None), rate(chainer_ext.BlockShuffleOrderSampler(1024))) for _ in range(5)]
    )
    print(
        f"the first 300 batches from a cold cache: {median(full):,.0f} examples a second under a "
        f"full shuffle, and {median(blocks / full):.1f} times that in blocks of 1,024"
    )


if __name__ == "__main__":
    multiprocessing.set_start_method("fork")
    with tempfile.TemporaryDirectory(dir=".") as name:
        speed(Path(name))
        for shape in (16, 10), (16, 100), (1, 1000):
            memory(Path(name), *shape)
        cold_reads(Path(name))
