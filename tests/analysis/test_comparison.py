import numpy as np
import pytest
import torch
from captum import attr
from scipy.stats import spearmanr
from sklearn.feature_extraction.text import CountVectorizer
from torch import nn

from netinterp_captum import BagOfWords, GraphCommunities, Images, LayerConceptGraph, Tabular, Text, compare

SIGNED = ["concepts", "gradient_x_input", "integrated_gradients", "lime", "omission"]


def fit(model, layer, data, **options):
    return LayerConceptGraph(model, layer, discovery=GraphCommunities.paper(), **options).fit(data)


def linear(n_outputs=3, n_inputs=8, **options):
    """Concepts of a linear model, inputs, and the model's weights and bias."""
    torch.manual_seed(1)
    model = nn.Sequential(nn.Linear(n_inputs, 12), nn.Linear(12, n_outputs))
    inputs = torch.randn(400, n_inputs)
    concepts = fit(model, "0", inputs, **options)
    assert (concepts.units.membership >= 0).all() and len(concepts.units) <= 10
    with torch.no_grad():
        return concepts, inputs, (model[1].weight @ model[0].weight).numpy(), model(0 * inputs[0]).numpy()


def test_signed_methods_recover_weight_times_input():
    concepts, inputs, weights, _ = linear()
    for row, target, result in zip(
        inputs.numpy(), [0, 2], compare(concepts, inputs[:2], [0, 2]), strict=False
    ):
        for method in SIGNED:
            np.testing.assert_allclose(
                result.scores[method], weights[target] * row, atol=1e-5, err_msg=method
            )
        np.testing.assert_allclose(result.scores["saliency"], abs(weights[target]), atol=1e-6)
        assert not result.flags


def test_measures_match_deleting_by_hand():
    concepts, inputs, weights, bias = linear()
    results = compare(concepts, inputs[:12], methods=["omission", "random"])
    expected = []
    for row, result in zip(inputs.numpy(), results, strict=False):
        (top, second, _), order = np.argsort(-(weights @ row + bias)), np.argsort(-result.scores["random"])
        deleted = np.array([weights[:, order[k:]] @ row[order[k:]] + bias for k in range(9)])
        inserted = np.array([weights[:, order[:k]] @ row[order[:k]] + bias for k in range(9)])
        expected.append(np.append(np.flatnonzero(deleted.argmax(1) != top), np.nan)[0] / 8)
        assert result.target == top
        margins = deleted[:, top] - deleted[:, second]
        np.testing.assert_allclose(result.deletion["random"], margins, atol=1e-5)
        np.testing.assert_allclose(
            result.insertion["random"], inserted[:, top] - inserted[:, second], atol=1e-5
        )
        assert result.summary().deletion_area["random"] == pytest.approx(
            (margins[1:] + margins[:-1]).mean() / 2, abs=1e-5
        )
    np.testing.assert_array_equal([result.switching_points["random"] for result in results], expected)
    summary = results.summary().loc["random"]
    assert 0 < summary.never_flipped == np.isnan(expected).sum() < 12
    assert summary.switching_point == pytest.approx(np.nan_to_num(expected, nan=1).mean())
    correlations = [spearmanr(result.scores["omission"], result.scores["random"])[0] for result in results]
    assert results.agreement().loc["omission", "random"] == pytest.approx(np.mean(correlations))
    assert len(results.to_dataframe()) == 24 and len(results[2:5]) == 3


def test_the_first_flip_counts_even_if_the_decision_returns():
    class Dip(nn.Sequential):
        def forward(self, x):
            return (x.sum(1) - 13).abs() - 0.5 + 0 * self[0](x).sum(1)

    concepts = fit(Dip(nn.Linear(20, 24)), "0", torch.randn(300, 20))
    assert compare(concepts, torch.ones(1, 20), methods="random")[0].switching_points["random"] == 7 / 20


