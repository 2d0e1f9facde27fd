"""Notebook views, through IPython's own formatter."""

import re

import numpy as np
from IPython.core.formatters import DisplayFormatter

from netinterp_captum import SVD, LayerConceptGraph, diagnose, find_units


def test_results_show_as_html_with_their_text_intact(topics, comparison, visit, tmp_path):
    results = (topics, topics.units, topics.units[1], comparison, comparison[0])
    bundles = [DisplayFormatter().format(result)[0] for result in results]
    assert all(len(bundle["text/plain"]) < 2000 for bundle in bundles)
    path = tmp_path / "notebook.html"
    path.write_text(
        "<meta charset=utf-8><p>Host</p>" + "".join(item["text/html"] for item in bundles), "utf-8"
    )
    page = visit(path)
    views = page.locator(".netinterp").all_text_contents()
    assert len(views) == 5 and all("<b>bold</b>" in view for view in views)
    assert page.locator("script, u, a").count() == 0
    assert (
        page.evaluate("getComputedStyle(document.querySelector('p')).marginTop") == "16px"
    )  # No style leaks.


def test_a_diagnosis_shows_its_confusions_as_text(topics):
    examples = [[word, "word1", f"word{index}"] for index in range(40) for word in ("apple", "<b>bold</b>")]
    view = diagnose(topics, examples, [0] * 80, class_names=["<u>a", "b", "c", "d"])._repr_html_()
    assert "&lt;u&gt;a is taken for b in 40 of 80 cases" in re.sub("<.*?>", "", view)
    assert "&lt;b&gt;bold" in view and "<u>" not in view and "<a " not in view


def test_views_of_little_or_much(network, empty, many, spots):
    assert set(DisplayFormatter().format(LayerConceptGraph(network[0], "1"))[0]) == {"text/plain"}
    assert "0 concept units" in empty._repr_html_()
    assert "These are the 100 largest" in many._repr_html_()
    bare = find_units(np.random.default_rng(0).normal(size=(50, 6)), SVD(2))
    assert "2 concept units" in bare._repr_html_() and "Unit 1" in bare[1]._repr_html_()
    assert "data:image/webp" in spots.units[0]._repr_html_()
