"""The report as a reader uses it, in Chromium without a network."""

import io

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from netinterp_captum import compare, fit_layers, write_report

PHONE = {"viewport": {"width": 360, "height": 700}}
TITLE = '</title><i>"Mine" & $yours$ 🙂'


@pytest.fixture(scope="module")
def report(topics, comparison, tmp_path_factory):
    table = pd.DataFrame({"unit": [3, 0, 1], "stability": [0.9, 0.2, 0.5], "<i>note": ["<b>x", "", None]})
    names = [topics.units[index].label for index in range(4)]
    path = tmp_path_factory.mktemp("report") / "report.html"
    return write_report(
        topics, path, comparisons=comparison, evaluation=table, class_names=names, title=TITLE
    )


def listed(page):
    return [int(text) for text in page.locator("#list li:visible > a .index").all_text_contents()]


def showing(page, name):
    page.wait_for_selector(f"#{name}")
    return page.locator(".page:visible").count() == 1 and page.url.endswith(f"#{name}")


def colour_of(locator):
    return np.asarray(Image.open(io.BytesIO(locator.screenshot())).convert("RGB"), float)


def test_search_sort_and_open_a_unit(visit, report):
    page = visit(report)
    assert listed(page) == [2, 3, 1, 0]  # By importance: the planted sizes times the planted weights.
    page.select_option("#sort", "size")
    assert listed(page) == [0, 1, 2, 3]
    page.select_option("#sort", "stability")
    assert listed(page) == [3, 1, 0, 2]  # The unit without a value comes last.
    for query, matches in {
        "PEA": [0],
        "ear": [],
        "$x^": [2],
        "\\frac{": [2],
        "שלום": [3],
        "👩": [3],
        "#1": [1],
    }.items():
        page.fill("#search", query)
        assert listed(page) == matches, query
        assert page.locator(".map a:not(.dim)").count() == len(matches)
        assert page.is_visible("#nothing") == (not matches)
    page.click("#list li:visible a")
    assert showing(page, "unit-1")
    page.go_back()
    page.hover('.map a[data-unit="0"]')
    assert "apple / pear / plum" in page.inner_text("#preview")
    page.click('.map a[data-unit="0"]')
    assert showing(page, "unit-0") and not page.is_visible("#preview")


def test_a_word_that_is_only_in_the_examples_is_found_too(visit, report, topics):
    word = next(w for item in topics.units[2].prototypes for w in item.example if w.startswith("word"))
    holders = [u.index for u in topics.units if any(f" {word}" in item.excerpt.text for item in u.prototypes)]
    page = visit(report)
    page.fill("#search", word)
    assert listed(page) == holders


def test_links_and_the_keyboard(visit, report):
    page = visit(report, "#unit-2")
    assert showing(page, "unit-2")
    for keys, name in (("j", "unit-3"), ("k", "unit-2"), ("o", "overview"), ("/ p l u m Enter", "unit-0")):
        for key in keys.split():
            page.keyboard.press(key)
        assert showing(page, name)
    assert page.input_value("#search") == "plum"
    for key in ("/", "Escape"):
        page.keyboard.press(key)
    assert listed(page) == [2, 3, 1, 0]
    assert visit(report, "#unit-99").is_visible("#overview")


def test_users_text_stays_text(visit, report, topics):
    page = visit(report)
    assert TITLE in page.title() and TITLE in page.text_content("h1")
    for unit in topics.units:
        section = page.locator(f"#unit-{unit.index}")
        assert section.locator("h2 .name").text_content() == unit.name
        assert section.locator(".top .excerpt").all_text_contents() == [
            p.excerpt.text for p in unit.prototypes
        ]
        assert section.locator(".top .excerpt b").all_text_contents() == [
            p.excerpt.word for p in unit.prototypes
        ]
        assert set(section.locator(".top .tag").all_text_contents()) == {unit.label}
    assert page.locator("u").count() == 0 and page.locator("script").count() == 1
    assert "word1 $5 <b>bold</b> $x^$" in page.locator("#comparisons .excerpt").all_text_contents()
    assert "<i>note" in page.text_content("#evaluation") and "<b>x" in page.text_content("#evaluation")
    assert page.get_attribute(".comparison:last-of-type .excerpt", "dir") == "rtl"


def test_comparisons_show_switching_points_and_lead_to_units(visit, report, comparison):
    page = visit(report, "#comparisons")
    points = page.locator(".comparison").first.locator("ol.rows").first.locator(".point").all_inner_texts()
    expected = comparison[0].switching_points.values()
    assert [text.strip() for text in points] == ["never" if np.isnan(p) else f"{p:.0%}" for p in expected]
    page.click(".comparison details > summary")
    page.click(".comparison .rows a")
    assert showing(page, f"unit-{comparison[0].units[0].index}")


def test_dark_mode_follows_the_system_and_the_switch(visit, report):
    page = visit(report, color_scheme="dark")
    assert colour_of(page.locator("header")).mean() < 60
    page.click("#theme")
    assert colour_of(page.locator("header")).mean() > 200


