"""A fit of an autoencoder's families, through the whole interface, against plain hooks."""

import copy
import random
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from matplotlib import pyplot
from torch import nn

import netinterp_captum as nc
from netinterp_captum import GraphCommunities, Latents, LayerConceptGraph, Text, intervene, viz
from netinterp_captum.analysis.diagnosis import diagnose
from netinterp_captum.analysis.erasure import erase
from tests.words import word_tokenizer

TOPICS = [topic.split() for topic in ("cat dog pony fish", "rice soup cake milk", "sun moon star comet")]
WORDS = [word for topic in TOPICS for word in topic]
SINK = 200.0


class Topics(nn.Module):
    """A word is a mix of its topic's 8 of 24 directions. As in GPT-2, the first position is far from the others."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.atoms = torch.linalg.qr(torch.randn(32, 32)).Q
        mixes = torch.block_diag(
            *[(torch.rand(4, 8).argsort(1) < 6) * (1 + torch.rand(4, 8)) for _ in TOPICS]
        )
        self.embedding = nn.Embedding.from_pretrained(
            torch.cat([torch.zeros(2, 32), mixes @ self.atoms[:24]])
        )
        self.stream, self.head = nn.Identity(), nn.Sequential(nn.Linear(32, 16), nn.Tanh(), nn.Linear(16, 3))

    def forward(self, input_ids, attention_mask):
        rows = self.embedding(input_ids)
        rows = self.stream(rows + SINK * (torch.arange(rows.shape[1]) == 0)[:, None] * self.atoms[24])
        return (self.head(rows) * attention_mask[..., None]).sum(1)


MODEL, TOKENIZER = Topics().eval(), word_tokenizer(WORDS)
LATENTS = Latents.from_weights(MODEL.atoms[:30].T, MODEL.atoms[:30], threshold=0.5)
DRAW = random.Random(0)
TEXTS = [" ".join(DRAW.choices(TOPICS[i % 3] * 3 + WORDS, k=4 + i % 4)) for i in range(150)]
LABELS = [i % 3 for i in range(150)]
SOME = ["sun cat dog rice", "cat soup cake moon milk", "dog fish pony"]


def fit(discovery=LATENTS, **options):
    return LayerConceptGraph(MODEL, "stream", modality=Text(TOKENIZER), discovery=discovery).fit(
        TEXTS, LABELS, **options
    )


def run(texts=SOME):
    return MODEL(**TOKENIZER(texts, padding=True, return_tensors="pt", return_token_type_ids=False)).detach()


@contextmanager
def scaled(latents, factor):
    def hook(_, __, rows):
        atoms = MODEL.atoms[list(latents)]
        return torch.cat([rows[:, :1], rows[:, 1:] + (factor - 1) * rows[:, 1:] @ atoms.T @ atoms], 1)

    with MODEL.stream.register_forward_hook(hook):
        yield


def assert_same(one, other):
    assert [(u.name, u.members.tolist(), [p.index for p in u.prototypes]) for u in one.units] == [
        (u.name, u.members.tolist(), [p.index for p in u.prototypes]) for u in other.units
    ]
    assert one.units.extent == other.units.extent and not (one.graph.adjacency != other.graph.adjacency).nnz
    torch.testing.assert_close(one.codes(SOME, per="position"), other.codes(SOME, per="position"))
    torch.testing.assert_close(one.units.directions, other.units.directions)


@pytest.fixture(scope="module")
def families():
    return fit()


def test_families_are_the_topics(families):
    assert sorted(unit.latents.tolist() for unit in families.units) == np.arange(24).reshape(3, 8).tolist()
    for unit in families.units:
        assert set(unit.top_words) <= set(TOPICS[unit.latents[0] // 8]) and not len(unit.neurons)
        assert all(
            best.position > 0 and best.score == best.profile[best.position] for best in unit.prototypes
        )
        assert families.prototypes(TEXTS, 1)[unit.index][0].score == pytest.approx(unit.prototypes[0].score)
    assert "30 latents (24 in families, 0 alone, 0 rare, 6 dead)" in repr(families)
    assert families.recovery.recovered > 0.9


def test_codes_and_scores_are_sums_of_latents(families):
    latents = LATENTS.encode(MODEL.embedding(TOKENIZER(SOME, padding=True, return_tensors="pt").input_ids))
    expected = torch.stack([latents[..., unit.latents.tolist()].sum(-1) for unit in families.units], -1)
    expected[:, 0] = 0
    torch.testing.assert_close(families.codes(SOME, per="position"), expected)
    torch.testing.assert_close(families.transform(SOME), expected.amax(1))


@pytest.mark.parametrize(
    ("options", "factor"), [({"remove": [1]}, 0), ({"ablate": [1]}, 0), ({"amplify": {1: 3}}, 3)]
)
def test_interventions_equal_a_hook(families, options, factor):
    with scaled(families.units[1].latents, factor):
        expected = run()
    with intervene(families, **options):
        torch.testing.assert_close(run(), expected, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(run(), expected, atol=0.01)


def test_steering_wakes_a_family(families):
    food = families.search("soup")[0]
    assert food.latents[0] == 8 and families.codes(SOME[2:])[0, food.index] == 0
    with intervene(families, steer={food.index: 1.0}):
        assert families.codes(SOME[2:])[0, food.index] > 0


def test_explanations(families):
    ledgers, silent = families.explain(SOME, 0), families.codes(SOME) == 0
    assert all(ledger.adds_up for ledger in ledgers) and silent.any()
    for method in ("code", "gradient", "ablation"):
        shares = families.attribute(SOME, target=0, method=method)
        assert shares[silent].abs().max() < 1e-5 < shares[~silent].abs().min()
    with scaled(families.units[0].latents, 0):
        without = run()
    torch.testing.assert_close(shares[:, 0], (run() - without)[:, 0], atol=1e-4, rtol=1e-4)
    assert nc.compare(families, SOME[:1], methods=["concepts"])[0].units
    assert nc.class_importance(families, TEXTS[:30]).abs().to_numpy().max() > 0
    assert set(nc.unit_deletion(families, SOME[:1], n_random=1).grouping) == {"units", "random"}
    assert nc.unit_features(families, SOME[1:2], [families.search("soup")[0].index])[0].to_numpy()[0] == 0


def test_what_needs_neurons_is_refused(families):
    for call in (
        families.layer_mask,
        lambda: families.neuron_selector(0),
        lambda: families.attribute(SOME, target=0, method="conductance"),
    ):
        with pytest.raises(TypeError, match="families of latents"):
            call()
    with pytest.raises(ValueError, match="belongs to one layer"):
        LayerConceptGraph(MODEL, modality=Text(TOKENIZER), discovery=LATENTS).fit(TEXTS)
    with pytest.raises(ValueError, match="width of 32 neurons, but this layer has 16"):
        LayerConceptGraph(MODEL, "head.0", modality=Text(TOKENIZER), discovery=LATENTS).fit(TEXTS)


def test_open_goes_down_to_single_latents(families):
    halves = families.open(0, 2)
    assert len(halves.units) == 2
    for parent, inner in [(families, families.open(0)), (halves, halves.open(0))]:
        assert sorted(int(*unit.latents) for unit in inner.units) == parent.units[0].latents.tolist()
        torch.testing.assert_close(
            inner.codes(SOME, per="position").sum(-1), parent.codes(SOME, per="position")[..., 0]
        )
    torch.testing.assert_close(
        inner.units.directions, MODEL.atoms[[int(*unit.latents) for unit in inner.units]]
    )
    assert (
        all(unit.prototypes for unit in inner.units)
        and nc.evaluate(inner, resamples=1).stability.min() > 0.99
    )
    with pytest.raises(ValueError, match="single latent"):
        inner.open(0)


def test_refit_both_ways(families):
    neurons = families.refit(GraphCommunities.paper())
    assert neurons.units.census is None and len(neurons.units.membership) == 32
    assert_same(neurons.refit(LATENTS), families)
    fewer = Latents.from_weights(MODEL.atoms[:16].T, MODEL.atoms[:16], threshold=0.5)
    assert len(families.refit(fewer).units) == 2


def test_an_interrupted_fit_resumes(families, tmp_path):
    calls = []

    def interrupt(_, args):
        calls.append(len(args[0]) == 16)
        if sum(calls) > 4:
            raise KeyboardInterrupt

    with MODEL.stream.register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        fit(checkpoint=tmp_path / "state", checkpoint_every=0, batch_size=16)
    with pytest.raises(ValueError, match="not a checkpoint of this fit"):
        fit(
            Latents.from_weights(MODEL.atoms[:30].T, MODEL.atoms[:30], threshold=0.6),
            checkpoint=tmp_path / "state",
        )
    assert_same(fit(checkpoint=tmp_path / "state", batch_size=7, memory_budget=20_000), families)


def test_saving(families, tmp_path):
    defined = families.define(
        "cats", [f"sun {word} cat" for word in WORDS[1:]], [f"sun {word} dog" for word in WORDS[1:]]
    )
    for original in (families, families.open(1), defined):
        original.save(tmp_path / "fit")
        loaded = LayerConceptGraph.load(tmp_path / "fit", MODEL, modality=Text(TOKENIZER))
        assert_same(loaded, original)
        np.testing.assert_allclose(loaded.explain(SOME)[0].shares, original.explain(SOME)[0].shares)
    assert defined.units[-1].latents.tolist() == [30] and defined.codes(["sun cat"])[0, -1] > 0
    assert nc.evaluate(defined, resamples=0, ablate=SOME, n_random=2).ablation_rank.isna().tolist() == [
        0,
        0,
        0,
        1,
    ]
    assert_same(loaded.fit(TEXTS, LABELS), families)


def test_an_encoder_of_one_s_own_is_passed_again(families, tmp_path):
    def encoder(rows):
        return nn.functional.threshold(rows @ MODEL.atoms[:30].T, 0.5, 0)

    fit(Latents(encoder, MODEL.atoms[:30])).save(tmp_path / "fit")
    with pytest.raises(ValueError, match="Pass it as encoder="):
        LayerConceptGraph.load(tmp_path / "fit", MODEL, modality=Text(TOKENIZER))
    loaded = LayerConceptGraph.load(tmp_path / "fit", MODEL, modality=Text(TOKENIZER), encoder=encoder)
    torch.testing.assert_close(loaded.codes(SOME), families.codes(SOME))


def test_evaluate(families, monkeypatch):
    table = nc.evaluate(families, ablate=SOME, target=0, n_random=3)
    assert table["size"].tolist() == [8] * 3 and table.stability.min() > 0.9 and table.attrs["probing"] > 0.5
    drops = families.attribute(SOME, target=0, method="ablation").abs().mean(0)
    np.testing.assert_allclose(table.ablation_effect, drops, atol=1e-5)
    monkeypatch.setattr("netinterp_captum.analysis.quality.activations.MAX_CELLS", 1500)
    with pytest.warns(UserWarning, match=r"compared on \d+ of the 150 examples"):
        assert nc.evaluate(families, resamples=1).stability.min() > 0.9


def test_diagnose_and_erase(families):
    sky = families.search("moon")[0].index
    errors = [bool(set(text.split()[1:]) & set(TOPICS[2])) for text in TEXTS]
    assert diagnose(families, TEXTS, errors=errors).slices.units[0] == (sky,)
    before = copy.deepcopy(MODEL.state_dict())
    assert erase(families, [sky], TEXTS).erasure["left"] < 0.5
    torch.testing.assert_close(MODEL.state_dict(), before)


def test_a_circuit_s_effects_are_real_removals(families):
    later = LayerConceptGraph(MODEL, "head.1", modality=Text(TOKENIZER)).fit(TEXTS)
    circuit = nc.trace([families, later], "sun cat rice", 0)
    nodes = circuit.nodes.query("kind == 'unit' and layer == 0")
    assert len(nodes) == 2 and circuit.edges.source.isin(nodes.index).any()
    for node in nodes.itertuples():  # Each family fires at one position only.
        with scaled(families.units[int(node.unit)].latents, 0):
            without = run(["sun cat rice"])
        assert node.effect == pytest.approx(float((run(["sun cat rice"]) - without)[0, 0]), abs=1e-3)


def test_report_and_plots(families, tmp_path):
    page = nc.write_report(families, tmp_path / "report.html").read_text()
    assert "24 of 30 latents" in page and "6 dead" in page and "8 latents" in page and "0 neurons" not in page
    assert "among 30 latents in 3 units" in viz.plot_adjacency(families).get_title("left")
    assert "3 units" in viz.plot_graph(families).get_title("left")
    pyplot.close("all")
