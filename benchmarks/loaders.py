"""Compares ours, stock Chainer, and whichever of PyTorch, Grain and SPDL are installed."""

import os

os.environ["OMP_NUM_THREADS"] = "1"  # Before NumPy loads.

import argparse
import multiprocessing
import platform
from functools import partial
from importlib import metadata
from pathlib import Path
from statistics import median

import measure
import numpy
from contenders import CHAINER, PEERS, bare
from workloads import WORKLOADS, fashion_mnist


def compare(dataset, workload, peers, rounds, seconds):
    """Returns, for each contender, its rate in each round, its start-up time and its memory."""
    runs = {name: (contender, None, "") for name, contender in CHAINER.items()}
    for name, (module, settings) in peers.items():
        rates = {
            label: measure.isolated(partial(measure.speed, c, dataset, workload, seconds), module)[
                0
            ]
            for label, c in settings.items()
        }
        best = max(rates, key=rates.get)
        runs[name] = settings[best], module, best

    expected, _ = measure.isolated(partial(measure.first_batches, bare, dataset, workload))
    results = {}
    for name, (contender, module, label) in runs.items():
        found, _ = measure.isolated(
            partial(measure.first_batches, contender, dataset, workload), module
        )
        numpy.testing.assert_equal(found, expected, err_msg=f"{name} delivers other data")
        run = partial(measure.speed, contender, dataset, workload, seconds)
        _, memory = measure.isolated(run, module, watch_memory=True)
        results[name] = {"run": run, "module": module, "label": label, "memory": memory}
    results["limit"] = {"run": partial(measure.limit, dataset, workload, seconds), "module": None}

    for _ in range(rounds):
        for result in results.values():
            (rate, wait), _ = measure.isolated(result["run"], result["module"])
            result.setdefault("rates", []).append(rate)
            result.setdefault("waits", []).append(wait)
    for result in results.values():
        result["ratios"] = numpy.divide(result["rates"], results["stock"]["rates"])
    return results


def print_table(title, table, names, cell):
    print(f"\n{title}\n\n| Workload | {' | '.join(names)} |\n|{'---|' * (len(names) + 1)}")
    for workload, results in table.items():
        print(f"| {workload} | {' | '.join(cell(name, results[name]) for name in names)} |")


def speed_cell(name, result):
    if name == "stock":
        return f"{median(result['rates']):,.0f}/s"
    ratios = result["ratios"]
    return f"{median(ratios):.2f} ({min(ratios):.1f}-{max(ratios):.1f})"


def print_targets(table):
    print("\nTargets\n")
    for workload, results in table.items():
        speed = {name: median(result["ratios"]) for name, result in results.items()}
        goals = [("step 1 / stock", speed["step 1"], 0.95)]
        if WORKLOADS[workload].target:
            goals.append(("step 2 / stock", speed["step 2"], WORKLOADS[workload].target))
        if WORKLOADS[workload].serial:
            goals.append(("step 3 / limit", speed["step 3"] / speed["limit"], 0.8))
        if peers := [speed[name] for name in PEERS if name in speed]:
            goals.append(
                ("ours / best peer", max(speed["step 2"], speed["step 3"]) / max(peers), 1)
            )
        for what, value, goal in goals:
            verdict = "" if value >= goal else ": MISSED"
            print(f"{workload:9}{what:17}{value:6.2f}, target {goal}{verdict}")


def draw(table, names, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 5.5), layout="constrained")
    colours = ["tab:blue" if "step" in n else "tab:orange" if n in PEERS else "grey" for n in names]
    for number, (workload, results) in enumerate(table.items(), 1):
        axes = figure.add_subplot(2, 3, number, title=workload)
        bars = axes.barh(names, [median(results[name]["ratios"]) for name in names], color=colours)
        axes.bar_label(bars, fmt="%.2f", padding=2)
        axes.invert_yaxis()
        axes.margins(x=0.2)
    figure.suptitle("Examples a second, as multiples of stock Chainer (blue: chainer_ext)")
    figure.savefig(path, dpi=80)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1.5, help="for each measurement")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--chart", type=Path, default="result/performance.png")
    args = parser.parse_args()
    if not args.data.is_dir():
        parser.error(f"no Fashion-MNIST in {args.data}: install Debian's dataset-fashion-mnist")
    args.chart.parent.mkdir(parents=True, exist_ok=True)

    multiprocessing.set_start_method("fork")
    peers = {} if args.no_peers else PEERS
    packages = ["numpy", *(module for module, _ in peers.values())]
    versions = ", ".join(f"{package} {metadata.version(package)}" for package in packages)
    print(f"{os.cpu_count()} cores, Python {platform.python_version()}, {versions}", flush=True)
    data, table = fashion_mnist(args.data), {}
    for name in args.workloads:
        workload = WORKLOADS[name]
        table[name] = compare(workload.build(*data), workload, peers, args.rounds, args.seconds)

    loaders = [*CHAINER, *peers]
    print_table("Multiples of stock: median (range)", table, [*loaders, "limit"], speed_cell)
    print_table(
        "Milliseconds to the first batch",
        table,
        loaders,
        lambda _, r: f"{median(r['waits']) * 1e3:.0f}",
    )
    print_table(
        "Peak MB beyond the dataset", table, loaders, lambda _, r: f"{r['memory'] / 1e6:.0f}"
    )
    if peers:
        print_table("Best settings", table, list(peers), lambda _, r: r["label"])
    print_targets(table)
    draw(table, [*loaders, "limit"], args.chart)


if __name__ == "__main__":
    main()
