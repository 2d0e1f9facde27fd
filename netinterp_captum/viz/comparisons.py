"""Plots of a comparison of explanation methods, and the styles and curves that pages share with them."""

import textwrap
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, to_rgba
from matplotlib.ticker import PercentFormatter

from ..analysis.comparison import Comparison, ExampleComparison
from ..evaluation.faithfulness import DEGENERATE
from .axes import (
    LITERAL,
    PICTURE_SIDE,
    axes_for,
    draw_colour_key,
    draw_legend,
    draw_picture,
    draw_pictures,
    empty_plot,
    set_title,
    size_in_points,
)
from .examples import close_ups
from .inputs import InputView, relative
from .legend import ClassNames, Legend
from .pictures import Picture
from .style import AGAINST, COLOURS, FOR, GREY, MUTED, number, shorten

MAX_COLUMNS, N_UNITS = 40, 3
TITLES = {
    "gradient_x_input": "gradient \N{MULTIPLICATION SIGN} input",
    "integrated_gradients": "integrated gradients",
    "lime": "LIME",
}
LINE_COLOURS = COLOURS[:6] + COLOURS[7:]  # A yellow line is too faint on white.
DASHES = ((), (5, 2), (1.5, 1.5), (6, 2, 1.5, 2))  # They tell the curves apart where colours do not.


class MethodStyle(NamedTuple):
    title: str
    colour: str
    width: float
    dashes: tuple[float, ...]


class Curves(NamedTuple):
    fractions: np.ndarray
    by_method: dict[str, np.ndarray]
    better: str  # "higher" or "lower"


def as_comparison(comparison: Comparison | ExampleComparison) -> Comparison:
    results = [comparison] if isinstance(comparison, ExampleComparison) else comparison
    if not isinstance(results, Sequence) or not all(isinstance(item, ExampleComparison) for item in results):
        raise TypeError("A comparison is what compare(concepts, inputs) returns, or one of its items.")
    return Comparison(tuple(results))


def method_styles(methods: Iterable[str]) -> dict[str, MethodStyle]:
    styles = {}
    for index, method in enumerate(methods):
        colour = GREY if method == "random" else LINE_COLOURS[index % len(LINE_COLOURS)]
        width = 2.6 if method == "concepts" else 1.6
        styles[method] = MethodStyle(TITLES.get(method, method), colour, width, DASHES[index % len(DASHES)])
    return styles


def switching_text(point: float) -> str:
    if np.isnan(point):
        return "never"
    return "<1%" if point < 0.005 else f"{point:.0%}"


def mean_curves(results: Sequence[ExampleComparison], kind: str) -> Curves:
    """The ``"deletion"`` or ``"insertion"`` curves. A mean over examples counts a low target as upheld."""
    is_upheld_by_high = len(results) > 1 or results[0].direction > 0
    better = "higher" if (kind == "insertion") == is_upheld_by_high else "lower"
    if len(results) == 1:
        return Curves(results[0].fractions, dict(getattr(results[0], kind)), better)
    fractions = np.linspace(0, 1, 21)

    def curve(result: ExampleComparison, method: str) -> np.ndarray:
        return result.direction * np.interp(fractions, result.fractions, getattr(result, kind)[method])

    methods = [method for method in results[0].methods if all(method in result.scores for result in results)]
    means = {method: np.mean([curve(result, method) for result in results], 0) for method in methods}
    return Curves(fractions, means, better)


def _notes(result: ExampleComparison, method: str, prefix: str = "") -> list[str]:
    """When the decision flips, unless there is no ranking, and the first reason for doubt."""
    flag, point = result.flags.get(method), result.switching_points[method]
    if flag in DEGENERATE:
        return [str(flag)]
    flips = "never flips" if np.isnan(point) else prefix + switching_text(point)
    return [flips] if flag is None else [flips, shorten(flag.split(";")[0], 28)]


