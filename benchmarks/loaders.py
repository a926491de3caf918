"""Compares ours, Chainer's iterators, and whichever of PyTorch, Grain and SPDL are installed."""

import os

os.environ["OMP_NUM_THREADS"] = "1"  # Before NumPy loads.

import argparse
import json
import multiprocessing
import platform
import sys
import tempfile
from contextlib import ExitStack, closing
from functools import partial
from importlib import metadata
from pathlib import Path
from statistics import median

import measure
import numpy
from contenders import ITERATORS, PEERS, bare
from tqdm import tqdm
from workloads import WORKLOADS, fashion_mnist


def compare(name, dataset, workload, args):
    """Returns the examples a second of each (way, setting) in each round, and peak memory."""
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
        if name.startswith(("arrays", "jpeg", "training")):
            limit = partial(measure.limits, dataset, workload, args.seconds)
            runners["limit", ""] = stack.enter_context(closing(measure.Runner(limit)))
            runners["limit", ""].ask()
        turns = [
            {key: runners[key].ask() for key in runners} for _ in bar(range(args.rounds), name)
        ]
    rates = {key: numpy.array([turn[key] for turn in turns]) for key in runners}
    ways = () if args.quick else ("ours", "Chainer")
    return rates, [measure.peak_memory(timed(*entrants[way, "processes"])) for way in ways]


def best(rates, way):
    return max(
        (key for key in rates if key[0] == way), key=lambda key: median(rates[key]), default=None
    )


def summarize(rates, memory):
    """Medians of the ratios within each round."""

    def over(key, other):
        return median(rates[key] / rates[other])

    baseline, ours = best(rates, "Chainer"), best(rates, "ours")
    return {
        "baseline": [baseline[1], median(rates[baseline])],
        "class": ours[1],
        "quartiles": numpy.percentile(rates[ours] / rates[baseline], [25, 75]).tolist(),
        "multiples": {way: over(best(rates, way), baseline) for way, _ in rates},
        "ours over": {
            "baseline": over(ours, baseline),
            **{way: over(ours, best(rates, way)) for way, _ in rates},
        },
        "twins": {
            f"{key[0]} {key[1]}": over(key, ("Chainer", key[1]))
            for key in rates
            if key[0] in ("swapped", "stacked")
        },
        "settings": {way: label for way, label in rates if way.split()[0] in PEERS},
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
    cells = [name, f"{speed:,.0f}/s, {kind}", cell("swapped"), ours, *map(cell, [*peers, "limit"])]
    return f"| {' | '.join(cells)} | {' / '.join(map(str, result['MB']))} |"


def misses(name, result):
    goals = [(twin, ratio, 0.97) for twin, ratio in result["twins"].items()]
    goals += [
        (f"ours over {peer}", result["ours over"][peer], 1)
        for peer in PEERS
        if peer in result["ours over"]
    ]
    if sizes := result["MB"]:
        goals.append(("Chainer's memory over ours", sizes[1] / max(sizes[0], 1), 0.8))
    if target := WORKLOADS[name].target:
        goals.append((f"ours over the {target[1]}", result["ours over"][target[1]], target[0]))
    return [
        f"{name}: {what} is {value:.2f}, below {goal}"
        for what, value, goal in goals
        if value < goal
    ]


def draw(table, peers, path):
    from matplotlib.figure import Figure

    figure, ways = Figure(figsize=(11, 5), layout="constrained"), ["Chainer", "ours", *peers]
    colours = ["grey", "tab:blue", *["tab:orange"] * len(peers)]
    for number, name in enumerate([name for name in table if "," not in name], 1):
        axes = figure.add_subplot(2, 5, number, title=name, xticks=[])
        bars = axes.barh(ways, [table[name]["multiples"][way] for way in ways], color=colours)
        axes.bar_label(bars, fmt="%.1f", padding=2)
        axes.invert_yaxis()
        axes.margins(x=0.3)
    figure.suptitle("Examples a second, as multiples of the best of Chainer's three iterators")
    figure.savefig(path, dpi=80)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=0.25, help="for each turn")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument(
        "--quick", action="store_true", help="two minutes: no peers or memory, 3 short rounds"
    )
    parser.add_argument("--chart", type=Path, default="result/performance.png")
    args = parser.parse_args()
    if not args.data.is_dir():
        parser.error(f"no Fashion-MNIST in {args.data}: install Debian's dataset-fashion-mnist")
    args.chart.parent.mkdir(parents=True, exist_ok=True)
    args.peers = [] if args.no_peers or args.quick else list(PEERS)
    args.ways = ["Chainer", "ours"] if args.quick else ["Chainer", "swapped", "stacked", "ours"]
    if args.quick:
        args.rounds, args.seconds = 3, 0.12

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
    missed = [line for name in table for line in misses(name, table[name])]
    print("", *missed or ["Every target is met."], sep="\n")
    draw(table, args.peers, args.chart)


if __name__ == "__main__":
    main()
