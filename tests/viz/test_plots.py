"""The plots, read back from their artists."""

import io
import warnings

import matplotlib as mpl
import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure
from matplotlib.text import Text

from netinterp_captum import SVD, GraphCommunities, find_units
from netinterp_captum.viz import (
    plot_adjacency,
    plot_comparison,
    plot_deletion_curves,
    plot_graph,
    plot_labels,
    plot_prototypes,
)
from netinterp_captum.viz.unit_map import lay_out_units

OF_UNITS = (plot_adjacency, plot_graph, plot_labels, plot_prototypes)


@pytest.fixture(autouse=True)
def _quiet():
    pyplot.close("all")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently")  # The default font has no emoji.
        yield
    pyplot.close("all")


def drawn_text(ax):
    ax.figure.savefig(io.BytesIO(), format="png", dpi=30)
    return [text for text in ax.figure.findobj(Text) if text.get_visible() and text.get_text()]


@pytest.mark.parametrize("plot", [*OF_UNITS, plot_comparison, plot_deletion_curves])
def test_plots_use_the_given_axes_and_take_text_literally(plot, topics, comparison):
    before, ax = dict(mpl.rcParams), Figure(figsize=(9, 7)).subplots()
    assert plot(topics if plot in OF_UNITS else comparison, ax=ax) is ax
    texts = drawn_text(ax)  # As mathematics, "$x^$" would raise here.
    assert pyplot.get_fignums() == [] and dict(mpl.rcParams) == before
    dollars = [text for text in texts if "$" in text.get_text()]
    assert not any(text.get_parse_math() for text in dollars)
    assert plot is plot_deletion_curves or any("$x^$" in text.get_text() for text in dollars)


def test_adjacency_is_the_graph_ordered_by_unit(concepts):
    ax = plot_adjacency(concepts)
    order = np.argsort(np.where(concepts.units.membership < 0, 999, concepts.units.membership), kind="stable")
    np.testing.assert_allclose(ax.images[0].get_array(), concepts.graph.adjacency.toarray()[order][:, order])
    assert [block.get_width() for block in ax.patches] == [len(unit.neurons) for unit in concepts.units]


def test_label_bars_have_the_shares_and_the_legend_keeps_every_name(concepts, topics):
    ax = plot_labels(concepts)
    first_bars = [np.ptp(bars.get_paths()[0].vertices[:, 0]) for bars in ax.collections]
    numbers = [int(label.get_text().split()[-1]) for label in ax.get_yticklabels()]
    assert first_bars == pytest.approx([concepts.units[number].purity for number in numbers])
    names = {text.get_text() for text in plot_labels(topics.units).get_legend().get_texts()}
    assert names == {unit.label for unit in topics.units}


def test_the_map_puts_neighbours_close():
    draw = np.random.default_rng(0)
    factors = draw.normal(size=(4000, 40))
    chain = (factors + 0.6 * np.roll(factors, 1, 1))[:, draw.permutation(40)]

    activations = chain.repeat(4, 1) + 0.5 * draw.normal(size=(4000, 160))
    layout = lay_out_units(find_units(activations, GraphCommunities.paper(n_units=40)), 1)
    distances = np.linalg.norm(layout.points[:, None] - layout.points, axis=2)
    assert np.mean([distances[one, other] for one, other in layout.edges]) < 0.45 * distances.mean()


@pytest.mark.parametrize("plot", [plot_adjacency, plot_graph])
def test_names_do_not_collide_among_300_units(plot, many):
    names = {index: f"name{index} / other" for index in range(300)}
    ax = plot(many.units.renamed(names))
    ax.figure.draw_without_rendering()
    boxes = [
        text.get_window_extent() for text in (*ax.texts, *ax.get_yticklabels()) if "name" in text.get_text()
    ]
    assert len(boxes) >= (300 if plot is plot_graph else 25)
    assert all(box.count_overlaps(boxes) == 1 for box in boxes)


def test_prototypes_have_their_peaks_highlighted(topics, spots):
    marked = {text.get_text(): text.get_bbox_patch() for text in drawn_text(plot_prototypes(topics, 0, k=1))}
    best = topics.units[0].prototypes[0]
    assert marked[best.excerpt.word].get_facecolor()[3] > 0.8
    assert [box for text, box in marked.items() if best.example[1] in text.split()] == [None]
    ax = plot_prototypes(spots, k=3, crop=True)
    leading_colours = [np.argmax(image.get_array().mean((0, 1))[:2]) for image in ax.images]
    assert leading_colours == [0, 0, 0, 1, 1, 1]


def test_comparison_plots_hold_the_results(comparison):
    result = comparison[0]
    expected = [scores / abs(scores).max() for scores in result.scores.values()]
    by_unit = np.array([unit.scores for unit in result.units[:3]])
    expected += list(by_unit / abs(by_unit).max())
    np.testing.assert_allclose(plot_comparison(comparison).images[0].get_array(), expected)
    for kind in ("deletion", "insertion"):
        lines = plot_deletion_curves(result, insertion=kind == "insertion").lines
        np.testing.assert_allclose([line.get_ydata() for line in lines], list(getattr(result, kind).values()))
    mean = plot_deletion_curves(comparison).lines[0].get_ydata()
    assert mean[0] == pytest.approx(np.mean([item.output for item in comparison]))


def test_a_comparisons_title_names_both_classes_of_a_margin(comparison):
    title = plot_comparison(comparison, class_names=["fruit", "markup", "money", "other"]).get_title("left")
    assert title.startswith("Explaining money over markup = ")


def test_a_fit_without_units_says_so(empty):
    for plot in OF_UNITS:
        assert any(
            "no " in text.get_text() or "0 units" in text.get_text() for text in drawn_text(plot(empty))
        )


def test_mistakes_are_named(many, comparison):
    mistakes = [
        (lambda: plot_labels(many), ValueError, "Pass labels to fit"),
        (lambda: plot_prototypes(many, range(300)), ValueError, "holds 60 units"),
        (lambda: plot_prototypes(many, 300), IndexError, "no unit 300"),
        (lambda: plot_prototypes(many, k=0), ValueError, "at least 1"),
        (lambda: plot_graph(many.graph), TypeError, "or its .units"),
        (lambda: plot_adjacency(find_units(np.eye(9), SVD(2))), ValueError, "no graph"),
        (lambda: plot_comparison(comparison, 2), IndexError, "no example 2"),
        (lambda: plot_deletion_curves(many), TypeError, "what compare"),
    ]
    for call, kind, message in mistakes:
        with pytest.raises(kind, match=message):
            call()
    assert pyplot.get_fignums() == []