def _leading_units(
    result: ExampleComparison, legend: Legend, count: int
) -> list[tuple[str, str, np.ndarray]]:
    """Each one's name, its number and share, and its scores."""
    return [
        (legend.concept_name(unit.name), f"unit {unit.index}, {number(unit.contribution, '+')}", unit.scores)
        for unit in result.units[:count]
    ]


def _plot_heat_maps(ax: Axes | None, result: ExampleComparison, view: InputView, legend: Legend) -> Axes:
    pictures: list[Any] = [view.picture, *map(view.with_scores, result.scores.values())]
    captions = [["input"]]
    for method in result.methods:
        captions.append([TITLES.get(method, method), *_notes(result, method, "flips at ")])
    n_units = min(len(result.units), max(2, len(pictures) // 2))
    width, height = max(len(pictures), 2 * n_units), 3.1 if n_units else 1.41
    ax = axes_for(ax, max(4.5, 1.45 * width), 1.45 * height + 0.8)
    size = min(9, size_in_points(ax)[0] / width / 11.5)
    style: dict[str, Any] = {"size": size, "va": "top", "in_layout": False} | LITERAL

    def write(lines: Sequence[str], x: float, y: float, length: int = 20) -> None:
        ax.text(x, y, shorten(lines[0], length), **style)
        ax.text(
            x,
            y + 0.13,
            "\n".join(textwrap.fill(line, length, max_lines=2, placeholder="…") for line in lines[1:]),
            color=MUTED,
            **style,
        )

    draw_pictures(ax, pictures)
    for x, lines in enumerate(captions):
        write(lines, x, 1.02)
    if n_units:
        heading = "The leading concepts: each one's map and its best examples"
        ax.text(0, 1.55, heading, weight="bold", **style)
    for rank, (name, facts, scores) in enumerate(_leading_units(result, legend, n_units)):
        heat_map: Any = view.with_scores(scores)
        draw_picture(ax, heat_map, 2 * rank, 1.75, PICTURE_SIDE)
        crops = [
            shown for shown in close_ups(result.units[rank].prototypes[:4], ()) if isinstance(shown, Picture)
        ]
        for place, crop in enumerate(crops):
            down, across = divmod(place, 2)
            draw_picture(ax, crop, 2 * rank + 0.98 + 0.47 * across, 1.75 + 0.49 * down, 0.46)
        write([name, facts], 2 * rank, 2.77, 40)
    ax.set(xlim=(0, width), ylim=(height, 0))
    ax.set_axis_off()
    has_no_sign = {"saliency", "random"}.intersection(result.methods)
    raises = "raises the target" + (
        f" (no sign in {' or '.join(sorted(has_no_sign))})" if has_no_sign else ""
    )
    draw_colour_key(ax, {raises: FOR, "lowers it": AGAINST}, "s")
    return ax


def _plot_score_matrix(ax: Axes | None, result: ExampleComparison, legend: Legend) -> Axes:
    methods, units = result.methods, _leading_units(result, legend, N_UNITS)
    weights = np.array([relative(result.scores[method]) for method in methods])
    strengths = abs(weights[np.array(methods) != "random"]).sum(0)
    # The units' rows share one scale, since they are parts of one whole.
    weights = np.vstack([weights, *relative(np.array([scores for _, _, scores in units]))])
    room = MAX_COLUMNS if ax is None else max(1, min(MAX_COLUMNS, int(size_in_points(ax)[0] // 12)))
    columns = np.sort(np.argsort(-strengths, kind="stable")[:room])
    ax = axes_for(ax, max(6.5, 3 + 0.3 * len(columns)) + bool(units), 1.7 + 0.3 * len(weights))
    stops = [(0, to_rgba(AGAINST)), (0.5, to_rgba(AGAINST, 0)), (0.5, to_rgba(FOR, 0)), (1, to_rgba(FOR))]
    shades = LinearSegmentedColormap.from_list("signed", stops)
    ax.imshow(weights[:, columns], cmap=shades, vmin=-1, vmax=1, aspect="auto", interpolation="nearest")

    words, rows = [shorten(result.features[column], 22) for column in columns], range(len(weights))
    ax.set_xticks(range(len(words)), words, rotation=45, ha="right", rotation_mode="anchor", **LITERAL)
    titles = [TITLES.get(method, method) for method in methods] + [name for name, _, _ in units]
    ax.set_yticks(rows, [shorten(title, 28) for title in titles], **LITERAL)
    if units:
        ax.axhline(len(methods) - 0.5, color=MUTED, lw=0.8)
    right = ax.secondary_yaxis("right")
    notes = [", ".join(_notes(result, method, "flips at ")) for method in methods]
    right.set_yticks(rows, notes + [facts for _, facts, _ in units], **LITERAL)
    note = "Orange raises the target, blue lowers it."
    if len(columns) < len(strengths):
        note = f"The {len(columns)} strongest of {len(strengths)} features. {note}"
    unsigned = [
        method for method in ("saliency", "random") if method in methods and all(result.scores[method] >= 0)
    ]
    if unsigned:
        note += f"\nThere is no sign in {' or '.join(unsigned)}."
    if units:
        note += "\nBelow the line is what reaches the target through each leading concept."
    ax.set_xlabel(note, size=9, color=MUTED)
    for side in (ax, right):
        side.tick_params(length=0, labelsize=9)
        side.spines[:].set_visible(False)
    ax.grid(False)
    return ax


def plot_comparison(
    comparison: Comparison | ExampleComparison,
    example: int = 0,
    *,
    ax: Axes | None = None,
    class_names: ClassNames = None,
) -> Axes:
    """One example's explanations side by side, each scaled to its largest score, with its switching point.

    A picture gets a heat map for each method. Other examples get a row for each method and a column for each feature.
    The leading concepts follow, if ``"concepts"`` is among the methods.

    Args:
        comparison: What ``compare`` returns, or one of its items.
        example: Which of its examples.

    Example:
        >>> ax = plot_comparison(compare(concepts, ["not bad at all"]), class_names=["negative", "positive"])
    """
    results = as_comparison(comparison)
    if not -len(results) <= example < len(results):
        raise IndexError(
            f"There is no example {example}: this comparison has {len(results)}, numbered from 0."
        )
    result = results[example]
    if not result.features:
        return empty_plot(ax, "This example has no features.")
    view, legend = InputView.of(result), Legend.of((), class_names)
    ax = (
        _plot_score_matrix(ax, result, legend)
        if view.picture is None
        else _plot_heat_maps(ax, result, view, legend)
    )
    set_title(ax, f"Explaining {legend.compared_target(result)} = {result.output:.3g}")
    return ax


def plot_deletion_curves(
    comparison: Comparison | ExampleComparison, *, insertion: bool = False, ax: Axes | None = None
) -> Axes:
    """The target as each method's best features are deleted, averaged over the examples. Lower is better.

    Args:
        comparison: What ``compare`` returns, or one of its items.
        insertion: Add the best features to an empty input instead. Higher is then better.

    Example:
        >>> ax = plot_deletion_curves(compare(concepts, texts[:3]))
    """
    results, kind = as_comparison(comparison), "insertion" if insertion else "deletion"
    if not results:
        return empty_plot(ax, "This comparison has no examples.")
    ax, curves, lines = axes_for(ax, 7.5, 4), mean_curves(results, kind), []
    styles = method_styles(curves.by_method)
    for method, (_, colour, width, dashes) in styles.items():
        lines += ax.plot(curves.fractions, curves.by_method[method], color=colour, lw=width, dashes=dashes)
    titles = [shorten(style.title, 24) for style in styles.values()]
    draw_legend(ax, lines, titles, loc="upper left", bbox_to_anchor=(1, 1))
    ax.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    ax.set(xlim=(0, 1), xlabel=f"features {'inserted' if insertion else 'deleted'}, best first")
    ax.set_ylabel("target" if len(results) == 1 else f"target, mean of {len(results)} examples")
    ax.spines[["top", "right"]].set_visible(False)
    set_title(ax, f"{kind.capitalize()} curves: {curves.better} is better")
    return ax
