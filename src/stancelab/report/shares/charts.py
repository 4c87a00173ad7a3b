"""Charts of shares with their intervals: overall, by group and over time. Each is returned as an SVG document."""

import math
from collections.abc import Sequence
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator, PercentFormatter

from stancelab.core.labels import LabelSet
from stancelab.report.plotting import COLOURS, GREY, create_chart, format_chart_label
from stancelab.study.date_parsing import PERIOD_FORMATTERS, get_period_start
from stancelab.study.estimation import GroupEstimate
from stancelab.study.output_table import format_percent

_WIDTH_INCHES = 5
_PANELS_PER_ROW = 3
# More confidence bands than this would overlap too much, so each label then gets a separate panel.
_MAX_BAND_COUNT = 4
# The fraction of the time axis that lies between two ticks, in a chart with one panel and with several.
_MIN_TICK_SPACING_FRACTION = 1 / 5.5
_MIN_PANEL_TICK_SPACING_FRACTION = 1 / 2
_MAX_DAYS_BY_PERIOD = {"day": 1, "week": 7, "month": 31, "quarter": 92, "year": 366}
_AXIS_LABEL = "Share of posts, with 95% interval"


def _get_colours(labels: LabelSet) -> list[str]:
    """Return each label's colour. A non-polar label is grey."""
    colours = cycle(COLOURS)
    return [next(colours) if index in labels.polar_label_indices else GREY for index in range(len(labels))]


def _stack_shares_and_bounds(groups: Sequence[GroupEstimate]) -> np.ndarray:
    """Return the shares, lower bounds and upper bounds, of shape (3, labels, groups)."""
    return np.array([(group.shares.share, *group.shares.interval) for group in groups]).transpose(1, 2, 0)


def _format_percent_axis(axis: Any, tick_count: int = 5) -> None:
    axis.set_major_locator(MaxNLocator(tick_count, steps=[1, 2, 2.5, 5, 10]))
    axis.set_major_formatter(PercentFormatter(1, decimals=0))
    axis.grid(True)


def _count_panel_rows(panel_count: int) -> int:
    return math.ceil(panel_count / _PANELS_PER_ROW)


def _create_panels(figure: Any, panel_count: int) -> list[Any]:
    column_count = min(panel_count, _PANELS_PER_ROW)
    grid = figure.subplots(_count_panel_rows(panel_count), column_count, sharex=True, sharey=True, squeeze=False)
    panels = list(grid.flat)
    for unused_panel in panels[panel_count:]:
        unused_panel.remove()
    return panels[:panel_count]


def _get_text_alignment(share: float) -> str:
    """Return the horizontal alignment that keeps a share's annotation inside the axes."""
    if share < 0.08:
        return "left"
    if share > 0.92:
        return "right"
    return "center"


def _draw_intervals(axes: Any, shares_and_bounds: np.ndarray, colour: Any) -> None:
    shares, lower_bounds, upper_bounds = shares_and_bounds
    positions = np.arange(len(shares))
    axes.hlines(positions, lower_bounds, upper_bounds, colour, alpha=0.35, linewidth=7)
    axes.scatter(shares, positions, 26, colour, zorder=3, clip_on=False)
    axes.set_ylim(len(shares) - 0.4, -0.7)
    axes.tick_params(axis="y", length=0)
    for position in positions[np.isfinite(shares)]:
        share = shares[position]
        alignment = _get_text_alignment(share)
        axes.annotate(
            format_percent(share), (share, position), (0, 6), textcoords="offset points", ha=alignment, fontsize=8
        )


def draw_overall_chart(group: GroupEstimate, labels: LabelSet) -> str:
    """Draw one interval for each label."""
    shares_and_bounds = _stack_shares_and_bounds([group])[..., 0]
    with create_chart(_WIDTH_INCHES, 0.6 + 0.4 * len(labels)) as chart:
        axes = chart.figure.subplots()
        _draw_intervals(axes, shares_and_bounds, _get_colours(labels))
        axes.set_yticks(range(len(labels)), [format_chart_label(name, 24) for name in labels.names])
        axes.set(xlim=(0, min(1, shares_and_bounds[2].max() + 0.05)), xlabel=_AXIS_LABEL)
        _format_percent_axis(axes.xaxis)
    return chart.svg