def test_a_phone_needs_no_sideways_scrolling(visit, report):
    page = visit(report, **PHONE)
    for name in ("units", "overview", "comparisons", "evaluation", "settings", "units"):
        page.click(f'nav a[href="#{name}"]')
        page.wait_for_selector(f"#{name}")
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, name
    page.click('#list li[data-unit="1"] a')
    assert showing(page, "unit-1") and not page.is_visible("#list")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.click("#unit-1 .words button")
    page.wait_for_selector("#list")
    assert listed(page) == [1]


def test_crops_show_what_the_unit_saw(visit, spots, tmp_path):
    example = spots.units[0].prototypes[0].example
    result = compare(spots, [example], methods=["concepts", "saliency"])
    page = visit(write_report(spots, tmp_path / "spots.html", comparisons=result))
    for part in (
        ".outlined",
        ".here .heat",
        ".tiled > .picture",
    ):  # It opens on outlines, heat maps and crops.
        assert page.locator(f".opening {part}").first.bounding_box()["y"] < 400
    page.click('#list li[data-unit="1"] a')
    for part in (".crop", ".picture i"):
        red, green, _ = np.median(colour_of(page.locator(f"#unit-1 .top {part}").first), (0, 1))
        assert green > (100 if part == ".picture i" else 0) + red
    in_figure = page.locator("#comparisons .explanation .picture").count()
    assert in_figure == 1 + 2 * 6 + 1  # The input, each unit's map and five crops, and the remainder.
    others = page.locator("#comparisons .picture").count() - in_figure
    assert others == 1 + 2 + 3  # Input, methods, units and remainder.


def test_reports_with_no_units_and_with_300(visit, empty, many, tmp_path):
    page = visit(write_report(empty, tmp_path / "empty.html"))
    page.keyboard.press("j")
    page.fill("#search", "a")
    assert "No group of neurons" in page.inner_text("#overview")

    page = visit(write_report(many, tmp_path / "many.html", stability=False))
    assert page.locator("#sort option").all_text_contents() == ["importance", "size"]
    boxes = np.array(
        page.evaluate("[...document.querySelectorAll('.map a')].map(a => [a.offsetLeft, a.offsetTop])")
    )
    apart = abs(boxes[:, None] - boxes).max(2) + 99 * np.eye(300)
    assert apart.min() > 25
    page.click('.map a[data-unit="299"]')
    assert showing(page, "unit-299")


@pytest.fixture(scope="module")
def full_report(topics, tmp_path_factory):
    """Two layers with directions, and labels that are wrong for the topic of markup."""
    examples = list(topics.fitted.recording.feed.examples)
    fits = fit_layers(topics.forward_func, ["embedding", "hidden"], examples, modality=topics.modality)
    names = [unit.label for unit in topics.units]
    labels = [names[0 if index % 4 == 1 else index % 4] for index in range(len(examples))]
    path = tmp_path_factory.mktemp("story") / "report.html"
    chosen = [["word1", "<b>bold</b>", "</script><i>&amp;"]]
    write_report(fits, path, data=examples, labels=labels, examples=chosen, class_names=names)
    return path, fits[1], chosen, names


@pytest.mark.parametrize("screen", [{}, PHONE], ids=["desktop", "phone"])
def test_the_pages_from_recovered_to_errors(visit, full_report, screen):
    path, concepts, chosen, names = full_report
    page = visit(path, **screen)
    assert f"recover {concepts.recovery.recovered:.0%}" in page.inner_text(".recovered")
    opening = page.locator(".opening .confusion")
    assert opening.inner_text() == f"{names[0]} is taken for {names[1]} in 60 of 120 cases."
    assert page.locator(".recovered").bounding_box()["y"] < opening.bounding_box()["y"] < 500
    for link, name in (
        (".questions a >> nth=0", "comparisons"),
        ("text=Circuit", "circuit"),
        ("text=Errors", "errors"),
    ):
        page.click(link)
        assert showing(page, name)
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), name
    (ledger,) = concepts.explain(chosen)
    amounts = [
        float(text.replace("\N{MINUS SIGN}", "-"))
        for text in page.locator(".ledger .number").all_text_contents()
    ]
    # A ledger gives its largest amount to three significant digits, and the others to the same place.
    rounding = 0.5 * 10 ** (np.floor(np.log10(np.abs(amounts).max())) - 2)
    assert amounts[-1] == pytest.approx(ledger.output, abs=rounding)
    assert amounts[-1] == pytest.approx(sum(amounts[:-1]), abs=len(amounts) * rounding)
    assert all(text in page.text_content("#comparisons") for text in ("remainder", "<b>bold</b>"))
    assert page.locator("#comparisons .method").count() == 0  # Other methods run only if they are asked for.
    worst = page.locator(".slice:has(.facts)").first
    assert (
        "100% are wrong" in worst.inner_text() and f"{names[0]}, taken for {names[1]}" in worst.inner_text()
    )
    assert page.locator("u, .slice .excerpt :is(b, i)").count() == 0 and page.locator("script").count() == 1
    worst.locator(".facts a").first.click()
    page.wait_for_selector(".page.unit:visible")