@pytest.mark.parametrize("threshold", [None, 0.1])
def test_one_output_flips_from_either_side(threshold):
    concepts, inputs, weights, bias = linear(1)
    results = compare(concepts, inputs[:10], methods=["omission", "saliency"], threshold=threshold)
    assert {result.direction for result in results} == {1, -1}
    for row, result in zip(inputs.numpy(), results, strict=False):
        terms, margin = weights[0] * row, weights[0] @ row + bias[0] - (threshold or 0)
        flips = np.flatnonzero(np.sort(np.sign(margin) * terms)[::-1].cumsum() > abs(margin))
        np.testing.assert_allclose(result.scores["omission"], terms, atol=1e-5)
        np.testing.assert_equal(result.switching_points["omission"], (np.append(flips, np.nan)[0] + 1) / 8)
        assert result.rankings["saliency"][0] == abs(weights[0]).argmax()


def test_a_batch_gives_what_single_calls_give_and_a_seed_repeats(concepts, network):
    inputs, methods = network[1][:3], ["concepts", "lime", "random", attr.KernelShap]
    state = torch.get_rng_state()
    together = compare(concepts, inputs, methods=methods)
    assert torch.equal(state, torch.get_rng_state())
    for row, result in zip(inputs, together, strict=True):
        alone = compare(concepts, row[None], methods=methods, batch_size=3)[0]
        np.testing.assert_allclose(alone.to_dataframe(), result.to_dataframe(), atol=1e-5)
    other = compare(concepts, inputs, methods=methods, seed=1)
    assert (other[0].scores["lime"] != together[0].scores["lime"]).all()
    assert (together[1].scores["random"] != together[0].scores["random"]).all()


def test_concepts_come_from_ten_units_at_most():
    """Sixteen separate blocks, and a skip path that belongs to no unit."""

    class Blocks(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Identity()

        def forward(self, x):
            return self.layer(x.repeat_interleave(2, 1)).sum(1) + 5 * x.sum(1)

    torch.manual_seed(0)
    concepts, row = fit(Blocks(), "layer", torch.randn(2000, 16)), torch.arange(1.0, 17)[None]
    result = compare(concepts, row, methods="concepts")[0]
    np.testing.assert_allclose(result.scores["concepts"], np.where(row[0] > 6, 2 * row[0], 0))
    shares = concepts.attribute(row)[0]
    assert [unit.index for unit in result.units] == shares.topk(10).indices.tolist()
    for unit in result.units:
        assert unit.contribution == pytest.approx(shares[unit.index]) == unit.scores.sum()
        assert unit.prototypes == concepts.units[unit.index].prototypes
        assert np.flatnonzero(unit.scores).tolist() == [concepts.units[unit.index].neurons[0] // 2]


@pytest.mark.parametrize("method", [*SIGNED, "saliency"])
def test_calls_are_the_rows_that_the_model_sees(method, concepts, network, monkeypatch):
    monkeypatch.setattr("netinterp_captum.analysis.comparison.switching_point", lambda *_: 0.0)
    rows = []
    with network[0].register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0]))):
        result = compare(concepts, network[1][:1], methods=method, curve_steps=1)[0]
    assert result.calls[method] == sum(rows) - 3  # The prediction, and the curves' two ends.
    assert (result.backward_passes[method] > 0) == (method not in ("lime", "omission"))


@pytest.mark.filterwarnings("ignore:(Setting|Input Tensor)")
def test_any_captum_method_equals_its_own_result(concepts, network):
    model, row = network[0], network[1][:1]
    methods = {
        "class": attr.DeepLift,
        "instance": attr.GuidedBackprop(model),
        "options": (attr.Occlusion, {"sliding_window_shapes": (2,)}),
        "masks": attr.ShapleyValues,
        "wrapper": (attr.NoiseTunnel(attr.IntegratedGradients(model)), {"stdevs": 0.0}),
        "function": lambda predict, features: predict(np.eye(len(features))),
    }
    scores = compare(concepts, row, 1, methods=methods)[0].scores
    expected = {
        "class": attr.DeepLift(model).attribute(row, target=1),
        "instance": attr.GuidedBackprop(model).attribute(row, target=1),
        "options": attr.Occlusion(model).attribute(row, (2,), target=1),
        "masks": attr.ShapleyValues(model).attribute(row, target=1),
        "wrapper": attr.IntegratedGradients(model).attribute(row, target=1),
        "function": model(row[0].diag())[:, 1],
    }
    for name, values in expected.items():
        np.testing.assert_allclose(scores[name], values.detach().flatten(), atol=1e-5, err_msg=name)
    assert methods["instance"].model is model
    with pytest.raises(ValueError, match="must see the model's layers"):
        compare(fit(lambda x: model(x), model[1], network[1]), row, methods=attr.DeepLift)


