"""Where only the user can know, the error names the layer, the cause and the fix."""

import copy
import warnings

import pytest
import torch
from torch import nn

from netinterp_captum import GraphCommunities, LayerConceptGraph, Site, list_layers
from tests.zoo import Net, build


def fit(model, layer, inputs, **options):
    return LayerConceptGraph(model, layer, **options).fit(inputs)


def test_misspelt_name_suggests_near_ones():
    model = build("encoder-time-first").model
    with pytest.raises(ValueError, match=r"Did you mean 'encoder\.layers\.0\.linear1'"):
        LayerConceptGraph(model, "encoder.layer.0.linear1")
    with pytest.raises(ValueError, match=r"Did you mean 'encoder\.layers\.1\.norm2'"):
        LayerConceptGraph(model, "1.norm2")


@pytest.mark.parametrize("layer", ["relu", Site("relu", call=2)])
def test_reused_module_asks_which_call(layer):
    case = build("residual-call0")
    with pytest.raises(ValueError, match=r"'relu' \(ReLU\) is called 2 times.*Site\(layer, call="):
        fit(case.model, layer, case.inputs)


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        ("encoder.layers", "only holds other modules"),
        ("encoder.layers.0.self_attn.out_proj", "without calling"),
    ],
)
def test_modules_that_never_run(layer, cause):
    case = build("encoder-batch-first")
    with pytest.raises(ValueError, match=f"{layer}.*never called.*{cause}"):
        fit(case.model, layer, case.inputs)


def test_branch_not_taken_and_foreign_module(network):
    model, inputs, _ = network
    with pytest.raises(ValueError, match=r"'spare'.*branch"):
        fit(Net(lambda m, x: m.used(x), used=model, spare=nn.ReLU()), "spare", inputs)
    with pytest.raises(ValueError, match="not part of this model"):
        fit(model, copy.deepcopy(model)[1], inputs)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "freeze", [torch.jit.script, lambda m: torch.export.export(m, (torch.ones(2, 4),)).module()]
)
def test_script_and_export(network, freeze):
    model, inputs, _ = network
    with pytest.raises(ValueError, match=r"original nn\.Module"):
        fit(freeze(model), "0", inputs)


def test_several_outputs_ask_which(network):
    model, inputs, _ = network
    pair = Net(lambda m, x: {"mean": m.inner(x), "spread": m.inner(x).exp()}, inner=model[0])
    outer = Net(lambda m, x: m.pair(x=x)["spread"].sum(1), pair=pair)
    pair.run = lambda m, x: {"mean": (h := m.inner(x)), "spread": h.exp()}
    with pytest.raises(
        ValueError, match=r"'pair'.*Site\(layer, output=.*output='spread' for shape \(2, 24\)"
    ):
        fit(outer, "pair", inputs)
    concepts = fit(outer, Site("pair", output="spread"), inputs)
    torch.testing.assert_close(concepts.attribute(inputs, per="neuron"), model[0](inputs).exp().detach())
    keyword = fit(outer, Site("pair", use_input=True), inputs @ torch.rand(4, 4))
    assert keyword.units.n_neurons == 4


def test_uncertain_neuron_axis_is_asked_for():
    model = Net(lambda m, x: m.act(torch.einsum("bij,jk->bki", x, torch.ones(5, 6))), act=nn.Tanh())
    inputs = torch.randn(50, 6, 5)
    with pytest.raises(ValueError, match=r"'act'.*Site\(layer, neuron_axis="):
        fit(model, "act", inputs)
    assert fit(model, Site("act", neuron_axis=1), inputs).graph.density > 0
    with pytest.raises(ValueError, match="no axis of it"):
        fit(model, Site("act", neuron_axis=3), inputs)


def test_time_first_model_and_wrong_batch_axis():
    model = Net(lambda m, x: m.rnn(x)[0], rnn=nn.GRU(3, 4))
    with pytest.raises(ValueError, match="expects time first"):
        fit(model, "rnn", 3 * torch.randn(20, 5, 3))
    with pytest.raises(ValueError, match="batch_axis=1"):
        fit(model, Site("rnn", batch_axis=1), torch.randn(20, 5, 3))


