"""Compares ours, Chainer's iterators, and whichever of the peers are installed."""

import os

os.environ["OMP_NUM_THREADS"] = "1"  # Before NumPy loads.

import argparse
import io
import itertools
import json
import multiprocessing
import platform
import sys
import tempfile
import time
from contextlib import ExitStack, closing, redirect_stderr
from functools import partial
from importlib import metadata
from pathlib import Path
from statistics import median

import measure
import numpy
from contenders import ITERATORS, PEERS, bare
from streamers import STREAMERS
from tqdm import tqdm
from workloads import WORKLOADS, fashion_mnist

GROUPS = 5
CLOSE = 0.1  # A row has settled when its quartiles are within this share of its median.
TARGETS = {
    "arrays": {"the class swapped": 1.7},
    "joined": {"the class swapped": 1.5},
    "augment": {"the multiprocess class swapped": 1},
    "large": {"the multiprocess class swapped": 1},
    "training": {"the serial class swapped": 0.9, "the multiprocess class swapped": 1.1},
    "tokens": {"ours over the limit": 1, "ours over the best peer": 1},
    "packs": {"ours over the limit": 0.6},
    "packs, 32": {"ours over the limit": 0.35},
    "rows": {"ours over the baseline": 0.6},
    "remote": {"ours over the best peer": 0.96},  # Level, as far as rounds can tell.
}


def compare(name, dataset, workload, args):
    """Returns the examples a second of each (way, setting) in each round, and peak memory."""
    with redirect_stderr(io.StringIO()):  # The progress bar of pack.
        packed = workload.packed(dataset) if workload.packed else dataset
    entrants = {
        key: (contender, packed if key[0] == "ours" else dataset, None)
        for key, contender in ITERATORS.items()
        if key[0] in args.ways
    }
    if workload.start_method == "fork":
        forms = {
            "": dataset,
            **({" + cache": workload.by_hand(dataset)} if workload.by_hand and args.peers else {}),
        }
        for peer in args.peers:
            module, settings = PEERS[peer]
            for suffix, data in forms.items():
                entrants.update(
                    {(peer + suffix, label): (settings[label], data, module) for label in settings}
                )
    if name == "hdf5":  # Grain pickles the dataset for its processes, which h5py refuses.
        entrants.pop(("Grain", "workers"), None)
    for peer, (module, settings, write) in (
        STREAMERS.items() if name == "records" and args.peers else ()
    ):
        with closing(measure.Runner(partial(map, write, [dataset]), module)) as writer:
            writer.ask()
        entrants.update({(peer, label): (settings[label], dataset, module) for label in settings})

    def checksums(contender, data, module):
        with closing(
            measure.Runner(partial(measure.checksums, contender, data, workload), module)
        ) as runner:
            return runner.ask()

    def timed(contender, data, _):
        return partial(measure.speeds, contender, data, workload, args.seconds)

    with ExitStack() as stack:
        runners, bar = {}, partial(tqdm, leave=False, disable=None)
        for key in bar(entrants, f"{name}: setting up"):
            runners[key] = stack.enter_context(
                closing(measure.Runner(timed(*entrants[key]), entrants[key][2]))
            )
            runners[key].ask()
        # Each peer goes on in its best setting only.
        for way in {way for way, _ in entrants} - set(args.ways):
            trial = {
                key: runners[key].ask() + runners[key].ask() for key in runners if key[0] == way
            }
            for key in sorted(trial, key=trial.get)[:-1]:
                runners.pop(key).close()
        expected = checksums(bare, dataset, None)
        for key in bar(runners, f"{name}: checking"):
            if checksums(*entrants[key]) != expected:
                sys.exit(f"{key} delivers other data on {name}")
        if name.startswith(("arrays", "jpeg", "training", "tokens", "packs")):
            limit = partial(measure.limits, dataset, workload, args.seconds)
            runners["limit", ""] = stack.enter_context(closing(measure.Runner(limit)))
            runners["limit", ""].ask()
        rates, deadline = {key: [] for key in runners}, time.monotonic() + args.limit
        for number in bar(itertools.count(1), name):
            for key in runners:
                rates[key].append(runners[key].ask())
            if number >= args.rounds and (time.monotonic() > deadline or is_settled(rates)):
                break
    ways = () if args.quick else ("ours", "Chainer")
    return rates, [measure.peak_memory(timed(*entrants[way, "processes"])) for way in ways]


def best(rates, way):
    return max(
        (key for key in rates if key[0] == way), key=lambda key: median(rates[key]), default=None
    )


def ratios(rates, key, other):
    """The median ratio in each of a few groups of rounds. More rounds bring those closer."""
    by_round = numpy.divide(rates[key], rates[other])
    return [median(by_round[start::GROUPS]) for start in range(min(GROUPS, len(by_round)))]


def is_settled(rates):
    """Whether ours over the baseline is, and over the limit if there is one."""
    for other in filter(None, [best(rates, "Chainer"), best(rates, "limit")]):
        low, middle, high = numpy.percentile(
            ratios(rates, best(rates, "ours"), other), [25, 50, 75]
        )
        if high - low > CLOSE * middle:
            return False
    return True


def summarize(rates, memory):
    def over(key, other):
        return median(ratios(rates, key, other))

    baseline, ours = best(rates, "Chainer"), best(rates, "ours")
    return {
        "baseline": [baseline[1], median(rates[baseline])],
        "class": ours[1],
        "rounds": len(rates[ours]),
        "settled": is_settled(rates),
        "quartiles": numpy.percentile(ratios(rates, ours, baseline), [25, 75]).tolist(),
        "multiples": {way: over(best(rates, way), baseline) for way, _ in rates},
        "ours over": {
            "baseline": over(ours, baseline),
            **{way: over(ours, best(rates, way)) for way, _ in rates},
        },
        "swapped": {key[1]: over(key, baseline) for key in rates if key[0] == "swapped"},
        "settings": {
            way: label for way, label in rates if way.split()[0] in {**PEERS, **STREAMERS}
        },
        "MB": [round(size / 1e6) for size in memory],
    }


