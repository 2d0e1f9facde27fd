"""A continuation's figure, notebook view and page show its table, and keep its text as text."""

import html
import re
from dataclasses import replace

import numpy as np
import pytest

from netinterp_captum import Continuation, write_report
from netinterp_captum.viz import plot_continuation
from tests.explain.test_sequences import causal  # noqa: F401

# ruff: noqa: F811


@pytest.fixture(scope="module")
def why(causal):
    return causal[1].explain(["we flew homeward by"], Continuation(" train to rome"))[0]


def test_the_figure_has_a_row_for_each_word_and_scales_each_column(why):
    ax = plot_continuation(why)
    assert [label.get_text() for label in ax.get_yticklabels()] == why.words
    np.testing.assert_allclose(ax.images[0].get_array(), why.scores / abs(why.scores).max(0))


def test_a_long_prompt_keeps_its_strongest_words_in_their_order(why):
    strengths = np.random.default_rng(0).permutation(100)
    long = replace(why, words=list(map(str, strengths)), scores=np.outer(strengths, [1, -1, 1]))
    ax = plot_continuation(long)
    assert [int(label.get_text()) for label in ax.get_yticklabels()] == [x for x in strengths if x >= 40]
    assert "60 strongest of 100" in ax.get_xlabel()


def test_the_notebook_view_keeps_text_as_text(why):
    view = replace(
        why, prompt="<i>p", words=["<i>w", *why.words[1:]], tokens=["<i>t", "\n", "$"]
    )._repr_html_()
    assert "<i>" not in view and all(f"&lt;i&gt;{letter}" in view for letter in "pwt")
    assert view.count("<mark") == why.scores.size


def test_the_report_has_the_table_and_each_tokens_ledger(causal, why, tmp_path):
    path, target = tmp_path / "report.html", Continuation(" train to rome")
    report = write_report(causal[1], path, examples=[why.example], target=target, effects=False).read_text(
        "utf-8"
    )
    page = report.split('id="generation"')[1].split('class="page"')[0]
    assert page.count('<ol class="ledger') == 3 and "homeward" in page
    with pytest.raises(ValueError, match="examples="):
        write_report(causal[1], path, target=target)


def test_a_language_models_report_opens_on_what_it_writes(causal, tmp_path):
    page = write_report(causal[1], tmp_path / "report.html", stability=False).read_text("utf-8")
    opening = page.split('class="opening"')[1].split("</section>")[0]
    prompt, written = re.search(r'class="written" dir="auto">(.*) <b>(.*)</b>', opening).groups()
    (expected,) = causal[1].explain([prompt], Continuation(max_new_tokens=6))
    assert html.unescape(written) == expected.text.strip() and opening.count("<mark") == expected.scores.size
