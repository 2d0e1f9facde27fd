"""The figures of a ledger and of a class show planted concepts where they were planted."""

import dataclasses
import io
import pathlib
import pickle
import warnings

import numpy as np
import pytest
import torch
from matplotlib import pyplot
from matplotlib.colors import to_hex
from matplotlib.path import Path
from PIL import Image
from torch import nn

import netinterp_captum as nc
from netinterp_captum.viz import plot_class_importance, plot_comparison, plot_explanation
from netinterp_captum.viz.explanation_view import ExplanationView
from netinterp_captum.viz.legend import Legend
from netinterp_captum.viz.pictures import image_of
from netinterp_captum.viz.style import AGAINST, FOR
from tests.released.problems import PROBLEMS

RELEASED = pathlib.Path(__file__).parents[1] / "released"
NAMES = {0: "robin", 1: "finch", 2: "jay"}
CELL, OFFSET = 16, 32  # The model sees the middle 128 of 192 pixels, in cells of 16.


@pytest.fixture(autouse=True)
def _quiet():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently")  # The default font has no emoji.
        yield
    pyplot.close("all")


class Colours(nn.Module):
    """Red speaks for class 0, green for 1 and blue for 2. As tokens, the cells follow a class token."""

    config = type("Config", (), {"id2label": NAMES})

    def __init__(self, as_tokens):
        super().__init__()
        self.as_tokens, self.cells, self.layer = (
            as_tokens,
            nn.Conv2d(3, 12, CELL, CELL, bias=False),
            nn.Identity(),
        )
        self.mixing = torch.eye(3).repeat_interleave(4, 0)
        self.cells.weight.data = self.mixing[..., None, None].repeat(1, 1, CELL, CELL) / CELL**2

    def forward(self, pixels):
        cells = self.cells(pixels)
        if self.as_tokens:
            return self.layer(nn.functional.pad(cells.flatten(2), (1, 0)).mT).sum(1) @ self.mixing
        return self.layer(cells).sum((2, 3)) @ self.mixing


def picture_of(*blocks, level=250):
    """Each block is a channel, a row and a column of cells, and a side in cells."""
    pixels = np.zeros((128, 192, 3), np.uint8)
    for channel, row, column, side in blocks:
        left = OFFSET + CELL * column
        pixels[CELL * row : CELL * (row + side), left : left + CELL * side, channel] = level
    return Image.fromarray(pixels)


def preprocess(picture):
    return torch.tensor(np.array(picture.crop((OFFSET, 0, OFFSET + 128, 128)))).permute(2, 0, 1) / 255


def training_pictures():
    """Red blocks have a side of three cells, and the others of one."""
    places = np.random.default_rng(0).integers(0, 6, (90, 2))
    return [picture_of((i % 3, *places[i], 1 if i % 3 else 3), level=160 + i) for i in range(90)]


def fit(as_tokens=False, labels=(0, 1, 2) * 30):
    concepts = nc.LayerConceptGraph(Colours(as_tokens), "layer", modality=nc.Images(preprocess))
    return concepts.fit(training_pictures(), list(labels))


@pytest.fixture(scope="module", params=[False, True], ids=["cells", "tokens"])
def birds(request):
    return fit(request.param)


@pytest.fixture(scope="module")
def why(birds):
    return birds.explain([picture_of((0, 0, 0, 2), (1, 6, 7, 1))], nc.Versus("robin", "finch"))[0]


def texts_of(figure):
    figure.savefig(io.BytesIO(), format="png", dpi=20)
    return [text.get_text() for ax in figure.axes for text in ax.texts]


def colour_of(picture):
    return int(np.asarray(picture.image).mean((0, 1)).argmax())


def test_places_are_words_and_their_boxes_are_in_the_data(why):
    red, green = (row for _, row in why.to_dataframe()[:2].iterrows())
    assert (red["where"], green["where"]) == ("upper left", "lower right") and "upper left" in repr(why)
    assert green["box"] == pytest.approx((OFFSET + 112, 96, OFFSET + 128, 112), abs=1)


def test_maps_outlines_and_crops_show_each_concept(why):
    view = ExplanationView(why, Legend())
    red, green = view.rows[:2]
    assert (red.share, green.share) == pytest.approx((16 * 250 / 255, -4 * 250 / 255), rel=0.05)
    assert sum(row.share for row in view.rows) + why.base == pytest.approx(why.output, abs=1e-3)
    for row, channel, cells in [(red, 0, [[0, 0], [0, 1], [1, 0], [1, 1]]), (green, 1, [[6, 7]])]:
        assert np.argwhere(np.asarray(row.here.heat_map)[..., 3] > 100).tolist() == cells
        assert [colour_of(crop) for crop in row.prototypes] == [channel] * 5
    centres = [(1 / 8, 1 / 8), (7.5 / 8, 6.5 / 8), (0.5, 0.5)]
    inside = [Path(outline.points).contains_points(centres).tolist() for outline in view.picture.outlines[:2]]
    assert inside == [[True, False, False], [False, True, False]]


