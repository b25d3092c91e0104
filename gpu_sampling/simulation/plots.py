"""The plot of a simulation. Using `Figure` directly needs no display and does not change pyplot's state."""

from pathlib import Path

from gpu_sampling.simulation.trials import MetricRecord, SimulationResult
from gpu_sampling.utils.atomic import SourcePaths, write_atomically

_SERIES_COLORS, _GRID_COLOR = ("#c8372d", "#6b7280", "#1f5fa8"), "#d5d9de"
_METRIC_TITLES = {"average_precision": "Average precision", "f1": "F1", "recall": "Recall"}


def plot_learning_curves(
    path: Path, result: SimulationResult, sources: SourcePaths, baseline: list[MetricRecord] | None = None
) -> None:
    """`baseline` holds the rounds of one run without history features."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 4), dpi=110, layout="constrained")
    series = {"in rounds": result.rounds, "at random": result.random, "no history, one run": baseline}
    panels = figure.subplots(1, len(_METRIC_TITLES), sharey=True)
    for axes, (key, title) in zip(panels, _METRIC_TITLES.items(), strict=True):
        for (name, steps), color in zip(series.items(), _SERIES_COLORS, strict=True):
            if steps:
                axes.plot([s["labels"] for s in steps], [s[key] for s in steps], "o-", c=color, label=name)
        ticks = [step["labels"] for step in result.random if step is not result.random[2]]
        axes.set(xscale="log", ylim=(0, 1.03), xlabel="labels", title=title)
        axes.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
        axes.minorticks_off()
        axes.grid(color=_GRID_COLOR, linewidth=0.6)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].legend(loc="lower right", title="labels chosen", frameon=False)
    figure.suptitle(f"On held-out rows, mean of {len(result.seeds)} runs", weight="bold")
    with write_atomically(path, sources, signed=True) as temporary_path:
        figure.savefig(temporary_path, format=path.suffix.lower()[1:])