def draw_group_chart(groups: Sequence[GroupEstimate], labels: LabelSet) -> str:
    """Draw a panel for each label, with one interval for each group."""
    shares_and_bounds = _stack_shares_and_bounds(groups)
    height_inches = 0.45 + _count_panel_rows(len(labels)) * (0.4 + 0.4 * len(groups))
    with create_chart(_WIDTH_INCHES, height_inches) as chart:
        panels = _create_panels(chart.figure, len(labels))
        for label_index, (axes, colour) in enumerate(zip(panels, _get_colours(labels), strict=True)):
            _draw_intervals(axes, shares_and_bounds[:, label_index], colour)
            axes.set_yticks(range(len(groups)), [format_chart_label(group.group_names[-1], 20) for group in groups])
            axes.set_title(
                format_chart_label(labels.names[label_index], 18), color=colour, fontsize=9, fontweight="bold"
            )
            axes.set_xlim(0, min(1, shares_and_bounds[2].max() + 0.05))
            _format_percent_axis(axes.xaxis, 3)
        chart.figure.supxlabel(_AXIS_LABEL, fontsize=9)
    return chart.svg


def _select_tick_indices(day_ordinals: np.ndarray, min_spacing_fraction: float) -> list[int]:
    """Return the indices of the days to label, more than `min_spacing_fraction` of the axis length apart."""
    tick_indices = [0]
    for index, day_ordinal in enumerate(day_ordinals):
        if day_ordinal - day_ordinals[tick_indices[-1]] > min_spacing_fraction * (day_ordinals[-1] - day_ordinals[0]):
            tick_indices.append(index)
    return tick_indices


def _draw_band(axes: Any, day_ordinals: np.ndarray, shares_and_bounds: np.ndarray, colour: str, marker: str) -> None:
    shares, lower_bounds, upper_bounds = shares_and_bounds
    axes.fill_between(day_ordinals, lower_bounds, upper_bounds, color=colour, alpha=0.16, linewidth=0)
    # A band cannot show the interval of a period that has no neighbour.
    has_share = np.isfinite(np.r_[np.nan, shares, np.nan])
    is_isolated = ~has_share[:-2] & ~has_share[2:]
    axes.vlines(
        day_ordinals[is_isolated], lower_bounds[is_isolated], upper_bounds[is_isolated], colour, alpha=0.25, linewidth=6
    )
    axes.plot(day_ordinals, shares, color=colour, marker=marker, markersize=3.5, clip_on=False)


def draw_time_chart(groups: Sequence[GroupEstimate], labels: LabelSet, period: str) -> str:
    """Draw a line and a band for each label. Both have a gap at a period without coded posts."""
    start_dates = [get_period_start(group.group_names[-1], period) for group in groups]
    day_ordinals = np.array([start.toordinal() for start in start_dates], float)
    gap_indices = np.flatnonzero(np.diff(day_ordinals) > _MAX_DAYS_BY_PERIOD[period]) + 1
    ordinals_with_gaps = np.insert(day_ordinals, gap_indices, np.nan)
    shares_and_bounds = np.insert(_stack_shares_and_bounds(groups), gap_indices, np.nan, axis=2)
    shares_and_bounds[:, np.isnan(shares_and_bounds[0])] = np.nan
    has_one_panel = len(labels) <= _MAX_BAND_COUNT
    tick_indices = _select_tick_indices(
        day_ordinals, _MIN_TICK_SPACING_FRACTION if has_one_panel else _MIN_PANEL_TICK_SPACING_FRACTION
    )
    names = [format_chart_label(name, 18) for name in labels.names]
    height_inches = 3.1 if has_one_panel else 0.5 + 1.5 * _count_panel_rows(len(labels))
    with create_chart(_WIDTH_INCHES, height_inches) as chart:
        panels = _create_panels(chart.figure, 1 if has_one_panel else len(labels))
        for label_index, (axes, colour, marker) in enumerate(zip(cycle(panels), _get_colours(labels), cycle("osD^"))):
            _draw_band(axes, ordinals_with_gaps, shares_and_bounds[:, label_index], colour, marker)
            axes.set_xticks(
                day_ordinals[tick_indices], [PERIOD_FORMATTERS[period](start_dates[index]) for index in tick_indices]
            )
            axes.set_title("" if has_one_panel else names[label_index], color=colour, fontsize=9, fontweight="bold")
            _format_percent_axis(axes.yaxis)
        panels[0].set_ylim(0, min(1, np.nanmax(shares_and_bounds[2], initial=0.05) + 0.02))
        chart.figure.supylabel("Share of posts, with 95% band", fontsize=9)
        if has_one_panel:
            chart.figure.legend(panels[0].lines, names, loc="outside upper center", ncols=len(labels))
    return chart.svg