def test_the_figure_says_what_is_explained_and_its_bars_are_the_shares(why):
    figure = plot_explanation(why, k=2)
    texts = texts_of(figure)
    assert {"Why robin over finch?", "for robin", "for finch", "Remainder"} <= set(texts)
    red, green = [bar for bar in figure.axes[0].patches if bar.get_height() == pytest.approx(0.12)][:2]
    assert red.get_width() / green.get_width() == pytest.approx(-4, rel=0.05)
    assert (to_hex(red.get_facecolor()), to_hex(green.get_facecolor())) == (FOR, AGAINST)


def test_a_crop_holds_the_whole_area_over_which_the_latent_responds(birds, why, tmp_path):
    birds.save(tmp_path / "fit")
    loaded = nc.LayerConceptGraph.load(tmp_path / "fit", birds.forward_func, modality=nc.Images(preprocess))
    for concepts in (birds, loaded):
        sides = []
        for latent in (why.latent_shares.idxmax(), why.latent_shares.idxmin()):
            for best in concepts.latents[latent].prototypes:
                image = image_of(best.example)
                assert np.count_nonzero(image.crop(best.excerpt.area)) == np.count_nonzero(image) > 0
            sides.append(best.excerpt.area[2] - best.excerpt.area[0])
        assert 48 < sides[0] < 96 and sides[1] < 64
        assert "100% robin" in repr(concepts.units)


def test_a_pickled_ledger_draws_the_same_and_holds_no_model(why):
    assert texts_of(plot_explanation(pickle.loads(pickle.dumps(why)))) == texts_of(plot_explanation(why))
    assert b"Colours" not in pickle.dumps(why)


def test_labels_that_are_not_the_models_classes_do_not_take_its_names():
    concepts = fit(labels=(1, 2, 0) * 30)
    for unit in concepts.units:
        colour = np.asarray(unit.prototypes[0].example).mean((0, 1)).argmax()
        assert unit.name == NAMES[colour] and f"100% {(colour + 1) % 3}" in repr(unit)
        assert Legend.of(concepts).label_phrase(unit.label) == f"label {(colour + 1) % 3}"


def test_a_concept_of_every_class_is_called_shared():
    """Each picture has a blue block, and a larger red or green one that decides its class."""
    places = np.random.default_rng(0).integers(0, 3, (60, 4))
    pictures = [
        picture_of((i % 2, *places[i, :2], 3), (2, *places[i, 2:] + 5, 1), level=190 + i) for i in range(60)
    ]
    concepts = nc.LayerConceptGraph(Colours(False), "layer", modality=nc.Images(preprocess)).fit(pictures)
    assert sorted(unit.name for unit in concepts.units) == ["finch", "robin", "shared across classes"]


def fit_with_blue_everywhere(as_tokens):
    """The blue block is in every picture and never wins, but it speaks for the jay."""
    places = np.random.default_rng(0).integers(0, 3, (60, 4))
    pictures = [
        picture_of((i % 2, *places[i, :2], 3), (2, *places[i, 2:] + 5, 1), level=190 + i) for i in range(60)
    ]
    discovery = nc.GraphCommunities.paper(partition="components", min_penalty=0.5)
    concepts = nc.LayerConceptGraph(
        Colours(as_tokens), "layer", modality=nc.Images(preprocess), discovery=discovery
    )
    return concepts.fit(pictures), pictures


@pytest.mark.parametrize("as_tokens", [False, True], ids=["cells", "tokens"])
def test_a_shared_latent_is_shown_with_the_class_that_it_raises(as_tokens):
    concepts, pictures = fit_with_blue_everywhere(as_tokens)
    (why,) = concepts.explain(pictures[:1], nc.Versus("robin", "jay"))
    assert {why.latent_caption(latent) for latent in why.named_latents()} == {
        "mostly on robin",
        "shared across classes; raises jay",
    }
    assert "raises jay" in repr(why)
    assert " ".join(texts_of(plot_explanation(why, k=10, of="latents"))).count("raises jay") == 4
    assert Legend({2: "jay"}).concept_name("shared across classes; raises class 2").endswith("raises jay")


