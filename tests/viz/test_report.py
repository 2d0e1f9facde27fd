"""What goes into a report, for every kind of model and example."""

import html
import json
import re
import warnings
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from captum.attr import Saliency
from matplotlib.figure import Figure
from sklearn.exceptions import NotFittedError
from sklearn.feature_extraction.text import CountVectorizer
from torch import nn
from torch.overrides import TorchFunctionMode

from netinterp_captum import (
    SVD,
    BagOfWords,
    Excerpt,
    GraphCommunities,
    LayerConceptGraph,
    Modality,
    Tabular,
    compare,
    evaluate,
    write_report,
)
from netinterp_captum.analysis.reporting.measurements import measure_effects
from netinterp_captum.viz import plot_comparison, plot_prototypes
from netinterp_captum.viz.effects import report_effects
from netinterp_captum.viz.legend import Legend


@pytest.fixture
def written(tmp_path):
    def write(concepts, **options):
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            return write_report(concepts, tmp_path / "report.html", **options).read_text("utf-8")

    return write


def measures_in(page):
    rows = [json.loads(text) for text in re.findall("data-measures='(.*?)'", page)]
    return pd.DataFrame([{key: value for key, (value, _) in row.items()} for row in rows])


def test_effects_integrate_captums_gradients_from_the_offset(network, concepts):
    """In the paper's method the offset is 0. The effects take Simpson's rule on five points."""
    model, inputs = network[0], network[1][:200]
    effects, _ = report_effects(concepts, Legend(), inputs, None, None, False)
    predicted = model(inputs).argmax(1)
    rows, saliency = model[:2](inputs).detach(), Saliency(model[2:])
    gradients = [
        saliency.attribute((step / 4 * rows).requires_grad_(), predicted, abs=False) for step in range(5)
    ]
    cells = rows * sum(
        weight / 12 * gradient for weight, gradient in zip((1, 4, 2, 4, 1), gradients, strict=True)
    )
    shares = torch.stack([cells[:, unit.neurons.tolist()].sum(1) for unit in concepts.units], 1)
    expected = torch.stack([shares[predicted == item].mean(0) for item in predicted.unique()], 1)
    np.testing.assert_allclose(effects.values, expected, atol=1e-5)
    assert effects.outputs == [f"class {item}" for item in predicted.unique().tolist()]


def test_a_loaded_fit_gives_the_same_report_but_for_stability(topics, written, tmp_path):
    topics.save(tmp_path / "fit")
    loaded = LayerConceptGraph.load(tmp_path / "fit", topics.forward_func, modality=topics.modality)
    assert written(loaded) == written(topics, stability=False)
    with pytest.raises(ValueError, match="holds no activations"):
        written(loaded, stability=True)


@pytest.fixture
def noise():
    torch.manual_seed(0)
    return LayerConceptGraph(nn.Sequential(nn.Identity()), "0", discovery=SVD(3)).fit(torch.randn(400, 60))


def test_planted_units_are_stable_and_noise_is_not(topics, noise, written):
    assert (measures_in(written(topics)).stability > 0.99).all()
    assert measures_in(written(noise)).stability.mean() < 0.7


def test_an_unnamed_unit_is_headed_by_its_number_once(noise, written):
    page = written(noise)
    assert ">Unit 2</h2>" in page
    for text in (page, noise._repr_html_(), repr(compare(noise, torch.ones(1, 60), methods="concepts"))):
        assert not re.search(r"(\d+)\W+unit \1\b", re.sub("<.*?>", " ", text))


class LookupCounter(TorchFunctionMode):
    """Lists the number of examples in each lookup of embeddings."""

    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is nn.functional.embedding:
            self.counts.append(len(args[0]))
        return function(*args, **kwargs or {})


