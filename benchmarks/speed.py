"""Milliseconds for a batch on 2 ranks, with the contenders taking turns so that all meet the same noise."""

from collections import defaultdict
from functools import partial
from statistics import median, quantiles

import matplotlib.pyplot as plt
import torch

from tests.harness import Processes, ranks, values

from .contenders import CONTENDERS, VALIDATORS
from .workloads import WORKLOADS

BASELINE = "fastai.distributed"


def _rank(contender, workload, w):
    torch.manual_seed(0)
    load = WORKLOADS[workload]
    items = load.items(load.bs * load.batches * w.size)
    return 1000 * CONTENDERS[contender](load, load.model(), items) / load.batches


def measure(contender, workload):
    env = lambda rank: {"LOCAL_RANK": rank}
    return max(ranks(partial(_rank, contender, workload), imports=False, env=env, limit=600))


def _takes_part(contender, workload):
    if "sync_bn" in contender:
        return workload == "fashion"  # the only one with batch norm
    return WORKLOADS[workload].trains or contender in VALIDATORS


def run(rounds, workloads, contenders, chart):
    times = defaultdict(lambda: defaultdict(list))
    for _ in range(rounds):
        for workload in workloads:
            for contender in contenders:
                if _takes_part(contender, workload):
                    times[contender][workload].append(measure(contender, workload))
    spread = lambda c, w: f"{median(times[c][w]):.1f} ({min(times[c][w]):.1f}-{max(times[c][w]):.1f})"
    _table(f"ms a batch: median (range) of {rounds}", times, workloads, spread)
    if BASELINE in times:
        ratio = lambda c, w: median(times[BASELINE][w]) / median(times[c][w])
        _table(f"times faster than {BASELINE}", times, workloads, lambda c, w: f"{ratio(c, w):.2f}")
        if chart:
            _draw(times, workloads, ratio, chart)


def _table(title, times, workloads, cell):
    print(f"\n| {title} | {' | '.join(workloads)} |\n|---|{'---|' * len(workloads)}")
    for contender in filter(times.__contains__, CONTENDERS):
        row = times[contender]
        print(f"| {contender} | {' | '.join(cell(contender, w) if w in row else '' for w in workloads)} |")


def _draw(times, workloads, ratio, file):
    figure, axes = plt.subplots(figsize=(9, 3.6), layout="constrained")
    times = {contender: times[contender] for contender in CONTENDERS if contender in times}
    colours = ["#0b62d6", "#6fa3ec", "#b9d3f7", "#444444", "#b07aa1", "#e1a03c", "#59a14f", "#c4c4c4"]
    for index, (contender, colour) in enumerate(zip(times, colours)):
        shown = [(place, w) for place, w in enumerate(workloads) if w in times[contender]]
        places = [place + (index - (len(times) - 1) / 2) * 0.11 for place, _ in shown]
        bars = axes.bar(places, [ratio(contender, w) for _, w in shown], 0.1, label=contender, color=colour)
        if index == 0:
            axes.bar_label(bars, fmt="%.1f", color=colour, weight="bold")
    axes.set_xticks(range(len(workloads)), workloads)
    axes.set(ylabel=f"times faster than {BASELINE}", title="Two CPU ranks; higher is better")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, ncols=2, fontsize=8, loc="upper left")
    figure.savefig(file, dpi=110)


def alone(rounds):
    """A world of one against plain fastai, where overhead shows most. A pair runs at once, and so meets one noise."""
    costs = []
    for index in range(8 * rounds):
        names = ["fastai_dist", "Learners that never communicate"][:: 1 if index % 2 else -1]
        pair = {name: Processes(partial(_rank, name, "small"), imports=False) for name in names}
        ours, plain = (values(pair[name].wait())[0] for name in sorted(names, key=str.lower))
        costs.append(100 * (ours / plain - 1))
    low, middle, high = quantiles(costs)
    print(f"\nA world of one costs {middle:+.1f}% (quartiles {low:+.1f} and {high:+.1f}, {len(costs)} pairs)")
