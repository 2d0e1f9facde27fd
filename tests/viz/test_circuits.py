"""A circuit's figure, notebook view and page."""

import itertools

import pytest
from matplotlib import pyplot

from netinterp_captum import trace, write_circuit
from netinterp_captum.viz import plot_circuit
from netinterp_captum.viz.circuit_diagram import NARROW, WIDE, illustrated_nodes, lay_out_circuit
from tests.circuits.planted import BY_NEURONS, EDGES, EXAMPLE, planted_fits

HOSTILE = ["<b>bold</b>", "</script><i>&amp;", "$x^$", "$5", "word1"]


@pytest.fixture(scope="module")
def planted():
    return trace(planted_fits(BY_NEURONS), EXAMPLE)


@pytest.fixture(scope="module")
def hostile(topics):
    return trace([topics], HOSTILE)


@pytest.mark.parametrize("width", [WIDE, NARROW])
def test_every_planted_edge_is_an_arrow_that_crosses_no_box(planted, width):
    diagram = lay_out_circuit(planted, illustrated_nodes(planted), width)
    names = planted.nodes["name"].where(planted.nodes.kind != "output", "output")

    def box_at(x, y):
        return [b.label for b in diagram.boxes if b.x <= x <= b.x + b.width and b.y <= y <= b.y + b.height]

    ends = [box_at(*arrow.points[0]) + box_at(*arrow.head[-1]) for arrow in diagram.arrows]
    assert {(names[source], names[target]) for source, target in ends} == EDGES
    for arrow, joined in zip(diagram.arrows, ends, strict=True):
        assert all(set(box_at(*point)) <= set(joined) for point in arrow.points)
    for one, other in itertools.combinations(diagram.boxes, 2):
        assert one.y != other.y or one.x + one.width < other.x
    assert all(0 <= box.x <= width - box.width for box in diagram.boxes)


@pytest.mark.filterwarnings("ignore:Glyph")
def test_the_figure_takes_names_literally(hostile, planted):
    ax = plot_circuit(hostile)
    ax.figure.canvas.draw()
    assert "$x^$" in [text.get_text() for text in ax.texts]
    assert "+8.00" in " ".join(text.get_text() for text in plot_circuit(planted, per_layer=1).texts)
    pyplot.close("all")
    with pytest.raises(TypeError, match="trace"):
        plot_circuit(planted.nodes)


def test_pictures_show_regions_and_prototypes(spots):
    circuit = trace([spots], spots.units[0].prototypes[0].example, max_nodes=3)
    diagram = lay_out_circuit(circuit, illustrated_nodes(circuit))
    boxes = {circuit.nodes.kind[box.label]: box for box in reversed(diagram.boxes)}
    assert len(boxes["input"].images) == 1 and len(boxes["unit"].images) == 3
    assert circuit._repr_html_().count("<image") >= 8 and len(plot_circuit(circuit).images) >= 4
    pyplot.close("all")


def test_the_notebook_view_has_no_script_and_no_users_markup(hostile):
    view = hostile._repr_html_()
    assert "tex2jax_ignore mathjax_ignore" in view and "&lt;b&gt;bold" in view
    assert not any(markup in view for markup in ("<script", "</script", "<b>bold", "<html"))


@pytest.mark.parametrize(("width", "shown"), [(1100, "wide"), (360, "narrow")])
def test_the_page_fits_its_window_offline(hostile, visit, tmp_path, width, shown):
    page = visit(write_circuit(hostile, tmp_path / "circuit.html"), viewport={"width": width, "height": 800})
    assert page.locator(".diagram:visible").get_attribute("class") == f"diagram {shown}"
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert "<b>bold</b>" in page.inner_text("h2")
    assert page.locator(".entry").count() == (hostile.nodes.kind == "unit").sum()