def test_the_model_sees_a_bounded_number_of_examples(many, written):
    seen, below, model = [], [], many.forward_func
    with (
        model.register_forward_pre_hook(lambda _, args: seen.append(len(args[0]))),
        LookupCounter(below),
    ):
        written(many, effects=False, stability=False)
        assert seen == []
        effects = measure_effects(many.fitted, None, None, None, False)
    # Each example takes one whole pass. A trial of the shortcut and five steps run only above the layer.
    assert 100 < effects.n_examples <= 256 and sum(seen) <= (7 + 1 / 8) * effects.n_examples + 1
    assert sum(below) <= effects.n_examples + 1


def test_class_names_come_from_the_configuration_unless_given(network, written):
    model, inputs, _ = network
    model.config = SimpleNamespace(
        id2label={0: "ant, emmet", 1: "bee", 2: "LABEL_2"}, name_or_path="/home/me/bugs"
    )
    concepts = LayerConceptGraph(model, "1", discovery=SVD(2)).fit(inputs, torch.arange(300) % 3)
    page = written(concepts)
    assert "<bdi>ant, emmet</bdi>" in page and "<title>bugs</title>" in page
    assert not re.search("LABEL_2|/home/me", page)
    page = written(concepts, class_names=["oak", "elm", "ash"])
    assert "<bdi>elm</bdi>" in page and "<bdi>bee</bdi>" not in page


@pytest.mark.parametrize(
    ("n_outputs", "steps", "target", "expected"),
    [
        (1, (), None, "Effect on the output"),
        (3, (5,), None, "Effect on classes"),
        (80, (5,), None, "Not measured: the output has shape (5, 80)"),
        (80, (5,), (4, 7), "Effect on the output"),
    ],
    ids=["regression", "tagger", "language model", "with a target"],
)
def test_models_without_one_class_an_example(written, n_outputs, steps, target, expected):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, n_outputs))
    concepts = LayerConceptGraph(model, "1", discovery=SVD(2)).fit(torch.randn(40, *steps, 4))
    assert expected in written(concepts, target=target)


def test_additional_forward_args_are_remembered_or_asked_for(network, written, tmp_path):
    model, inputs, _ = network

    def forward(rows, scale):
        return model(rows * scale)

    scales = torch.rand(300, 1)
    concepts = LayerConceptGraph(forward, model[1], discovery=SVD(2)).fit(
        inputs, additional_forward_args=scales
    )
    assert "importance" in measures_in(written(concepts))
    concepts.save(tmp_path / "fit")
    loaded = LayerConceptGraph.load(tmp_path / "fit", forward, layer=model[1])
    with pytest.warns(UserWarning, match="leaves out the units' effects"):
        assert "Top examples" in write_report(loaded, tmp_path / "bare.html").read_text("utf-8")
    assert "importance" in measures_in(written(loaded, data=inputs, additional_forward_args=scales))


class Pairs(Modality):
    def encode(self, examples):
        return torch.tensor([[item.x, item.y] for item in examples])


class Captioned(Pairs):
    def show(self, example, position, grid):
        return Excerpt(f"<x> is {example.x}\ud83d")


