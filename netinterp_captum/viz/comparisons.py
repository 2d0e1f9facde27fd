"""Plots of a comparison of explanation methods."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, to_rgba
from matplotlib.ticker import PercentFormatter

from ..analysis.results import Comparison, ExampleComparison
from ..evaluation.faithfulness import DEGENERATE
from .canvas import LITERAL, MUTED, axes_for, draw_word, extent, notice, titled
from .explanations import Backdrop, Pen, mean_curves, pens, relative, results_of, switching_text
from .labels import AGAINST, FOR, ClassNames, Legend, shorten
from .pictures import Picture
from .sheets import composite

MAX_COLUMNS = 40


def _notes(result: ExampleComparison, method: str, flips: str) -> list[str]:
    """When the decision flips, unless there is no ranking, and the first reason for doubt."""
    flag = result.flags.get(method)
    return (
        [flips]
        if flag is None
        else [flag]
        if flag in DEGENERATE
        else [flips, shorten(flag.split(";")[0], 28)]
    )


def _side_by_side(ax: Axes | None, result: ExampleComparison, backdrop: Backdrop, methods: list[Pen]) -> Axes:
    n = len(methods) + 1
    ax = axes_for(ax, max(4.5, 1.6 * n), 2.5)
    size = min(9, extent(ax)[0] / n / 11.5)
    assert backdrop.original is not None
    ax.imshow(composite(backdrop.original), extent=(0, 0.96, 0.96, 0))
    draw_word(ax, ("input", 0), (0, 1.1), 0, fontsize=size)
    for x, pen in enumerate(methods, 1):
        picture = backdrop.draw(result.scores[pen.method])
        assert isinstance(picture, Picture)
        ax.imshow(composite(picture), extent=(x, x + 0.96, 0.96, 0))
        flips = switching_text(result.switching_points[pen.method])
        note = "never flips" if flips == "never" else f"flips at {flips}"
        draw_word(ax, (shorten(pen.title, 20), 0), (x, 1.1), 0, fontsize=size)
        for line, text in enumerate(_notes(result, pen.method, note)):
            draw_word(ax, (shorten(text, 22), 0), (x, 1.23 + 0.13 * line), 0, fontsize=size, color=MUTED)
    ax.set(xlim=(0, n), ylim=(1.41, 0))
    ax.set_axis_off()
    return ax


def _matrix(ax: Axes | None, result: ExampleComparison, methods: list[Pen]) -> Axes:
    weights = np.array([relative(result.scores[pen.method]) for pen in methods])
    informed = [row for row, pen in zip(weights, methods, strict=True) if pen.method != "random"] or weights
    strength = abs(np.array(informed)).mean(0)
    room = MAX_COLUMNS if ax is None else max(1, min(MAX_COLUMNS, int(extent(ax)[0] // 12)))
    columns = np.sort(np.argsort(-strength, kind="stable")[:room])
    ax = axes_for(ax, max(6.5, 3 + 0.3 * len(columns)), 1.7 + 0.3 * len(methods))
    ends = [to_rgba(AGAINST), to_rgba(AGAINST, 0), to_rgba(FOR, 0), to_rgba(FOR)]
    shades = LinearSegmentedColormap.from_list("signed", list(zip((0, 0.5, 0.5, 1), ends, strict=True)))
    ax.imshow(weights[:, columns], cmap=shades, vmin=-1, vmax=1, aspect="auto", interpolation="nearest")
    words = [shorten(result.features[column], 22) for column in columns]
    ax.set_xticks(
        range(len(words)), words, rotation=45, ha="right", rotation_mode="anchor", fontsize=9, **LITERAL
    )
    ax.set_yticks(range(len(methods)), [shorten(pen.title, 24) for pen in methods], fontsize=9, **LITERAL)
    notes = [
        ", ".join(_notes(result, pen.method, switching_text(result.switching_points[pen.method])))
        for pen in methods
    ]
    right = ax.secondary_yaxis("right")
    right.set_yticks(range(len(methods)), notes, fontsize=9, **LITERAL)
    right.set_ylabel("deleted until it flips", fontsize=9, color=MUTED)
    part = (
        f"The {len(columns)} strongest of {len(strength)} features. " if len(columns) < len(strength) else ""
    )
    unsigned = [
        name for name in ("saliency", "random") if name in result.scores and all(result.scores[name] >= 0)
    ]
    caveat = f"\nThere is no sign in {' or '.join(unsigned)}." if unsigned else ""
    ax.set_xlabel(f"{part}Orange raises the target, blue lowers it.{caveat}", fontsize=9, color=MUTED)
    for each in (ax, right):
        each.tick_params(length=0)
        each.spines[:].set_visible(False)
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

    Pictures get a heat map a method. Other examples get a row a method and a column a feature.

    Args:
        comparison: What ``compare`` returns, or one of its items.
        example: Which of its examples.

    Example:
        >>> ax = plot_comparison(compare(concepts, ["not bad at all"]), class_names=["negative", "positive"])
    """
    results = results_of(comparison)
    if not -len(results) <= example < len(results):
        raise IndexError(
            f"There is no example {example}: this comparison has {len(results)}, numbered from 0."
        )
    result = results[example]
    if not result.features:
        return notice(ax, "This example has no features.")
    backdrop, methods = Backdrop.of(result), pens(result.methods)
    ax = (
        _matrix(ax, result, methods)
        if backdrop.image is None
        else _side_by_side(ax, result, backdrop, methods)
    )
    titled(ax, f"Explaining {Legend.of((), class_names).target_name(result)} = {result.output:.3g}")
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
    results = results_of(comparison)
    if not results:
        return notice(ax, "This comparison has no examples.")
    ax = axes_for(ax, 7.5, 4)
    fractions, curves = mean_curves(results, "insertion" if insertion else "deletion")
    methods, lines = pens(list(curves)), []
    for pen in methods:
        thickness = 2.6 if pen.method == "concepts" else 1.6
        lines += ax.plot(fractions, curves[pen.method], color=pen.colour, lw=thickness, dashes=pen.dashes)
    legend = ax.legend(
        lines, ["-"] * len(lines), frameon=False, fontsize=9, loc="upper left", bbox_to_anchor=(1, 1)
    )
    for text, pen in zip(legend.get_texts(), methods, strict=True):
        text.update({"text": shorten(pen.title, 24), **LITERAL})
    ax.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    ax.set(xlim=(0, 1), xlabel=f"features {'inserted' if insertion else 'deleted'}, best first")
    ax.set_ylabel("target" if len(results) == 1 else f"target, mean of {len(results)} examples")
    ax.spines[["top", "right"]].set_visible(False)
    higher = insertion == (len(results) > 1 or results[0].direction > 0)
    titled(
        ax, f"{'Insertion' if insertion else 'Deletion'} curves: {'higher' if higher else 'lower'} is better"
    )
    return ax