def test_layer_without_examples():
    model = Net(lambda m, x: x + m.positions(torch.arange(3)[None]), positions=nn.Embedding(3, 4))
    with pytest.raises(ValueError, match="no clear axis of examples"):
        fit(model, "positions", torch.randn(9, 3, 4))


def test_too_wide_is_refused_at_once():
    with pytest.raises(ValueError, match=r"32,?768"):
        fit(nn.Sequential(nn.Linear(1, 200_000)), "0", torch.randn(4, 1))


def test_empty_single_and_broken_data(network):
    model, inputs, _ = network
    with pytest.raises(ValueError, match="empty"):
        fit(model, "1", inputs[:0])
    with pytest.raises(ValueError, match="at least 2 rows"):
        fit(model, "1", inputs[:1])
    for broken in (torch.nan, torch.inf):
        with pytest.raises(ValueError, match=r"Example 137 gives NaN or infinite.*'1'"):
            fit(model, "1", inputs.index_fill(0, torch.tensor(137), broken))
    with pytest.raises(TypeError, match="modality"):
        fit(model, "1", ["some", "text"])


def test_failed_fit_keeps_the_earlier_one(concepts):
    units = concepts.units
    with pytest.raises(ValueError, match="NaN"):
        concepts.fit(torch.full((9, 4), torch.nan))
    assert concepts.units is units


def test_use_before_fit(network, tmp_path):
    model, inputs, _ = network
    concepts = LayerConceptGraph(model, "1")
    uses = [lambda: concepts.units, lambda: concepts.graph, lambda: concepts.save(tmp_path / "fit")]
    uses += [
        lambda use=use: use(inputs) for use in (concepts.transform, concepts.prototypes, concepts.attribute)
    ]
    for use in uses:
        with pytest.raises(ValueError, match="Call fit"):
            use()


@pytest.mark.parametrize("discovery", [GraphCommunities(), GraphCommunities.paper()])
def test_no_edges_gives_a_usable_empty_result(discovery, tmp_path):
    torch.manual_seed(0)
    model, inputs = nn.Sequential(nn.Identity(), nn.Linear(6, 2)), torch.randn(50, 6)
    with pytest.warns(UserWarning, match="no edges"):
        concepts = fit(model, "0", inputs, discovery=discovery)
    concepts.save(tmp_path / "fit")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        concepts = LayerConceptGraph.load(tmp_path / "fit", model)
    assert concepts.units.membership.tolist() == [-1] * 6
    assert concepts.prototypes(inputs) == []
    assert concepts.transform(inputs).shape == (50, 0)
    for method in ("gradient", "conductance", "ablation"):
        assert concepts.attribute(inputs, target=0, method=method).shape == (50, 0)


def test_list_layers():
    case = build("residual-call0")
    case.model.add_module("unused", nn.ReLU())
    table = list_layers(case.model, case.inputs)
    assert table.calls.to_dict() == {"first": 1, "second": 1, "relu": 2, "head": 1, "unused": 0}
    assert table.loc["relu", ["type", "shape", "neurons"]].tolist() == ["ReLU", (2, 8, 3, 3), 8]


@pytest.mark.parametrize("mix", [lambda x: x / x.abs().max(), lambda x: x[x[:, 0].argsort(descending=True)]])
def test_models_that_mix_or_sort_examples(network, mix):
    model, inputs, _ = network
    with pytest.raises(ValueError, match="depend on the rest of its batch"):
        fit(Net(lambda m, x: m.inner(mix(x)), inner=model), "inner.1", inputs)


def test_labels_among_the_inputs(network):
    with pytest.raises(TypeError, match="pass it as labels="):
        fit(network[0], "1", (network[1], torch.zeros(300)))


def test_an_unused_output_and_a_reused_module_are_not_explained_silently():
    case = build("LSTM-final-state")
    concepts = fit(case.model, "rnn", case.inputs)
    with pytest.warns(UserWarning, match=r"No ablation.*output="):
        concepts.attribute(case.inputs, target=0, method="ablation")
    case = build("residual-call0")
    with pytest.raises(ValueError, match="cannot tell its calls apart"):
        fit(case.model, case.layer, case.inputs).neuron_selector(0)
