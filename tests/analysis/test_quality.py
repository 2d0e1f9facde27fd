import numpy as np
import pytest
import torch
from torch import nn

from netinterp_captum import SVD, GraphCommunities, LayerConceptGraph, Text, evaluate, probe
from tests.discovery.test_communities import planted


@pytest.fixture(scope="module")
def model():
    """Four groups of six neurons, each following one input. Only the first group reaches the output."""
    model = nn.Sequential(nn.Linear(28, 24, bias=False), nn.Linear(24, 2, bias=False))
    model[0].weight.data = torch.cat([torch.eye(4).repeat_interleave(6, 0), 0.4 * torch.eye(24)], 1)
    model[1].weight.data = torch.tensor([[-1.0], [1.0]]) * (torch.arange(24) < 6)
    return model


def inputs(*shape, seed=0):
    return torch.randn(*shape, 28, generator=torch.Generator().manual_seed(seed))


@pytest.fixture(scope="module")
def concepts(model):
    x = inputs(1500)
    return LayerConceptGraph(model, "0").fit(x, ["yes" if value > 1 else "no" for value in x[:, 2]])


def test_the_table_on_the_fits_own_data(concepts):
    table = evaluate(concepts)
    assert table.index.name == "unit" and table["size"].tolist() == [6] * 4
    assert table.stability.min() > 0.95 and table.redundancy.max() < 0.15
    assert table.attrs["adjusted_rand_index"] == 1
    assert table.f1.notna().tolist() == [False, False, True, False]
    assert table.attrs["probes"]["yes"]["unit"] == 2 and table.attrs["probing"] > 0.9
    shown = [prototype.index for unit in concepts.units for prototype in unit.prototypes]
    assert table.attrs["distinctness"] == pytest.approx(len(set(shown)) / len(shown))


def test_directions_without_a_reason_are_unstable(model):
    # The four signals have equal variance, so any rotation of them is as good an SVD.
    assert (
        evaluate(LayerConceptGraph(model, "0", discovery=SVD(8)).fit(inputs(600))).attrs["stability"] < 0.85
    )


def test_only_the_unit_that_reaches_the_output_beats_random_groups(concepts, model):
    x = inputs(20, seed=1)
    table = evaluate(concepts, resamples=0, ablate=x, target=1)
    assert table.ablation_effect.tolist() == pytest.approx(
        [model(x)[:, 1].abs().mean().item(), 0, 0, 0], abs=1e-5
    )
    assert table.ablation_rank[0] == 1 and table.ablation_rank[1:].max() < 0.3
    assert "stability" not in table


def test_coherence_follows_the_users_embedding(concepts):
    table = evaluate(
        concepts, inputs(800, seed=2), resamples=0, embed=lambda xs: torch.stack(xs)[:, [1, 4, 5]]
    )
    assert table.coherence[1] > 0.6 and table.coherence.drop(1).abs().max() < 0.25
    assert "f1" not in table


def test_tags_are_probed_at_each_position_and_example_labels_at_the_peak(model):
    x = inputs(300, 5)
    concepts = LayerConceptGraph(model, "0").fit(x)
    tags = evaluate(concepts, x, (x[..., 3] > 1).tolist(), resamples=0).attrs["probes"][True]
    assert tags["unit"] == 3 and tags["f1"] > 0.85
    labels = evaluate(concepts, x, (x[..., 1] > 1.5).any(1), resamples=0).attrs["probes"][True]
    assert labels["unit"] == 1 and labels["f1"] > 0.8 and labels["count"] < 100


def test_the_probe_reads_from_neurons_what_the_units_drop(concepts):
    assert probe(concepts).accuracy > 0.93
    x = inputs(1000, seed=3)
    noise = x[:, 4] > x[:, 5]
    assert (
        probe(concepts, x, noise).accuracy < 0.65
        and probe(concepts, x, noise, on="neurons").selectivity > 0.3
    )


def test_a_loaded_fit_needs_data(concepts, model, tmp_path):
    concepts.save(tmp_path / "fit.safetensors")
    loaded = LayerConceptGraph.load(tmp_path / "fit.safetensors", model)
    with pytest.raises(ValueError, match="Pass data"):
        evaluate(loaded)
    assert evaluate(loaded, inputs(1000, seed=4)).stability.min() > 0.95


def test_misuse_is_named(concepts):
    with pytest.raises(ValueError, match="Pass both"):
        evaluate(concepts, labels=[0, 1])
    with pytest.raises(ValueError, match="ablate="):
        evaluate(concepts, target=1)
    with pytest.raises(ValueError, match="at least 4 examples"):
        evaluate(concepts, inputs(2))
    with pytest.raises(ValueError, match="needs labels"):
        probe(concepts, inputs(50))
    with pytest.warns(UserWarning, match="Probing is left out"):
        assert "f1" not in evaluate(concepts, inputs(50), range(50), resamples=0)


def test_words_are_what_a_text_layer_embeds(pretrained):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    rng = np.random.default_rng(0)
    words = {"colour": ["red", "green", "blue", "yellow"], "day": ["Monday", "Tuesday", "Friday", "Sunday"]}
    tags = rng.choice(list(words), size=(60, 6)).tolist()
    texts = [" ".join(rng.choice(words[tag]) for tag in row) for row in tags]
    model, modality = (
        pretrained("AutoModelForSequenceClassification", name),
        Text(pretrained("AutoTokenizer", name)),
    )
    concepts = LayerConceptGraph(model, "distilbert.embeddings", modality=modality, discovery=SVD(3)).fit(
        texts, tags
    )
    seen = set()
    table = evaluate(
        concepts, resamples=0, embed=lambda items: seen.update(items) or rng.normal(size=(len(items), 4))
    )
    assert seen == {word.lower() for group in words.values() for word in group}
    assert table.attrs["probes"]["day"]["f1"] > 0.95


def test_a_units_label_is_the_one_that_it_fires_for(model):
    x = inputs(1500)
    concepts = LayerConceptGraph(model, "0").fit(x, ["high" if value > -0.5 else "low" for value in x[:, 2]])
    table = evaluate(concepts, resamples=0)
    assert table.attrs["probes"]["low"]["unit"] == 2 and not table.attrs["probes"]["low"]["above"]
    assert table.label[2] == concepts.units[2].label == "high"


def test_an_opened_fit_is_refitted_inside_its_unit():
    """Two families of three signals. Refitting the whole layer would find the families and miss the signals."""
    rows = np.hstack([planted([8] * 3, shared=0.6, seed=seed)[0] for seed in range(2)])
    model = torch.nn.Sequential(torch.nn.Identity())
    table = evaluate(LayerConceptGraph(model, "0", discovery=GraphCommunities(2)).fit(rows).open(0, 3))
    assert table.attrs["adjusted_rand_index"] == 1 and table.stability.min() > 0.97
