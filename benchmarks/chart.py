"""The chart of speed-ups."""

import statistics

import matplotlib.pyplot as plt
from matplotlib.ticker import FuncFormatter


def draw_chart(groups, title, path):
    """`groups` maps the name of each group to its results by program. Each gets a row, with a dot for a program."""
    speedups = {group: [result.speedup for result in results.values()] for group, results in groups.items() if results}
    figure, axes = plt.subplots(figsize=(7.5, 1 + len(speedups) / 3), layout="constrained")
    means = list(map(statistics.geometric_mean, speedups.values()))
    for row, group_speedups in enumerate(speedups.values()):
        axes.plot(group_speedups, [row] * len(group_speedups), "o", color="tab:blue", alpha=0.35, markeredgewidth=0)
    axes.plot(means, range(len(means)), "|", color="black", markersize=15, markeredgewidth=2)
    axes.axvline(1, color="grey", linewidth=0.8)
    labels = [
        f"{group.replace('_', ' ')}: {mean:.{int(mean < 10)}f}x" for group, mean in zip(speedups, means, strict=True)
    ]
    axes.set_yticks(range(len(labels)), labels)
    axes.set(xscale="log", xlabel="speed-up over the baseline: each program, and the geometric mean", title=title)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda x, _: f"{x:g}"))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
