"""Kills workers through a long run, and checks that nothing is lost, repeated or leaked."""

import argparse
import multiprocessing
import random
import sys
import time
import warnings

import numpy
import psutil

import chainer_ext

LENGTH, BATCH = 10_007, 8


class Noisy:
    def __len__(self):
        return LENGTH

    def __getitem__(self, i):
        return numpy.full(256, i + numpy.random.rand()), i


def footprint():
    trainer = psutil.Process()
    family = [trainer, *trainer.children(recursive=True)]
    return {
        "trainer MB": trainer.memory_info().rss / 1e6,
        "all MB": sum(process.memory_full_info().pss for process in family) / 1e6,
        "descriptors": trainer.num_fds(),
        "threads": trainer.num_threads(),
        "shared MB": psutil.disk_usage("/dev/shm").used / 1e6,
        "workers": len(multiprocessing.active_children()),
    }


def show(label, figures):
    print(f"{label:>8}: " + ", ".join(f"{key} {value:.4g}" for key, value in figures.items()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=100_000)
    parser.add_argument("--kills", type=int, default=200)
    args = parser.parse_args()

    chance = random.Random(0)
    kills = set(chance.sample(range(1, args.batches), args.kills))
    due, deaths, samples, counts = 0, [], [], numpy.zeros(LENGTH, int)
    warnings.simplefilter("always", RuntimeWarning)
    warnings.showwarning = lambda message, *_: deaths.append(str(message))
    serial = chainer_ext.ToggleableShufflingSerialIterator(Noisy(), BATCH, seed=0)
    show("before", before := footprint())
    began = time.perf_counter()
    with chainer_ext.ToggleableShufflingMultiprocessIterator(
        Noisy(), BATCH, seed=0, n_processes=2, n_prefetch=4, start_method="fork"
    ) as iterator:
        for number in range(1, args.batches + 1):
            due += number in kills
            # Workers start on demand, so just after a kill there may be none.
            if due and multiprocessing.active_children():
                due -= 1
                victim = chance.choice(multiprocessing.active_children())
                victim.kill()
                victim.join()
            x, indices = chainer_ext.concat_examples(iterator.next())
            if not numpy.array_equal(x, chainer_ext.concat_examples(serial.next())[0]):
                sys.exit(f"batch {number} differs from the serial iterator's")
            numpy.add.at(counts, indices, 1)
            if number % (args.batches // 10) == 0:
                samples.append(footprint())
                show(number, samples[-1])
    x = victim = None  # These hold a slab and a process's descriptors.
    show("after", after := footprint())
    print(f"{len(deaths)} workers replaced, {time.perf_counter() - began:.0f} s")

    def grew(key, slack):
        return (
            min(sample[key] for sample in samples[-3:]) > max(s[key] for s in samples[:3]) + slack
        )

    faults = {
        "examples were lost or repeated": counts.max() - counts.min() > 1,
        "not every kill was reported": len(deaths) != args.kills,
        "memory grew": grew("all MB", 5) or grew("shared MB", 0.2),
        "descriptors or threads grew": grew("descriptors", 4) or grew("threads", 0),
        "something is left": any(
            after[k] > before[k] for k in ("descriptors", "shared MB", "workers")
        ),
    }
    sys.exit("; ".join(fault for fault, found in faults.items() if found) or None)


if __name__ == "__main__":
    main()
