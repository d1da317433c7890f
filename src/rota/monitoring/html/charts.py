"""Computes the geometry of a line chart, which the template draws as SVG."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

# The edges of the plot area, in an SVG view box of 320 by 160.
_LEFT = 46
_RIGHT = 310
_TOP = 8
_BOTTOM = 138
_X_PADDING = 6  # between the plot's edges and its first and last points
_MAX_POINTS = 130  # a longer series is downsampled
_MAX_DOTS = 30  # a longer series is drawn without dots


class Reading(NamedTuple):
    """A metric's value at one round, with a range around it. Without a range, `low` and `high` equal `value`."""

    round: float
    value: float
    low: float
    high: float


class Tick(NamedTuple):
    """A label on an axis. `place` is its SVG coordinate along that axis."""

    place: float
    label: str


class Dot(NamedTuple):
    """A marker for one reading, in SVG coordinates, with the ends of its range and its tooltip."""

    x: float
    y: float
    y_low: float
    y_high: float
    label: str


@dataclass(frozen=True)
class Trace:
    """One series of a chart, ready to draw."""

    name: str
    number: int  # from 1, among all series with or without readings; it chooses the colour
    line: str  # the points of an SVG polyline
    band: str  # the points of an SVG polygon, or empty if the readings have no range
    dots: list[Dot]


@dataclass(frozen=True)
class Chart:
    """Everything that the template needs to draw one chart."""

    title: str
    note: str
    latest: str  # the first series' newest value, formatted
    traces: list[Trace]
    x_ticks: list[Tick]
    y_ticks: list[Tick]


def line_chart(
    title: str, note: str, series: Mapping[str, Sequence[Reading]], *, is_share: bool = False, x_name: str = "Round"
) -> Chart | None:
    """Lay out a chart with one line for each named series, or return None if there is nothing to draw.

    With `is_share`, the values are fractions between 0 and 1, and are shown as percentages.
    """
    numbers = {name: number for number, name in enumerate(series, 1)}
    series = {name: readings for name, readings in series.items() if readings}
    if not series:
        return None
    all_readings = [reading for readings in series.values() for reading in readings]
    first_round = min(reading.round for reading in all_readings)
    last_round = max(reading.round for reading in all_readings)
    round_span = last_round - first_round
    lowest = min(reading.low for reading in all_readings)
    highest = max(reading.high for reading in all_readings)
    levels = _y_tick_values(lowest, highest, is_share=is_share)

    def x(number: float) -> float:
        fraction = (number - first_round) / round_span if round_span > 0 else 0.5
        return round(_LEFT + _X_PADDING + (_RIGHT - _LEFT - 2 * _X_PADDING) * fraction, 1)

    def y(value: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (value - levels[0]) / (levels[-1] - levels[0]), 1)

    def show(value: float) -> str:
        return f"{value:.1%}" if is_share else brief(value)

    def dot(reading: Reading) -> Dot:
        label = f"{x_name} {reading.round:.0f}: {show(reading.value)}"
        if reading.low < reading.high:
            label += f" ({show(reading.low)} to {show(reading.high)})"
        return Dot(x(reading.round), y(reading.value), y(reading.low), y(reading.high), label)

    def trace(name: str, readings: Sequence[Reading]) -> Trace:
        shown = _downsample(readings)
        line = " ".join(f"{x(reading.round)},{y(reading.value)}" for reading in shown)
        band = ""
        if any(reading.low < reading.high for reading in shown):
            upper_edge = [f"{x(reading.round)},{y(reading.high)}" for reading in shown]
            lower_edge = [f"{x(reading.round)},{y(reading.low)}" for reading in reversed(shown)]
            band = " ".join(upper_edge + lower_edge)
        dots = [dot(reading) for reading in shown] if len(shown) <= _MAX_DOTS else []
        return Trace(name, numbers[name], line, band, dots)

    stride = max(1, round(_tick_step(round_span / 5))) if round_span > 0 else 1
    tick_rounds = range(math.ceil(first_round / stride) * stride, int(last_round) + 1, stride)
    first_series = next(iter(series.values()))
    return Chart(
        title,
        note,
        latest=show(first_series[-1].value),
        traces=[trace(name, readings) for name, readings in series.items()],
        x_ticks=[Tick(x(number), str(number)) for number in tick_rounds],
        y_ticks=[Tick(y(level), f"{100 * level:z.4g}%" if is_share else _tick_label(level)) for level in levels],
    )


def brief(value: float) -> str:
    """Format a number to three significant digits, or in full if it is between 100 and 1e9, as counts often are."""
    return f"{value:,.0f}" if 100 <= abs(value) < 1e9 else f"{value:z.3g}"


def _tick_label(level: float) -> str:
    if level == 0 or 1e-3 <= abs(level) < 1e5:
        return f"{level:z.5g}"
    return f"{level:.3g}".replace("e-0", "e-")


def _downsample(readings: Sequence[Reading]) -> Sequence[Reading]:
    """Merge neighbours until at most `_MAX_POINTS` are left, keeping their range so that a spike stays visible."""
    size = math.ceil(len(readings) / _MAX_POINTS)
    if size == 1:
        return readings
    merged = []
    for start in range(0, len(readings), size):
        rounds, values, lows, highs = zip(*readings[start : start + size], strict=True)
        merged.append(Reading(fmean(rounds), fmean(values), min(lows), max(highs)))
    return merged


def _y_tick_values(low: float, high: float, *, is_share: bool) -> list[float]:
    """Return evenly spaced round values that enclose the range from `low` to `high`."""
    # Widen the range of a nearly constant series, or its noise would fill the chart.
    if high - low <= 0.02 * abs(high) or high - low < 1e-12:
        margin = 0.1 * abs(high) if abs(high) > 1e-12 else 1.0
        low = low - margin if abs(low) > 1e-12 else 0.0
        high = high + margin
    if is_share:
        low = min(max(low, 0.0), 0.99)
        high = max(min(high, 1.0), 0.01)
    step = _tick_step((high - low) / 5)
    # A value within 1% of a step beyond a tick, as rounding errors leave it, does not get another tick.
    first = math.floor(low / step + 0.01)
    last = math.ceil(high / step - 0.01)
    return [step * index for index in range(first, last + 1)]


def _tick_step(least: float) -> float:
    """Return the smallest number of the form (1, 2 or 5) * 10**n that is at least `least`, allowing for rounding."""
    power = 10.0 ** math.floor(math.log10(least))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least * 0.999)