TEXTS = [
    f"Red <b>{i}</b> apples{', ripe' * (i % 3)} & <b>pear{i % 5}</b>" + " and so on" * 50 * (i % 2)
    for i in range(30)
]
POINTS = [SimpleNamespace(x=float(i), y=float(i % 7)) for i in range(30)]
KINDS = {
    "table": (lambda: Tabular(["a, <b>", "c=d", "e"]), lambda: torch.randn(30, 3), ">a, &lt;b&gt;</th>"),
    "bag of words": (lambda: BagOfWords(CountVectorizer().fit(TEXTS)), lambda: TEXTS, "</mark>&lt;/b&gt;"),
    "short vectors": (Modality, lambda: torch.randn(30, 3), ">x2</th>"),
    "long vectors": (Modality, lambda: torch.randn(30, 40), 'class="picture'),
    "flat images": (Modality, lambda: torch.rand(30, 64), ' tiny"'),
    "small images": (Modality, lambda: torch.rand(30, 3, 8, 8), ' tiny"'),
    "own modality": (Pairs, lambda: POINTS, "namespace(x="),
    "own captions": (Captioned, lambda: POINTS, "&lt;x&gt; is"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_example_is_shown(written, kind):
    torch.manual_seed(0)
    make_modality, make_data, expected = KINDS[kind]
    modality, data = make_modality(), make_data()
    width = modality.encode([data[0]]).numel()
    model = nn.Sequential(nn.Flatten(), nn.Linear(width, 8), nn.Tanh(), nn.Linear(8, 2))
    concepts = LayerConceptGraph(model, "2", modality=modality, discovery=SVD(2)).fit(data)
    result = compare(concepts, data[:2], methods=["concepts", "saliency"])
    assert expected in written(concepts, comparisons=result)
    assert expected in concepts.units[0]._repr_html_() + concepts.units[1]._repr_html_()
    assert "2 concept units" in concepts._repr_html_() and "saliency" in result._repr_html_()
    if kind != "own captions":  # Half a surrogate pair is no text that a font can draw.
        assert plot_prototypes(concepts, k=2, ax=Figure().subplots()).artists
    assert plot_comparison(result, 1, ax=Figure().subplots()).images


def test_the_table_of_evaluate_gives_the_orders(topics, written):
    table = evaluate(topics)
    page = written(topics, evaluation=table)
    pd.testing.assert_frame_equal(
        measures_in(page)[["stability", "f1"]], table[["stability", "f1"]], check_names=False
    )
    assert "adjusted rand index 1.00" in page


def test_any_table_can_be_the_evaluation(concepts, written):
    summary = pd.DataFrame({"probing": [0.625, np.nan]}, index=["ours", "<svd>"])
    page = written(concepts, evaluation=summary)
    assert all(text in page for text in (">0.625<", html.escape("<svd>"), ">\N{EN DASH}<"))
    by_unit = concepts.units.to_dataframe().assign(coherence=lambda table: table.index / 10)
    assert measures_in(written(concepts, evaluation=by_unit)).coherence.tolist() == by_unit.coherence.tolist()


def test_mistakes_are_named_and_keep_the_old_report(network, concepts, comparison, tmp_path):
    path = tmp_path / "report.html"
    path.write_text("old")
    mistakes = [
        ({"comparisons": comparison}, ValueError, "another fit"),
        ({"comparisons": ["a text"]}, TypeError, "what compare"),
        ({"evaluation": pd.DataFrame({"unit": [999]})}, ValueError, "beyond"),
        ({"evaluation": [0.5]}, TypeError, "DataFrame"),
        ({"class_names": "cat"}, TypeError, "one string"),
        ({"target": [0, 1]}, ValueError, "same for all"),
        ({"target": 17}, ValueError, "outside the output"),
        ({"data": []}, ValueError, "empty"),
    ]
    for options, kind, message in mistakes:
        with pytest.raises(kind, match=message):
            write_report(concepts, path, **options)
    with pytest.raises(TypeError, match="not a ConceptUnits"):
        write_report(concepts.units, path)
    with pytest.raises(NotFittedError):
        write_report(LayerConceptGraph(network[0], "1", discovery=GraphCommunities()), path)
    with pytest.raises(FileNotFoundError, match="does not exist"):
        write_report(concepts, tmp_path / "missing" / "report.html")
    assert path.read_text() == "old"


def test_with_directions_effects_are_the_ledgers_shares(network):
    model, inputs, _ = network
    concepts, predicted = LayerConceptGraph(model, "1").fit(inputs), model(inputs[:100]).argmax(1)
    shares = concepts.attribute(inputs[:100], target=predicted, method="code")
    for index, means in measure_effects(concepts.fitted, inputs[:100], None, None, False).means.items():
        np.testing.assert_allclose(means, shares[predicted == index].mean(0), atol=1e-3)
