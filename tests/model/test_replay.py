"""Running a batch again from a layer gives what a whole pass with the same edit gives."""

import copy
import threading

import pytest
import torch
from torch import nn

from netinterp_captum import GraphCommunities, LayerConceptGraph, Site
from netinterp_captum.model.replay import Replayer
from tests.zoo import CASES, Net, build

WIDTH = 6


def edit(rows):
    return rows.flip(-1) / 2


def hook_point_and_batches(model, layer, inputs):
    concepts = LayerConceptGraph(model, layer, discovery=GraphCommunities.paper()).fit(inputs)
    return concepts.fitted.hook_point, concepts.encode(inputs).split(16)[:3]


def blocks(count):
    return [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(count)]


def skips(net, x):
    """As a U-Net does, it reads every block's output, not only the last one's."""
    outputs = [x]
    for block in net.stack:
        outputs.append(block(outputs[-1]))
    return sum(weight * output for weight, output in enumerate(outputs))


def overwrites(net, x):
    early = net.stack[0](x)
    early += net.stack[1](early)
    return early.mul_(net.stack[2](early))


def shares_a_module(net, x):
    return net.stack[0](net.stack[2](net.stack[1](net.stack[0](x))))


def keeps_state(net, x):
    """A lower module leaves something in an argument, as a transformer's block does in its cache."""
    cache = []
    return net.stack[1](net.noting(x, cache)) + sum(cache)


def passes_a_lock(net, x):
    """No copy can be made of what a lower module returns."""
    return net.stack[1](net.locking(net.stack[0](x))[0])


def noting(net, x, cache):
    cache.append(net.inner(x))
    return x.sin()


@pytest.mark.parametrize("name", CASES)
def test_the_zoo_s_outputs_are_their_twins(name):
    case = build(name)
    hook_point, batches = hook_point_and_batches(case.model, case.layer, case.inputs)
    replayer = Replayer(hook_point)
    for batch in batches:
        with torch.no_grad():
            output, _, _, run = replayer.start(batch)
            rows = case.lower(*batch.args)
            for actual, layer in [(output, rows), (run(edit), edit(rows)), (run(edit), edit(rows))]:
                expected = case.upper(layer, *batch.args)
                torch.testing.assert_close(actual.float(), expected, atol=case.tolerance, rtol=case.tolerance)
            taken = torch.tensor([2, 2, 0, 5, 1])
            expected = case.upper(edit(case.lower(*batch.take(taken).args)), *batch.take(taken).args)
            actual = run(edit, taken).float()
            torch.testing.assert_close(actual, expected, atol=case.tolerance, rtol=case.tolerance)


@pytest.mark.parametrize("forward", [skips, overwrites, shares_a_module, keeps_state, passes_a_lock])
@pytest.mark.parametrize(
    "container", [nn.ModuleList, lambda some: nn.Sequential(*some)], ids=["list", "sequence"]
)
@pytest.mark.parametrize("use_input", [False, True])
def test_awkward_models_give_what_a_plain_hook_gives(forward, container, use_input):
    torch.manual_seed(0)
    model = Net(forward, stack=container(blocks(3)), noting=Net(noting, inner=blocks(1)[0]))
    model.locking = Net(lambda _, x: (x.sin(), threading.Lock()))
    inputs = torch.randn(200, 2) @ torch.randn(2, WIDTH)
    hook_point, batches = hook_point_and_batches(model, Site("stack.1", use_input=use_input), inputs)
    replayer, layer = Replayer(hook_point), model.stack[1]
    for batch in batches:
        with torch.no_grad():
            run = replayer.start(batch)[3]
            outputs = [run(edit), run(edit)]
            if use_input:
                hook = layer.register_forward_pre_hook(lambda _, args: edit(args[0]))
            else:
                hook = layer.register_forward_hook(lambda _, __, rows: edit(rows))
            with hook:
                torch.testing.assert_close(outputs, [model(*batch.args)] * 2)


def test_the_lower_modules_do_not_run_again_and_the_model_is_unchanged():
    torch.manual_seed(0)
    model, calls = nn.Sequential(*blocks(3), nn.Dropout()).train(), []
    hook_point, batches = hook_point_and_batches(model, "1", torch.randn(200, 2) @ torch.randn(2, WIDTH))
    model[0][0].register_forward_hook(lambda *_: calls.append(1))
    before = [{name: copy.copy(value) for name, value in vars(module).items()} for module in model.modules()]
    run = Replayer(hook_point).start(batches[0])[3]
    calls.clear()
    with torch.no_grad():
        torch.testing.assert_close(run(edit), model[2](edit(model[1](model[0](*batches[0].args)))))
    assert len(calls) == 1  # That of the line above's own pass.
    taken = torch.tensor([3, 3, 1])
    torch.testing.assert_close(run(edit, taken), run(edit)[taken])
    assert len(calls) == 1
    assert [vars(module) for module in model.modules()] == before
