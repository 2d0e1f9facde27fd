"""Every way of holding the same data gives the same fit, with prototypes that lead back to it."""

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, SubsetRandomSampler, TensorDataset

from netinterp_captum import SVD, GraphCommunities, LayerConceptGraph, Modality, find_units
from tests.zoo import Net

PAPER = GraphCommunities.paper()


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


def pairs(x, y):
    return list(zip(x, y, strict=True))


FORMS = {
    "numpy": lambda x, y: (x.double().numpy(), np.array(y)),
    "list": lambda x, y: (list(x), pd.Series(y, index=range(len(y), 0, -1))),
    "nested-lists": lambda x, y: (x.tolist(), y),
    "tuple": lambda x, y: ((x,), y),
    "mapping": lambda x, y: ({"input": x, "labels": y},),
    "dataset": lambda x, y: (TensorDataset(x), y),
    "shuffled-loader": lambda x, y: (DataLoader(pairs(x, y), 7, shuffle=True, drop_last=True),),
    "loader-with-workers": lambda x, y: (DataLoader(pairs(x, y), 7, shuffle=True, num_workers=1),),
    "shuffled-loader-and-labels": lambda x, y: (DataLoader(TensorDataset(x), 7, shuffle=True), y),
    "iterable-dataset": lambda x, y: (Stream(pairs(x, y)),),
    "iterable-loader": lambda x, y: (DataLoader(Stream(pairs(x, y)), 7),),
    "generator-of-examples": lambda x, y: (iter(pairs(x, y)),),
    "generator-of-batches": lambda x, y: (((x[i : i + 7], y[i : i + 7]) for i in range(0, len(x), 7)),),
    "hugging-face": lambda x, y: (datasets.Dataset.from_dict({"input": x.tolist(), "label": y}),),
    "data-frame": lambda x, y: (pd.DataFrame(x.numpy(), index=range(len(y), 0, -1)).assign(Label=y),),
}


def summary(concepts):
    return [
        (
            unit.neurons.tolist(),
            [(prototype.index, prototype.label) for prototype in unit.prototypes],
            unit.label_counts,
        )
        for unit in concepts.units
    ]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("budget", [0, 2**20])
def test_forms_agree(concepts, network, form, budget):
    model, inputs, labels = network
    other = LayerConceptGraph(model, "1", discovery=PAPER).fit(
        *FORMS[form](inputs, labels), memory_budget=budget
    )
    assert summary(other) == summary(concepts)
    for prototype in other.units[0].prototypes:
        assert prototype.label == labels[prototype.index]
        batch = other.encode([prototype.example])
        torch.testing.assert_close(batch.inputs[batch.main][0], inputs[prototype.index])


def test_a_sampler_keeps_data_set_indices(network):
    model, inputs, labels = network
    loader = DataLoader(pairs(inputs, labels), 16, sampler=SubsetRandomSampler(range(100, 300)))
    concepts = LayerConceptGraph(model, "1").fit(loader)
    assert concepts.fitted.n_examples == 200
    best = concepts.units[0].prototypes[0]
    scores = concepts.transform(inputs[100:]).where(concepts.codes(inputs[100:]) > 0, -torch.inf)
    assert best.index == 100 + scores[:, 0].argmax()


def test_last_item_can_be_an_input_and_extra_arguments_follow_their_rows(concepts, network):
    model, inputs, _ = network
    two, shift = Net(lambda m, x, shift, *_: m.inner(x + shift), inner=model), torch.randn(300, 4)
    other = LayerConceptGraph(two, "inner.1", discovery=PAPER)
    other.fit(DataLoader(TensorDataset(inputs - shift, shift), 9, shuffle=True), last_is_label=False)
    assert other.units[0].label_counts == {}
    torch.testing.assert_close(other.transform((inputs - shift, shift)), concepts.transform(inputs))
    other.fit(inputs - shift, additional_forward_args=(shift, "unused"))
    scores = other.transform(inputs - shift, additional_forward_args=(shift, "unused"))
    torch.testing.assert_close(scores, concepts.transform(inputs))


def test_mismatched_lengths(network):
    model, inputs, labels = network
    with pytest.raises(ValueError, match="300 examples but 299 labels"):
        LayerConceptGraph(model, "1").fit(inputs, labels[1:])
    with pytest.raises(ValueError, match="different lengths"):
        LayerConceptGraph(model, "1").fit((inputs, inputs[1:]))


@pytest.fixture
def tagger():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(40, 3), nn.Linear(3, 12), nn.Tanh())
    return model, [torch.randint(1, 40, (int(n),)) for n in torch.randint(2, 9, (120,))]


def test_own_collate_function_mask_and_tags(tagger):
    model, sequences = tagger

    def collate(batch):
        ids = pad_sequence(batch, batch_first=True)
        return ids, ids % 3

    loader = DataLoader(sequences, 8, shuffle=True, collate_fn=collate)
    concepts = LayerConceptGraph(model, "2", discovery=PAPER, mask=lambda ids: ids != 0).fit(loader)
    twin = find_units(model(torch.cat(sequences)).detach(), PAPER)
    np.testing.assert_allclose(concepts.graph.adjacency.toarray(), twin.graph.adjacency.toarray(), atol=1e-3)
    for prototype in concepts.units[0].prototypes:
        assert torch.equal(prototype.example, sequences[prototype.index])
        assert prototype.label == sequences[prototype.index][prototype.position] % 3
        assert len(prototype.profile) == len(prototype.example) and prototype.profile[
            prototype.position
        ] == pytest.approx(prototype.score)
    with pytest.raises(ValueError, match="mask of real positions has shape"):
        LayerConceptGraph(model, "2", mask=lambda ids: ids[:, 1:] != 0).fit(loader)