def test_a_class_that_the_picture_cannot_have_names_no_latent(monkeypatch):
    monkeypatch.setattr("netinterp_captum.explain.raised_classes.N_PLAUSIBLE", 1)
    concepts, pictures = fit_with_blue_everywhere(as_tokens=False)
    (why,) = concepts.explain(pictures[:1], nc.Versus("robin", "jay"))
    assert "shared across classes" in repr(why) and "raises" not in repr(why)


def test_a_latent_of_a_few_huge_tokens_is_called_a_sink_and_gets_no_outline():
    model, discovery = (
        Colours(as_tokens=True),
        nc.GraphCommunities.paper(partition="components", min_penalty=0.5),
    )
    model.cells.weight.data[8:] *= 100
    concepts = nc.LayerConceptGraph(model, "layer", modality=nc.Images(preprocess), discovery=discovery)
    concepts.fit(training_pictures())
    assert [latent.index for latent in concepts.latents if latent.name == "attention sink"] == [8, 9, 10, 11]
    (ledger,) = concepts.explain([picture_of((0, 0, 0, 2), (2, 5, 5, 1))], nc.Versus("jay", "robin"))
    assert [
        outline.letter for outline in ExplanationView(ledger, Legend(), of="latents").picture.outlines
    ] == ["E"]


def test_a_classs_figure_has_its_concepts(birds):
    pictures = [picture_of((0, 0, 0, 2), (1, 5, 5, 1), (2, 3, 3, 1)), picture_of((1, 0, 0, 3), (0, 5, 5, 1))]
    pictures.append(picture_of((2, 0, 0, 2)))
    apart = nc.class_importance(birds, pictures, [0, 1, 2], of="latents", between=("robin", "finch"))
    assert apart.columns.tolist() == [0, 1] and len(apart) == len(birds.latents)
    for column, (picture, rival) in enumerate(zip(pictures, (1, 0), strict=False)):
        shares = birds.explain([picture], nc.Versus(column, rival))[0].latent_shares
        np.testing.assert_allclose(apart[column], shares.reindex(apart.index, fill_value=0), atol=1e-4)
    for figure, title, colours in [
        (plot_class_importance(birds, apart, k=1), "What tells robin and finch apart?", [0] * 5 + [1] * 5),
        (
            plot_class_importance(birds, nc.class_importance(birds, pictures), "jay", k=1),
            "What speaks for jay?",
            [2] * 5,
        ),
    ]:
        assert title in texts_of(figure)
        assert [image.get_array().mean((0, 1)).argmax() for image in figure.axes[0].images] == colours
    with pytest.raises(ValueError, match="no column for jay"):
        plot_class_importance(birds, apart, "jay")
    with pytest.raises(ValueError, match="No example is predicted as finch"):
        nc.class_importance(birds, pictures[:1], between=(0, 1))


def test_a_comparison_of_pictures_has_its_concepts_and_a_key(birds, why):
    ax = plot_comparison(nc.compare(birds, [why.example], methods=["concepts", "saliency"], curve_steps=1))
    assert {"robin", "finch"} <= set(texts_of(ax.figure))
    assert [text.get_text().split()[0] for text in ax.get_legend().get_texts()] == ["raises", "lowers"]


def test_a_text_has_its_words_marked_and_stays_text(topics):
    (ledger,) = topics.explain([["word1", "$x^$", "<b>bold</b>", "word2"]])
    marked = {word: [row.name for row in rows] for word, rows in ExplanationView(ledger, Legend()).words}
    assert marked["$x^$"][0] == topics.units[2].name and marked["word1"] == []
    assert "$x^$" in texts_of(plot_explanation(ledger))  # As mathematics, it would raise.
    page = ledger._repr_html_()
    assert "&lt;b&gt;bold" in page and "<b>bold" not in page


def test_a_table_has_its_columns_marked():
    names, rows = ["age", "debt", "rent"], torch.randn(400, 3, generator=torch.Generator().manual_seed(0))
    model = nn.Sequential(nn.Linear(3, 12, bias=False), nn.ReLU(), nn.Linear(12, 1, bias=False))
    model[0].weight.data, model[2].weight.data = torch.eye(3).repeat_interleave(4, 0), torch.ones(1, 12)
    concepts = nc.LayerConceptGraph(model, "1", modality=nc.Tabular(names)).fit(rows)
    (ledger,) = concepts.explain(torch.tensor([[0.0, 2.5, 0.0]]))
    view = ExplanationView(ledger, Legend())
    assert [word for word, rows in view.words if view.rows[0] in rows] == ["debt = 2.5"]
    assert "because of debt" in repr(ledger) and "debt = 2.5" in texts_of(plot_explanation(ledger))