def row(name, result, peers):
    multiples, (kind, speed) = result["multiples"], result["baseline"]

    def cell(way):
        cached = f" / {multiples[way + ' + cache']:.1f}" if way + " + cache" in multiples else ""
        return f"{multiples[way]:.2f}{cached}" if way in multiples else ""

    ours = "**{:.2f}** ({:.1f}-{:.1f}), {}".format(
        multiples["ours"], *result["quartiles"], result["class"]
    )
    cells = [
        name + " ~" * (not result["settled"]),
        f"{speed:,.0f}/s, {kind}",
        cell("swapped"),
        ours,
        *map(cell, [*peers, "limit"]),
    ]
    return f"| {' | '.join(cells)} | {' / '.join(map(str, result['MB']))} |"


def misses(name, result):
    peers = [way for way in result["ours over"] if way.split()[0] in PEERS]
    figures = {
        "the class swapped": max(result["swapped"].values(), default=None),
        "the serial class swapped": result["swapped"].get("serial"),
        "the multiprocess class swapped": result["swapped"].get("processes"),
        "ours over the baseline": result["ours over"]["baseline"],
        "ours over the limit": result["ours over"].get("limit"),
        "ours over the best peer": min(map(result["ours over"].get, peers), default=None),
    }
    goals = dict(TARGETS.get(name, {}))
    if sizes := result["MB"] if name != "records" else None:  # There, ours is page cache.
        figures["Chainer's memory over ours"] = sizes[1] / max(sizes[0], 1)
        goals["Chainer's memory over ours"] = 0.71
    return [
        f"{name}: {what} is {figures[what]:.2f}, below {goal}"
        for what, goal in goals.items()
        if figures[what] is not None and figures[what] < goal
    ]


def draw(table, path):
    """Each peer is drawn at its best, so over a cache made by hand where that is quicker."""
    from matplotlib.figure import Figure

    names = [name for name in table if "," not in name]
    figure = Figure(figsize=(12, 2.3 * -(-len(names) // 5) + 0.4), layout="constrained")
    for number, name in enumerate(names, 1):
        multiples = table[name]["multiples"]
        ways = [way for way in ["Chainer", "ours", *PEERS, *STREAMERS] if way in multiples]
        values = [max(multiples[way], multiples.get(way + " + cache", 0)) for way in ways]
        colours = ["grey", "tab:blue", *["tab:orange"] * (len(ways) - 2)]
        axes = figure.add_subplot(-(-len(names) // 5), 5, number, title=name, xticks=[])
        axes.bar_label(axes.barh(ways, values, color=colours), fmt="%.1f", padding=2)
        axes.invert_yaxis()
        axes.margins(x=0.3)
    figure.suptitle("Examples a second, as multiples of the best of Chainer's three iterators")
    figure.savefig(path, dpi=80)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--rounds", type=int, default=10, help="the fewest")
    parser.add_argument("--limit", type=float, default=120, help="seconds for a row to settle")
    parser.add_argument("--seconds", type=float, default=0.15, help="for each turn")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--quick", action="store_true", help="no peers or memory, 3 short rounds")
    parser.add_argument("--chart", type=Path, default="result/performance.png")
    args = parser.parse_args()
    if not args.data.is_dir():
        parser.error(f"no Fashion-MNIST in {args.data}: install Debian's dataset-fashion-mnist")
    args.chart.parent.mkdir(parents=True, exist_ok=True)
    args.peers = [] if args.no_peers or args.quick else list(PEERS)
    args.ways = ["Chainer", "ours"] if args.quick else ["Chainer", "swapped", "ours"]
    if args.quick:
        args.rounds, args.limit, args.seconds = 3, 0, 0.12

    multiprocessing.set_start_method("fork")
    tqdm.monitor_interval = 0  # No thread, as this process forks.
    packages = ["numpy", *(PEERS[peer][0] for peer in args.peers)]
    versions = ", ".join(f"{package} {metadata.version(package)}" for package in packages)
    print(f"{os.cpu_count()} cores, Python {platform.python_version()}, {versions}\n")
    columns = [
        "Workload",
        "Chainer's best",
        "Class swapped",
        "With `converter=`",
        *args.peers,
        "Limit",
        "MB",
    ]
    print(f"| {' | '.join(columns)} |\n|{'---|' * len(columns)}", flush=True)
    data, table = fashion_mnist(args.data), {}
    for name in args.workloads or [name for name in WORKLOADS if not (args.quick and "," in name)]:
        workload = WORKLOADS[name]
        if args.quick:
            workload = workload._replace(steps=workload.steps // 8)
        with tempfile.TemporaryDirectory(dir=args.chart.parent) as folder:
            dataset = workload.build(*data, folder)
            table[name] = summarize(*compare(name, dataset, workload, args))
        print(row(name, table[name], args.peers), flush=True)
        args.chart.with_suffix(".json").write_text(json.dumps(table, indent=1))
    for peer, multiple in table.get("records", {}).get("multiples", {}).items():
        if peer in STREAMERS:
            print(f"\nrecords, {peer} {metadata.version(STREAMERS[peer][0])}: {multiple:.2f}")
    missed = [line for name in table for line in misses(name, table[name])]
    print("\n\n~ marks a row that has not settled.", *missed or ["Every target is met."], sep="\n")
    draw(table, args.chart)


if __name__ == "__main__":
    main()
