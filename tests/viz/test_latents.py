"""Latents in the report, the circuit's drawings and the notebook views."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from matplotlib import pyplot
from PIL import Image
from torch import nn

import netinterp_captum as nc
from netinterp_captum.analysis.reporting import latents as summaries
from netinterp_captum.analysis.sharing import page_redactor
from netinterp_captum.explain.ledgers import Ledger
from netinterp_captum.fitting.latents import LatentSequence
from netinterp_captum.units.excerpts import Excerpt, Prototype
from netinterp_captum.viz import pages
from netinterp_captum.viz.examples import Thumbnail, latent_prototypes
from netinterp_captum.viz.legend import Legend
from tests.words import random_texts, word_tokenizer
from tests.zoo import Net

WORDS = [f"{first}{second}" for first in ("ash", "bay", "elm", "fir", "oak", "yew") for second in "bcdfg"]
EXAMPLE = "ashb oakc yewd"
SECRET = "zanzibar"

pytestmark = pytest.mark.filterwarnings("ignore:Some texts are longer")


@pytest.fixture(scope="module")
def worded():
    """Three units with about one latent a word. The model never reads the last word of a text."""

    def run(m, input_ids, attention_mask):
        return m.head((m.hidden(m.embedding(input_ids)) * attention_mask[..., None]).sum(1))

    torch.manual_seed(0)
    hidden = nn.Sequential(nn.Linear(6, 32), nn.Tanh())
    model = Net(run, embedding=nn.Embedding(len(WORDS) + 2, 6), hidden=hidden, head=nn.Linear(32, 2))
    texts = [f"{text} {SECRET}" for text in random_texts(400, WORDS, shortest=4)]
    modality, discovery = nc.Text(word_tokenizer(WORDS), max_length=4), nc.GraphCommunities(3, n_latents=36)
    return nc.LayerConceptGraph(model, "hidden", modality=modality, discovery=discovery).fit(texts)


@pytest.fixture(scope="module")
def report(worded, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LatentSequence, "promotes", lambda *_: pytest.fail("promotes runs the model"))
        return nc.write_report(worded, tmp_path_factory.mktemp("latents") / "report.html", examples=[EXAMPLE])


def test_a_ledgers_line_leads_to_its_latent_and_the_prototypes(worded, report, visit):
    page, entry = visit(report, "#comparisons"), worded.explain([EXAMPLE])[0].entries()[0]
    link = page.locator(".ledger .leader a").first
    assert link.inner_text() == f"Latent {entry.latent} {entry.latent_name}"
    link.click()
    shown = page.wait_for_selector(f"#unit-{entry.unit} #latent-{entry.latent}")
    expected = [prototype.excerpt.word for prototype in worded.latents[entry.latent].prototypes[:3]]
    assert [word.inner_text() for word in shown.query_selector_all(".excerpt b")] == expected


def test_search_finds_a_latent_that_leads_no_unit(worded, report, visit):
    page = visit(report)
    index = int(page.locator("details .latent:has(.name)").last.get_attribute("id").removeprefix("latent-"))
    latent = worded.latents[index]
    for query in (latent.name.split(" / ")[0].upper(), f"latent {index}"):
        page.fill("#search", query)
        assert page.is_visible(f'#list li[data-unit="{latent.unit}"] .matches a[href="#latent-{index}"]')
    page.keyboard.press("Enter")
    assert page.wait_for_selector(f"#latent-{index} h4").inner_text() == f"Latent {index} {latent.name}"
    peaks = [best.excerpt.word for best in latent.prototypes[:3]]
    assert page.locator(f"#latent-{index} .excerpt b").all_inner_texts() == peaks
    page.fill("#search", "")  # The unit that is shown then opens into all its latents, and no other does.
    page.click("#list .matches button")
    links = {link.get_attribute("href") for link in page.locator("#list .matches a").all()}
    assert links == {f"#latent-{other}" for other in summaries.leading_latents(worded.fitted)[latent.unit]}
    page.keyboard.press("o")
    page.wait_for_selector("#list .matches", state="detached")


def test_pages_hold_only_what_the_model_read(worded, report, tmp_path):
    assert all(SECRET in best.excerpt.text for latent in worded.latents for best in latent.prototypes)
    by_units = worded.refit(nc.GraphCommunities(3, n_latents=0))
    circuits = [
        nc.write_circuit(nc.trace([fit], EXAMPLE), tmp_path / str(id(fit))) for fit in (worded, by_units)
    ]
    for path in (report, *circuits):
        page = path.read_text("utf-8")
        assert 'class="excerpt peaked"' in page and SECRET not in page


def test_the_trust_page_gives_the_held_out_figures(worded, report, tmp_path):
    page, recovery = report.read_text("utf-8"), worded.recovery
    assert f"{recovery.agreement:.0%} of the predictions stay the same" in page
    assert f"{recovery.active:.1f} latents are active" in page
    assert f"on {recovery.n_examples} held-out examples" in page and "flatters" not in page
    old = replace(recovery, is_held_out=False, agreement=np.nan)
    older = worded._holding(replace(worded.fitted, recovery=old))
    page = nc.write_report(older, tmp_path / "old", effects=False, stability=False).read_text("utf-8")
    assert "flatters" in page and "stay the same" not in page


def test_a_ledger_that_is_mostly_remainder_says_so(worded, report, tmp_path, monkeypatch):
    assert 'class="caution"' not in report.read_text("utf-8")
    monkeypatch.setattr(Ledger, "is_mostly_remainder", True)
    page = nc.write_report(worded, tmp_path / "page", examples=[EXAMPLE], stability=False).read_text("utf-8")
    assert page.index("This output is mostly remainder") < page.index('<ol class="ledger')


def test_a_page_lists_a_bounded_number_of_latents(worded, monkeypatch):
    monkeypatch.setattr(summaries, "MAX_LEADING", 3)
    monkeypatch.setattr(summaries, "MAX_LISTED", 9)
    monkeypatch.setattr(summaries, "MAX_PROTOTYPES", 20)
    weakest = max(summaries.leading_latents(worded.fitted), key=len)[-1]
    by_unit = summaries.latents_by_unit(worded.fitted, {weakest}, page_redactor(worded))
    listed = {latent.index: len(latent.prototypes) for some in by_unit for latent in some}
    assert sorted(listed.values()) == [2] * 6 + [3] * 4 and listed[weakest] == 3


def test_circuits_and_notebook_views_name_latents(worded):
    circuit = nc.trace([worded], EXAMPLE)
    node = circuit.nodes.loc[circuit.nodes.dropna(subset="latent").effect.abs().idxmax()]
    latent = worded.latents[node.latent]
    drawn = [text.get_text() for text in nc.viz.plot_circuit(circuit).texts]
    pyplot.close("all")
    assert any(text.startswith(latent.name.split(" / ")[0]) for text in drawn)
    for view in (circuit._repr_html_(), latent._repr_html_()):
        assert f"Latent {latent.index} {latent.name}" in re.sub("<.*?>", "", view)
    assert latent._repr_html_().count('class="excerpt peaked"') == len(latent.prototypes)
    assert worded._repr_html_().count("Leading latents") == 3


@pytest.mark.parametrize("left", [0, 200, 380])
def test_a_close_up_is_small_and_holds_the_peak(left):
    picture, box = Image.new("RGB", (400, 140)), (left, 120, left + 20, 140)
    picture.paste("red", box)
    prototype = Prototype(0, 1.0, picture, excerpt=Excerpt(box=box, kind="picture"))
    shown = latent_prototypes([prototype], "")[0][1].image
    assert shown.size == (80, 80)
    assert (np.asarray(shown)[..., 0] / 255).mean() == pytest.approx((20 / 60) ** 2, abs=0.01)


def test_a_close_up_reuses_the_picture_that_the_page_holds():
    """The page has the middle 200 by 200 pixels, at half their size."""
    thumbnail = Thumbnail((400, 200), (100, 0, 300, 200), Image.new("RGB", (100, 100)))
    prototype = Prototype(7, 1.0, excerpt=Excerpt(kind="picture", area=(150, 100, 250, 200)))
    shown = latent_prototypes([prototype], "", cache={7: thumbnail})[0][1]
    assert shown.image is thumbnail.image and shown.crop == (0.25, 0.5, 0.75, 1)


def test_a_pages_pictures_shrink_to_their_budget(monkeypatch):
    noise = np.random.default_rng(0).integers(0, 256, (12, 160, 160, 3), np.uint8)
    images = {str(number): Image.fromarray(levels) for number, levels in enumerate(noise)}
    whole = sum(map(len, map(pages.data_url, images.values())))
    monkeypatch.setattr(pages, "N_SAMPLED", 2)
    monkeypatch.setattr(pages, "MAX_IMAGE_BYTES", whole // 2)
    assert whole / 4 < sum(map(len, pages.data_urls(images).values())) < 0.52 * whole


def test_a_latent_named_after_classes_takes_the_pages_names():
    legend = Legend({0: "cat", 1: "dog"}, {}, {0: "n01"})
    names = map(legend.latent_name, ["mostly on n01 / class 1", "mostly on 1", "n01 / 1"])
    assert list(names) == ["mostly on cat / dog", "mostly on dog", "n01 / 1"]
