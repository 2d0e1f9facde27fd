"""Choosing a layer through which the decision passes, from one traced pass."""

from collections import defaultdict
from dataclasses import dataclass

from torch import nn

from ..data.batch import Batch
from .layer import Layer
from .model import Model
from .site import Site, named_layers
from .survey import Call, trace_calls

MAJOR = 0.4  # of the weights in the largest stack of blocks
PASS_ON = (nn.Identity, nn.Flatten, nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)


@dataclass(frozen=True)
class Choice:
    site: Site
    reason: str


def _weights(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def _residual_stream(calls: list[Call], layers: dict[str, nn.Module]) -> Choice | None:
    """Two thirds up the first large stack of like blocks that keep the shape of a sequence."""
    stacks: dict[object, list[Call]] = defaultdict(list)
    for call in calls:
        parent, block = call.name.rpartition(".")[0], layers[call.name]
        is_block = sum(any(True for _ in each.parameters(recurse=False)) for each in block.modules()) > 1
        in_a_list = isinstance(layers[parent], nn.ModuleList | nn.Sequential | nn.ModuleDict)
        if is_block and in_a_list and len(call.shape) > 2 and call.axis == len(call.shape) - 1:
            stacks[parent, type(block), call.shape].append(call)
    sizes = {
        key: sum(_weights(layers[each.name]) for each in stack)
        for key, stack in stacks.items()
        if len(stack) > 1
    }
    for key, size in sizes.items():
        if size >= MAJOR * max(sizes.values()):
            stack = stacks[key]
            depth = -(-2 * len(stack) // 3)
            reason = f"the residual stream after block {depth} of {len(stack)}, which all later blocks read"
            return Choice(_site(stack[depth - 1], calls), reason)
    return None


def _last_feature_map(calls: list[Call], head: Call) -> Choice | None:
    """Calls stand in the order in which they end, so the last before the head is also the outermost."""
    maps = [
        call
        for call in calls
        if call.ended <= head.started
        and call.is_bare
        and call.axis == 1
        and max(call.shape[2:], default=1) > 1
    ]
    return (
        Choice(_site(maps[-1], calls), "the last convolutional stage that still has positions")
        if maps
        else None
    )


def _last_hidden_layer(calls: list[Call], head: Call) -> Choice:
    reason = "the last hidden layer, which the output layer reads"
    makers = [
        call for call in calls if call.is_bare and call.ended <= head.started and call.gives is head.takes
    ]
    return Choice(_site(makers[-1], calls) if makers else _site(head, calls, use_input=True), reason)


def _site(call: Call, calls: list[Call], use_input: bool = False) -> Site:
    same = [each for each in calls if each.name == call.name]
    return Site(call.name, call=same.index(call) if len(same) > 1 else None, use_input=use_input)


def choose_layer(model: Model, batch: Batch) -> tuple[Layer, str]:
    """The layer, and why it was chosen."""
    assert model.root is not None
    calls = [
        call for call in trace_calls(model, batch) if call.shape and not isinstance(call.module, PASS_ON)
    ]
    weighted = [
        call for call in calls if any(weight.ndim > 1 for weight in call.module.parameters(recurse=False))
    ]
    if len(weighted) < 2:
        raise ValueError(
            "No hidden layer was found: fewer than two modules with weights were seen to run. Name one with "
            "layer=...; list_layers(model, inputs) shows them all."
        )
    head = max(weighted, key=lambda call: call.started)
    choice = (
        _residual_stream(calls, named_layers(model.root))
        or _last_feature_map(calls, head)
        or _last_hidden_layer(calls, head)
    )
    return Layer.find(model, choice.site), choice.reason
