"""Every kind of layer gives what its plain twin gives."""

import numpy as np
import pytest
import torch
from torch import nn

from netinterp_captum import GraphCommunities, LayerConceptGraph, Site, find_units
from netinterp_captum.data.batch import Batch
from netinterp_captum.model.hook_point import HookPoint, editing, run_edited
from netinterp_captum.model.layer import Layer
from netinterp_captum.model.model import Model
from tests.zoo import CASES, build

B = 8


@pytest.fixture(scope="module", params=CASES)
def fitted(request):
    case = build(request.param)
    concepts = LayerConceptGraph(case.model, case.layer, discovery=GraphCommunities.paper())
    return case, concepts.fit(case.inputs, batch_size=B), tuple(x[:B] for x in case.inputs)


def close(actual, expected, case):
    scale = float(expected.detach().abs().max())
    torch.testing.assert_close(actual.float(), expected.detach(), rtol=0, atol=case.tolerance * max(1, scale))


def by_unit(cells, concepts):
    return torch.stack([cells[..., unit.neurons.tolist()].flatten(1).sum(1) for unit in concepts.units], 1)


def twin_gradient(case, inputs):
    h = case.lower(*inputs).detach().requires_grad_()
    return h.detach(), torch.autograd.grad(case.upper(h, *inputs)[:, 1].sum(), h)[0]


def test_graph_scores_and_prototypes(fitted):
    case, concepts, _ = fitted
    h = case.lower(*case.inputs).detach()
    real = torch.ones(h.shape[:-1], dtype=torch.bool) if case.real is None else case.real
    twin = find_units(h[real], GraphCommunities.paper())
    assert len(twin) > 0
    np.testing.assert_allclose(concepts.graph.adjacency.toarray(), twin.graph.adjacency.toarray(), atol=0.01)
    np.testing.assert_array_equal(concepts.units.membership, twin.membership)

    scores = twin.transform(h).masked_fill(~real[..., None], -torch.inf)
    peaks = scores.reshape(len(h), -1, len(twin)).amax(1)
    close(concepts.transform(case.inputs), peaks, case)
    for unit in concepts.units:
        close(
            torch.tensor([prototype.score for prototype in unit.prototypes]),
            peaks[:, unit.index].topk(10).values,
            case,
        )
        best = unit.prototypes[0]
        cell = () if best.position is None else np.atleast_1d(best.position)
        close(torch.tensor(best.score), scores[(best.index, *cell, unit.index)], case)


def test_gradient(fitted):
    case, concepts, inputs = fitted
    h, gradient = twin_gradient(case, inputs)
    close(concepts.attribute(inputs, target=1, method="gradient")[0], by_unit(h * gradient, concepts), case)


def test_ablation(fitted):
    case, concepts, inputs = fitted
    h = case.lower(*inputs)
    drops = [
        case.upper(h, *inputs)[:, 1]
        - case.upper(h.index_fill(-1, torch.tensor(unit.neurons), 0), *inputs)[:, 1]
        for unit in concepts.units
    ]
    close(concepts.attribute(inputs, target=1, method="ablation")[0], torch.stack(drops, 1), case)


def test_conductance(fitted):
    case, concepts, (x, *rest) = fitted
    alphas = (np.polynomial.legendre.leggauss(6)[0] + 1) / 2
    path = [twin_gradient(case, (float(alpha) * x, *rest)) for alpha in alphas]
    cells = sum((path[i + 1][0] - path[i][0]) * path[i][1] for i in range(5))
    shares = concepts.attribute((x, *rest), target=1, method="conductance", n_steps=5)[0]
    close(shares, by_unit(cells, concepts), case)


def test_one_scope_edits_several_sites_in_order():
    torch.manual_seed(0)
    model, inputs = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 5), nn.Linear(5, 2)), torch.randn(6, 3)
    batch = Batch.of(inputs)
    first, second = (HookPoint.calibrate(Layer.find(Model(model), Site(name)), batch) for name in "01")
    edits, expected = (
        {second: lambda x: x + 1, first: torch.relu},
        model[2](model[1](model[0](inputs).relu()) + 1),
    )
    torch.testing.assert_close(run_edited(edits, batch), expected)
    with editing(edits):
        torch.testing.assert_close(model(inputs), expected)
    assert not any(layer._forward_hooks for layer in model)
