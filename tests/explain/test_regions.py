"""Maps of pictures, against omission and against marks that tiny models were trained to find."""

import numpy as np
import pytest
import torch
import transformers
from torch import nn

from netinterp_captum import Images, LayerConceptGraph, compare, minimal_flip
from tests.zoo import Net

METHODS = ["concepts", "balanced", "omission"]


def fit(model, layer, pictures, regions, **options):
    modality = Images(lambda picture: picture, regions=regions)
    return LayerConceptGraph(model, layer, modality=modality, **options).fit(pictures)


def patches_model(run=None):
    """Linear, with patches of 2 and then 4 pixels."""
    torch.manual_seed(0)
    modules = {"first": nn.Conv2d(3, 6, 2, 2), "second": nn.Conv2d(6, 8, 2, 2), "head": nn.Linear(8 * 8, 2)}
    return Net(run or (lambda m, x: m.head(m.second(m.first(x)).flatten(1))), **modules)


def test_a_linear_models_regions_get_what_omission_gives():
    pictures = torch.randn(60, 3, 8, 16, generator=torch.Generator().manual_seed(0))
    (result,) = compare(fit(patches_model(), "second", pictures, 2), pictures[:1], methods=METHODS)
    np.testing.assert_allclose(result.scores["balanced"], result.scores["omission"], atol=1e-5)
    np.testing.assert_allclose(result.by_unit().sum(axis=1), result.scores["balanced"], atol=1e-6)


@pytest.mark.parametrize("facts", [{}, {"input_gradient": False}])
def test_the_pixels_that_no_patch_reads_get_nothing(facts):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.Flatten(), nn.Linear(8 * 4, 2))
    pictures = torch.randn(60, 3, 11, 11)
    (result,) = compare(fit(model, "0", pictures, 3, facts=facts), pictures[:1], methods=METHODS)
    np.testing.assert_allclose(result.by_unit().sum(axis=1), result.scores["omission"], atol=1e-5)
    assert not result.scores["concepts"].reshape(3, 3)[2].any()


def test_what_goes_round_the_layer_is_in_no_units_map():
    def run(m, x):
        return m.head(m.second(m.first(x)).flatten(1)) + x[:, 0, :1, 0] * torch.tensor([0.0, 50.0])

    pictures = torch.randn(60, 3, 8, 16, generator=torch.Generator().manual_seed(0))
    plain, bypassed = (
        compare(fit(model, "first", pictures, 2), pictures[:1], 1, methods=METHODS)[0]
        for model in (patches_model(), patches_model(run))
    )
    np.testing.assert_allclose(bypassed.scores["balanced"], bypassed.scores["omission"], atol=1e-4)
    assert abs(bypassed.scores["concepts"]).max() < 3 * abs(plain.scores["omission"]).max()
    assert bypassed.remainder[0] == pytest.approx(50 * pictures[0, 0, 0, 0], abs=1)


def marked(count, seed):
    """Noise, with a red square in one of 16 regions of every other picture; which have one; and where."""
    generator = torch.Generator().manual_seed(seed)
    pictures = 0.5 * torch.randn(count, 3, 16, 16, generator=generator)
    labels, regions = torch.arange(count) % 2, torch.randint(16, (count,), generator=generator)
    for picture, label, region in zip(pictures, labels, regions, strict=True):
        top, left = 4 * (region // 4), 4 * (region % 4)
        picture[0, top : top + 4, left : left + 4] += 2 * label
    return pictures, labels, regions


SMALL = {
    "image_size": 16,
    "patch_size": 4,
    "hidden_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
}
MODELS = {
    "vit": (SMALL | {"intermediate_size": 32}, None),
    "vit, after the last block": (SMALL | {"intermediate_size": 32}, "vit.layers.2"),
    "dinov2_with_registers": (SMALL | {"mlp_ratio": 1}, None),
    "swin": (
        {
            "image_size": 16,
            "patch_size": 2,
            "embed_dim": 16,
            "depths": [2, 2],
            "num_heads": [2, 2],
            "window_size": 2,
        },
        None,
    ),
    "resnet": ({"embedding_size": 16, "hidden_sizes": [32], "depths": [2]}, None),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_mark_that_decides_leads_the_ranking(name):
    torch.manual_seed(0)
    settings, layer = MODELS[name]
    config = transformers.AutoConfig.for_model(name.partition(",")[0], num_labels=2, **settings)
    model = transformers.AutoModelForImageClassification.from_config(config)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for step in range(40):
        pictures, labels, _ = marked(24, step)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(pictures).logits, labels).backward()
        optimizer.step()
    concepts = fit(model.eval(), layer, marked(60, 100)[0], 4)
    pictures, _, regions = (part[1::2] for part in marked(20, 101))
    results = compare(concepts, pictures, methods=METHODS, curve_steps=1)
    tops = {method: np.array([result.rankings[method][0] for result in results]) for method in METHODS}
    decides = tops["omission"] == regions.numpy()  # A briefly trained model overlooks some marks.
    assert decides.sum() >= 5
    for method in ("concepts", "balanced"):
        assert (tops[method] == regions.numpy())[decides].mean() >= 0.8, method


def test_regions_are_printed_by_their_place():
    model = Net(
        lambda m, x: 1e-4 * m.first(x).sum((1, 2, 3)) + x[:, 0, :4, 8:].mean((1, 2)) - 0.2,
        first=nn.Conv2d(1, 8, 2),
    )
    pictures = torch.rand(30, 1, 12, 12, generator=torch.Generator().manual_seed(0))
    concepts = fit(model, "first", pictures, 3)
    assert "upper right" in repr(compare(concepts, pictures[:1], methods="omission"))
    assert minimal_flip(concepts, pictures[:1])[0].headline.endswith("upper right (1)")


@pytest.mark.parametrize("target", [0, 1])
def test_evidence_that_counts_only_once_the_best_is_gone_ranks_next(target):
    """The model reads the brightest region, and a little of the first row. Class 1, which loses, is the opposite."""

    def run(m, x):
        cells = m.first(x).flatten(1)
        return (cells.amax(1) + 1e-3 * cells[:, :7].sum(1))[:, None] * torch.tensor([1.0, -1.0])

    first = nn.Conv2d(1, 4, 1, bias=False)
    nn.init.ones_(first.weight)
    pictures = torch.rand(40, 1, 7, 7, generator=torch.Generator().manual_seed(0))
    concepts = fit(Net(run, first=first), "first", pictures, 7)
    for result in compare(concepts, pictures[:3], target, methods="balanced", curve_steps=1):
        brightest = result.example.flatten().argsort(descending=True)
        assert set(brightest[:4].tolist()) <= set(result.rankings["balanced"][:10].tolist())