@pytest.mark.parametrize(
    ("pool", "reduce"),
    [
        ("mean", lambda h: h.mean(0)),
        ("max", lambda h: h.amax(0)),
        ("first", lambda h: h[0]),
        ("last", lambda h: h[-1]),
    ],
)
def test_pooling(tagger, pool, reduce):
    model, sequences = tagger
    padded = pad_sequence(sequences, batch_first=True)
    concepts = LayerConceptGraph(model, "2", discovery=PAPER, mask=lambda ids: ids != 0, pool=pool).fit(
        padded
    )
    rows = torch.stack([reduce(model(ids).detach()) for ids in sequences])
    torch.testing.assert_close(concepts.transform(padded), find_units(rows, PAPER).transform(rows))
    assert concepts.units[0].prototypes[0].position is None


@pytest.mark.parametrize("discovery", [GraphCommunities(), PAPER, SVD(3), SVD(3, unit_rows=True)])
def test_refit_equals_a_fresh_fit_without_running_the_model(network, discovery):
    model, inputs, labels = network
    concepts = LayerConceptGraph(model, "1").fit(inputs, labels).refit(SVD(2))
    fresh, before = LayerConceptGraph(model, "1", discovery=discovery).fit(inputs, labels), summary(concepts)
    with model.register_forward_pre_hook(lambda *_: pytest.fail("the model ran")):
        assert summary(concepts.refit(discovery)) == summary(fresh)
    assert summary(concepts) == before


def test_a_refit_of_a_fit_without_learned_latents_has_the_scores_of_a_fresh_fit(concepts, network):
    """Only the model could size its dictionary as a fresh fit does, so the rows decide."""
    model, inputs, _ = network
    refitted, fresh = concepts.refit(GraphCommunities()), LayerConceptGraph(model, "1").fit(inputs)
    torch.testing.assert_close(refitted.transform(inputs), fresh.transform(inputs))
    rows = model[:2](inputs).detach()
    assert (refitted.units.dictionary.reconstruction(rows) - rows).square().mean() < 0.1 * rows.var(0).mean()


def test_refit_past_the_budget_says_so(network):
    model, inputs, _ = network
    concepts = LayerConceptGraph(model, "1").fit(inputs, memory_budget=100 * 24 * 4)
    with pytest.warns(UserWarning, match="of the 300 examples"):
        assert len(concepts.refit(SVD(2)).units) == 2
    with pytest.raises(RuntimeError, match="holds no activations"):
        concepts.fit(inputs, memory_budget=0).refit(SVD(2))


def test_progress_goes_to_standard_error(network, capsys):
    LayerConceptGraph(network[0], "1").fit(network[1], show_progress=True)
    printed = capsys.readouterr()
    assert "300/300" in printed.err and not printed.out


@pytest.mark.parametrize(
    ("is_terminal", "delay", "options", "is_shown"),
    [
        (True, 0, {}, True),
        (True, 1e4, {}, False),
        (False, 0, {}, False),
        (True, 0, {"show_progress": False}, False),
    ],
)
def test_slow_work_shows_its_stages_in_a_terminal(
    network, capsys, monkeypatch, is_terminal, delay, options, is_shown
):
    monkeypatch.setattr("netinterp_captum.base.progress.DELAY", delay)
    monkeypatch.setattr("sys.stderr.isatty", lambda: is_terminal)
    concepts = LayerConceptGraph(network[0], "1").fit(network[1], **options)
    concepts.attribute(network[1][:2], method="ablation", **options)
    concepts.explain(network[1][:2], **options)
    printed = capsys.readouterr().err
    names = (
        "Examining",
        "Running the model",
        "Learning the graph",
        "latents",
        "prototypes",
        "Ablating",
        "Explaining",
    )
    assert all(name in printed for name in names) if is_shown else not printed


def test_a_collate_function_that_sorts_keeps_prototypes_with_their_examples(tagger):
    model, sequences = tagger

    def collate(batch):
        ids, labels = zip(*sorted(batch, key=lambda pair: -len(pair[0])), strict=True)
        return pad_sequence(ids, batch_first=True), torch.tensor(labels)

    loader = DataLoader(pairs(sequences, range(120)), 16, collate_fn=collate)
    concepts = LayerConceptGraph(model, "2", discovery=PAPER).fit(loader)
    for prototype in concepts.units[0].prototypes:
        assert prototype.label == prototype.index
        assert prototype.score == pytest.approx(
            float(concepts.transform([sequences[prototype.index]])[0, 0]), abs=1e-5
        )


def test_examples_that_encode_to_several_shapes_get_the_scores_that_they_have_alone(tagger):
    model, sequences = tagger

    class Lookup(Modality):
        def encode(self, examples):
            return super().encode([sequences[index] for index in examples])

    concepts = LayerConceptGraph(model, "2", modality=Lookup(), discovery=PAPER).fit(list(range(120)))
    alone = [concepts.units.transform(model(ids).detach()).amax(0) for ids in sequences]
    torch.testing.assert_close(concepts.transform(list(range(120))), torch.stack(alone))
    assert concepts.fitted.n_rows == sum(map(len, sequences))


def test_a_refilled_buffer_and_a_batch_sampler(concepts, network):
    model, inputs, labels = network
    buffer = torch.empty(10, 4)
    sampler = BatchSampler(SubsetRandomSampler(range(300)), 32, False)
    for data in (
        map(buffer.copy_, inputs.split(10)),
        DataLoader(TensorDataset(inputs), None, sampler=sampler),
    ):
        assert summary(LayerConceptGraph(model, "1", discovery=PAPER).fit(data, labels)) == summary(concepts)