def test_sparse_lime_keeps_the_strongest_features():
    concepts, _, weights, _ = linear()
    terms = np.array([0.01, 3, 0.02, -2, 0.01, 0.03, 1, -0.02])
    row = torch.tensor(terms / weights[0]).float()[None]
    scores = compare(concepts, row, 0, methods=("lime", {"n_features": 3}))[0].scores["lime"]
    assert np.flatnonzero(scores).tolist() == [1, 3, 6]
    np.testing.assert_allclose(scores[[1, 3, 6]], [3, -2, 1], atol=0.05)


def test_degenerate_explanations_are_flagged(concepts, network):
    methods = {"omission": "omission", "lime": "lime", "saliency": "saliency"}
    methods |= {"flat": lambda *_: np.ones(4), "broken": lambda *_: np.full(4, np.nan)}
    results = compare(concepts, torch.zeros(1, 4), network[0](torch.zeros(1, 4)).argmax(1), methods=methods)
    assert results[0].flags == {
        "omission": "all zeros",
        "lime": "all zeros",
        "flat": "all equal",
        "broken": "not finite",
    }
    assert results.summary().degenerate.tolist() == [1, 1, 0, 1, 1]


def test_a_table_is_removed_to_its_baseline():
    names = list("abcdefgh")
    concepts, inputs, weights, _ = linear(modality=Tabular(names, baseline=np.arange(8.0)))
    table = compare(concepts, inputs[:1], 1)[0].to_dataframe()
    assert table.index.tolist() == names
    for method in ("concepts", "integrated_gradients", "lime", "omission"):
        np.testing.assert_allclose(table[method], weights[1] * (inputs[0].numpy() - np.arange(8)), atol=1e-4)


def test_a_bag_of_words_with_no_word_or_one():
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(["good", "bad", "film", "plot", "dull"], 3)) for _ in range(200)]
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 16), nn.ReLU(), nn.Linear(16, 2))
    concepts = fit(model, "1", texts, modality=BagOfWords(CountVectorizer().fit(texts)))
    empty, one, two = results = compare(concepts, ["", "good", "plot unknown bad"])
    assert (empty.features, one.features, two.features) == ([], ["good"], ["bad", "plot"])
    assert set(empty.flags.values()) == {"no features"} and np.isnan(empty.switching_points["lime"])
    assert one.scores["lime"] == pytest.approx(one.scores["omission"], abs=1e-5) and not one.flags
    assert "no features" in repr(empty) and results.agreement().shape == (8, 8)


def test_an_image_is_explained_by_region():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 2, 2), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(8 * 36, 3))
    images = torch.randn(50, 3, 12, 12)
    concepts = fit(model, "0", images, modality=Images(lambda picture: picture, regions=3))
    result = compare(
        concepts, images[:1], 2, methods=["saliency", "omission", attr.LayerGradCam(model, model[0])]
    )[0]
    regions = torch.from_numpy(result.feature_index)
    saliency = attr.Saliency(model).attribute(images[:1].requires_grad_(), target=2)
    ablation = attr.FeatureAblation(model).attribute(images[:1], target=2, feature_mask=regions[None, None])
    cam = attr.LayerGradCam(model, model[0]).attribute(images[:1], target=2).detach()
    np.testing.assert_allclose(result.scores["saliency"], nn.MaxPool3d((3, 4, 4))(saliency).flatten())
    np.testing.assert_allclose(result.scores["omission"], ablation[0, 0, ::4, ::4].flatten(), atol=1e-5)
    np.testing.assert_allclose(result.scores["LayerGradCam"], 48 * nn.AvgPool2d(2)(cam).flatten(), atol=1e-5)


