"""Compares ours, stock Chainer, and whichever of PyTorch, Grain and SPDL are installed."""

import os

os.environ["OMP_NUM_THREADS"] = "1"  # Before NumPy loads.

import argparse
import contextlib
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


def take_turns(entrants, rounds):
    """The examples a second of each entrant in each round."""
    with contextlib.ExitStack() as stack:
        runners = {
            name: stack.enter_context(measure.Runner(*run)) for name, run in entrants.items()
        }
        turns = [{name: each.ask() for name, each in runners.items()} for _ in range(rounds + 1)]
    return {name: [turn[name] for turn in turns[1:]] for name in entrants}


def compare(dataset, workload, peers, rounds, seconds):
    """Returns, for each contender, its rate in each round, its start-up time and its memory."""

    def timed(contender, module):
        return partial(measure.speeds, contender, dataset, workload, seconds), module

    def delivered(contender, module=None):
        return measure.first_value(
            partial(measure.first_batches, contender, dataset, workload), module
        )

    chosen = {name: (contender, None, "") for name, contender in CHAINER.items()}
    for name, (module, settings) in peers.items():
        trial = {label: timed(contender, module) for label, contender in settings.items()}
        rates = take_turns(trial, max(rounds // 5, 1))
        best = max(rates, key=lambda label, rates=rates: median(rates[label]))
        chosen[name] = settings[best], module, best

    expected, results, entrants = delivered(bare), {"limit": {}}, {}
    for name, (contender, module, label) in chosen.items():
        numpy.testing.assert_equal(delivered(contender, module), expected, f"{name}'s data differs")
        entrants[name] = timed(contender, module)
        results[name] = {
            "label": label,
            "wait": median(measure.first_value(*entrants[name]) for _ in range(3)),
            "memory": measure.peak_memory(*entrants[name]),
        }
    entrants["limit"] = (partial(measure.limits, dataset, workload, seconds),)
    rates = take_turns(entrants, rounds)
    for name, result in results.items():
        result.update(rates=rates[name], ratios=numpy.divide(rates[name], rates["stock"]))
    return results


def print_table(title, table, names, cell):
    print(f"\n{title}\n\n| Workload | {' | '.join(names)} |\n|{'---|' * (len(names) + 1)}")
    for workload, results in table.items():
        print(f"| {workload} | {' | '.join(cell(name, results[name]) for name in names)} |")


def speed_cell(name, result):
    if name == "stock":
        return f"{median(result['rates']):,.0f}/s"
    low, middle, high = numpy.percentile(result["ratios"], [25, 50, 75])
    return f"{middle:.2f} ({low:.1f}-{high:.1f})"


def print_targets(table):
    print("\nTargets\n")
    for workload, results in table.items():

        def over(name, other, results=results):
            return median(numpy.divide(results[name]["rates"], results[other]["rates"]))

        goals = [("step 1 / stock", over("step 1", "stock"), 0.95)]
        if WORKLOADS[workload].target:
            goals.append(("step 2 / stock", over("step 2", "stock"), WORKLOADS[workload].target))
        if WORKLOADS[workload].serial:
            goals.append(("step 3 / limit", over("step 3", "limit"), 0.8))
        goals += [
            (f"step 3 / {peer}", over("step 3", peer), 1) for peer in PEERS if peer in results
        ]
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
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--seconds", type=float, default=0.45, help="for each turn")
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
    print_table("Multiples of stock: median (quartiles)", table, [*loaders, "limit"], speed_cell)
    print_table(
        "Milliseconds to the first batch",
        table,
        loaders,
        lambda _, r: f"{r['wait'] * 1e3:.0f}",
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