def test_any_ledger_draws(concepts, network, spots, many, empty, tmp_path):
    spots.save(tmp_path / "bare", examples=False)
    bare = nc.LayerConceptGraph.load(tmp_path / "bare", spots.forward_func, modality=spots.modality)
    flat, strip = Image.new("RGB", (160, 96)), Image.new("RGB", (600, 1), "red")
    for ledger in [
        *concepts.explain(network[1][:1]),
        *many.explain(torch.tensor([[3, 7]])),
        *empty.explain(torch.ones(1, 4)),
        *spots.explain([flat, strip]),
        *bare.explain([spots.units[0].prototypes[0].example]),
    ]:
        assert "Remainder" in texts_of(plot_explanation(ledger, k=2)) and "Remainder" in ledger._repr_html_()


@pytest.mark.parametrize("version", [1, 2, 3, 4])
@pytest.mark.parametrize("name", ["images", "text", "tabular", "bag_of_words", "paper"])
def test_a_released_file_draws_with_its_prototypes(version, name):
    problem, path = PROBLEMS[name](), RELEASED / f"version{version}" / f"{name}.safetensors"
    concepts = nc.LayerConceptGraph.load(path, problem.model, modality=problem.modality)
    (ledger,) = concepts.explain(problem.data[:1])
    assert ExplanationView(ledger, Legend()).rows[0].prototypes
    assert "Remainder" in texts_of(plot_explanation(ledger, k=1))


@pytest.mark.parametrize("size", [(1, 1), (600, 1), (1, 600)])
def test_a_picture_one_pixel_across_is_drawn_and_serves_as_a_prototype(size):
    odd, modality = (
        Image.new("RGB", size, "red"),
        nc.Images(lambda image: preprocess(image.resize((192, 128)))),
    )
    concepts = nc.LayerConceptGraph(Colours(False), "layer", modality=modality).fit(
        [odd, *training_pictures()[:30]]
    )
    (ledger,) = concepts.explain([odd])
    assert colour_of(ExplanationView(ledger, Legend()).picture) == 0 and "Remainder" in ledger._repr_html_()
    assert "Remainder" in texts_of(plot_explanation(ledger))


def test_mistakes_are_named(why):
    for call, kind, message in [
        (lambda: plot_explanation([why, why]), TypeError, "one ledger"),
        (lambda: plot_explanation(why, k=11), ValueError, "from 1 to 10"),
        (lambda: plot_explanation(why, of="neurons"), ValueError, "latents"),
    ]:
        with pytest.raises(kind, match=message):
            call()
    assert pyplot.get_fignums() == []


@pytest.mark.parametrize("names", [["red", "green", "blue"], {2: "blue", 0: "red", 1: "green"}])
def test_classes_that_are_named_at_the_fit_are_named_everywhere(names, tmp_path):
    model = Colours(as_tokens=False)
    model.config = None
    options = {"modality": nc.Images(preprocess)}
    nc.LayerConceptGraph(model, "layer", facts={"class_names": names}, **options).fit(
        training_pictures()
    ).save(tmp_path / "fit")
    concepts = nc.LayerConceptGraph.load(tmp_path / "fit", model, **options)
    assert {unit.name for unit in concepts.units} == {"red", "green", "blue"}
    (why,) = concepts.explain([picture_of((0, 0, 0, 2), (1, 6, 7, 1))], nc.Versus("green", "red"))
    assert why.output < 0 and "Why green over red?" in texts_of(plot_explanation(why))
    diagnosis = nc.diagnose(concepts, training_pictures(), ["red", "green", "red"] * 30)
    assert diagnosis.confusions.iloc[0].tolist()[:3] == ["red", "blue", 30]


def test_class_names_must_be_one_for_each_output():
    model, modality = Colours(as_tokens=False), nc.Images(preprocess)
    with pytest.raises(ValueError, match="2 names, but the model has 3 outputs"):
        nc.LayerConceptGraph(model, modality=modality, facts={"class_names": ["a", "b"]}).fit(
            training_pictures()
        )
    with pytest.raises(TypeError, match="a name for each output"):
        nc.LayerConceptGraph(model, facts={"class_names": {5: "a"}})


def test_units_are_drawn_where_they_have_a_class_and_their_many_small_latents_have_none():
    concepts, pictures = fit_with_blue_everywhere(as_tokens=False)
    (why,) = concepts.explain(pictures[:1], nc.Versus("robin", "jay"))
    why.illustrations.has_directions = True
    nameless = dataclasses.replace(why, latent_names=dict.fromkeys(why.latent_names, "shared across classes"))
    assert [ExplanationView(ledger, Legend(), k=2).kind for ledger in (why, nameless)] == ["latent", "unit"]
