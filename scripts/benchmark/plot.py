"""Time over floor against tokens, a panel for each shape."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from scripts.benchmark.layer import IMPLEMENTATIONS, OURS
from scripts.benchmark.report import distinct, measured, over_floor, series
from scripts.benchmark.runner import Row


def draw(rows: Sequence[Row], out: Path) -> None:
    names = [OURS, *(name for name, peer in IMPLEMENTATIONS.items() if peer.rival and OURS in peer.against)]
    timed = [row for row in measured(rows, "layer") if row["name"] in names]
    if not timed:
        raise SystemExit("Nothing to plot: these files hold no rows of the `layer` mode.")
    shapes, tokens = distinct(timed, "shape"), sorted(distinct(timed, "tokens"))
    columns = min(3, len(shapes))
    lines = -(-len(shapes) // columns)
    figure = Figure(figsize=(3.4 * columns, 2.6 * lines + 0.6), layout="constrained")
    legend = {}
    for index, shape in enumerate(shapes):
        axes = figure.add_subplot(lines, columns, index + 1, title=shape, xscale="log", yscale="log")
        for color, name in enumerate(names):
            ratios = sorted((t, ratio) for (s, t), ratio in series(timed, name, over_floor).items() if s == shape)
            if ratios:
                width, label = (2.4, "moe_layer") if name == OURS else (1.2, name)
                [legend[label]] = axes.plot(*zip(*ratios, strict=True), ".-", color=f"C{color}", linewidth=width)
        axes.axhline(1, color="gray", linestyle=":")
        ticks = [tick for tick in (1, 1.5, 2, 3, 5, 10, 20) if tick <= axes.get_ylim()[1]]
        axes.set_yticks(ticks, [f"{tick:g}" for tick in ticks])
        axes.set_xticks(tokens, [f"{count / 1024:g}k" if count >= 1024 else str(count) for count in tokens])
        axes.minorticks_off()
    figure.supxlabel("tokens")
    figure.supylabel("time / floor")
    figure.legend(legend.values(), legend.keys(), loc="outside upper center", ncols=len(legend), frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "moe_layer"}):  # small, and the same each time
        figure.savefig(out, metadata={"Date": None})
