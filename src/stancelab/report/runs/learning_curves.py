"""Learning curves of the best-scoring neural networks, for each target."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator

from stancelab.core.learner import EpochMetrics
from stancelab.report.export import ReportBlock
from stancelab.report.plotting import COLOURS, create_chart, format_chart_label
from stancelab.report.runs.grouping import Section

_MAX_NETWORKS = 4
_MAX_TARGETS = 12


@dataclass
class _NetworkCurves:
    """The training histories of one network, over all its seeds and folds."""

    name: str
    # The epoch that each seed selected.
    selected_epochs: list[float] = field(default_factory=list)
    # For each target, one history per seed and fold.
    histories_by_target: dict[str, list[list[EpochMetrics]]] = field(default_factory=dict)


def _collect_networks(section: Section) -> list[_NetworkCurves]:
    """Return the curves of up to `_MAX_NETWORKS` members that have any, in order of their groups' rank."""
    network_by_name: dict[str, _NetworkCurves] = {}
    for group in dict.fromkeys([*section.ranked_groups, *section.groups]):
        for run in group.runs:
            for member in run.metrics.members:
                curves = [curve for curve in run.learning_curves if curve.member_name == member.name]
                if not curves:
                    continue
                name = group.name if len(run.members) == 1 else f"{group.name}: {member.name}"
                network = network_by_name.setdefault(name, _NetworkCurves(name))
                network.selected_epochs += map(float, member.best_checkpoint.values())
                for curve in curves:
                    network.histories_by_target.setdefault(curve.target or "All targets", []).append(curve.history)
    return list(network_by_name.values())[:_MAX_NETWORKS]


def _compute_mean_curve(histories: Sequence[list[EpochMetrics]], key: str) -> tuple[list[float], list[float]]:
    """Return the epochs, and the mean of `key` over the fits that logged each: a fit may stop early or skip epochs."""
    values_by_epoch: dict[float, list[float]] = {}
    for history in histories:
        for epoch_metrics in history:
            if key in epoch_metrics:
                values_by_epoch.setdefault(epoch_metrics["epoch"], []).append(epoch_metrics[key])
    epochs = sorted(values_by_epoch)
    return epochs, [float(np.mean(values_by_epoch[epoch])) for epoch in epochs]


def _plot_network(axes: Any, network: _NetworkCurves, target: str, metric: str, colour: str) -> Any:
    """Plot the training curve, validation curve and selected epochs, and return the validation curve's line."""
    histories = network.histories_by_target[target]
    axes.plot(*_compute_mean_curve(histories, f"train_{metric}"), "--", color=colour, linewidth=1, alpha=0.7)
    epochs, validation_values = _compute_mean_curve(histories, f"held_out_{metric}")
    selected_epochs = sorted(set(network.selected_epochs))
    if epochs and selected_epochs:
        selected_values = np.interp(selected_epochs, epochs, validation_values)
        axes.plot(selected_epochs, selected_values, "o", color=colour, fillstyle="none", markersize=8)
    return axes.plot(epochs, validation_values, color=colour, marker=".", markersize=3)[0]


def _draw_chart(section: Section, networks: list[_NetworkCurves], target: str) -> str:
    title_by_metric = {"loss": "Cross-entropy", section.metric: section.metric_title}
    coloured_networks = [
        (network, colour)
        for network, colour in zip(networks, COLOURS, strict=False)
        if target in network.histories_by_target
    ]
    with create_chart(5.2, 2.4) as chart:
        for axes, (metric, title) in zip(chart.figure.subplots(1, 2), title_by_metric.items(), strict=True):
            lines = [_plot_network(axes, network, target, metric, colour) for network, colour in coloured_networks]
            axes.set(xlabel="Epoch", ylabel=title)
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        names = [format_chart_label(network.name, 36) for network, _ in coloured_networks]
        column_count = 4 if max(map(len, names)) < 12 else 2
        chart.figure.legend(lines, names, loc="outside upper left", ncols=column_count)
    return chart.svg


def build_learning_curve_blocks(section: Section) -> list[ReportBlock]:
    """Return the block of learning curves, or no block if no model logged any."""
    networks = _collect_networks(section)
    targets = list(dict.fromkeys(target for network in networks for target in network.histories_by_target))
    if not targets:
        return []
    note = (
        "Dashed: the training rows, with dropout on. Solid: the held-out rows. Each is the mean over folds and seeds."
    )
    if any(network.selected_epochs for network in networks):
        note += " A ring marks the epoch that a run chose for all its targets."
    svg_by_target = {target: _draw_chart(section, networks, target) for target in targets[:_MAX_TARGETS]}
    return [ReportBlock("curves", "Learning curves", "curves", {"svg_by_target": svg_by_target, "note": note})]