@pytest.mark.parametrize("maps", ["auto", "input"])
def test_concepts_recover_a_linear_convolutions_regions(maps):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 2, 2), nn.Flatten(), nn.Linear(8 * 24, 3))
    images = torch.randn(50, 3, 12, 8)
    concepts = fit(model, "0", images, modality=Images(lambda picture: picture, regions=2))
    result = compare(concepts, images[:1], methods=[("concepts", {"maps": maps}), "omission"])[0]
    np.testing.assert_allclose(result.scores["concepts"], result.scores["omission"], atol=1e-5)
    assert result.calls["concepts"] == (6 if maps == "auto" else 1)  # The first deletion flips the decision.


def test_the_model_is_left_alone_whatever_the_mode(concepts, network):
    model, inputs, _ = network
    expected = compare(concepts, inputs[:1])[0].to_dataframe()
    model.train().requires_grad_(False)
    with torch.inference_mode():
        assert compare(concepts, inputs[:1].clone())[0].to_dataframe().equals(expected)
    assert model.training and not model[1]._forward_hooks and model[0].weight.grad is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"methods": ["shap"]}, "no method 'shap'"),
        ({"methods": []}, "empty"),
        ({"methods": ["lime", ("lime", {"n_samples": 9})]}, "Two methods"),
        ({"methods": ("lime", {"n_samples": 1})}, "at least 2 samples"),
        ({"methods": ("lime", {"samples": 9})}, "n_samples, n_features"),
        ({"methods": ("concepts", {"n_units": 11})}, "from 1 to 10"),
        ({"methods": lambda *_: [1.0]}, "one score for each feature"),
        ({"target": 3}, "outside the output"),
        ({"target": [0, 1, 2]}, "each of the 2 examples"),
        ({"curve_steps": 0}, "curve_steps"),
    ],
)
def test_bad_options_are_named(options, message, concepts, network):
    with pytest.raises(ValueError, match=message):
        compare(concepts, network[1][:2], **options)


def test_too_many_features_are_refused_unless_gradients_suffice():
    torch.manual_seed(0)
    inputs = torch.randn(100, 3)[:, :, None].expand(-1, -1, 2000)
    concepts = fit(nn.Sequential(nn.Flatten(), nn.Linear(6000, 8), nn.Linear(8, 2)), "1", inputs)
    with pytest.raises(ValueError, match="6,000 features"):
        compare(concepts, inputs[:1])
    assert compare(concepts, inputs[:1], methods="concepts")[0].scores["concepts"].shape == (6000,)


def test_distilbert_with_no_other_argument(pretrained):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model, tokenizer = (
        pretrained("AutoModelForSequenceClassification", name),
        pretrained("AutoTokenizer", name),
    )
    texts = [
        f"{a} {b} ." for a in ("the film is", "not", "so very") for b in ("good", "dull", "funny", "bad")
    ]
    layer = "distilbert.transformer.layer.3.ffn.activation"
    concepts = LayerConceptGraph(model, layer, modality=Text(tokenizer)).fit(texts)
    result, empty = compare(concepts, ["an unwatchable film", ""])
    assert (result.features, result.target_name) == (["an", "unwatchable", "film"], "NEGATIVE over POSITIVE")
    assert [result.rankings[name][0] for name in ("lime", "omission", "integrated_gradients")] == [1, 1, 1]
    assert result.calls["lime"] == 8 and not result.flags and empty.features == []
    change = result.output - result.deletion["lime"][-1]
    assert result.scores["integrated_gradients"].sum() == pytest.approx(change, rel=0.05)
