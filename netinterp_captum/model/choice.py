"""Choosing one layer or several through which the decision passes, from one traced pass."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from torch import nn

from ..data.batch import Batch
from .layer import Layer
from .model import Model
from .site import Site, named_layers
from .survey import Call, trace_calls

MAJOR = 0.4  # of the weights in the largest stack of blocks
MAX_LAYERS, MAX_STAGES = 4, 3
PASS_ON = (nn.Identity, nn.Flatten, nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)


@dataclass(frozen=True)
class Choice:
    site: Site
    reason: str


def _weights(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def _stack(calls: list[Call], layers: dict[str, nn.Module]) -> list[Call]:
    """The first large stack of like blocks that keep the shape of a sequence, if there is one."""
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
    return next((stacks[key] for key, size in sizes.items() if size >= MAJOR * max(sizes.values())), [])


def _residual_streams(calls: list[Call], stack: list[Call], sixths: Iterable[int]) -> list[Choice]:
    """Those that lie so many sixths of the way up the stack."""
    return [
        Choice(
            _site(stack[depth - 1], calls),
            f"the residual stream after block {depth} of {len(stack)}, which all later blocks read",
        )
        for depth in sorted({-(-each * len(stack) // 6) for each in sixths} - {0})
    ]


def _feature_maps(calls: list[Call], head: Call) -> list[Call]:
    """Calls stand in the order in which they end, so the last before the head is also the outermost."""
    return [
        call
        for call in calls
        if call.ended <= head.started
        and call.is_bare
        and call.axis == 1
        and max(call.shape[2:], default=1) > 1
    ]


def _read_by(reader: Call, calls: list[Call], reason: str) -> Choice:
    makers = [
        call for call in calls if call.is_bare and call.ended <= reader.started and call.gives is reader.takes
    ]
    return Choice(_site(makers[-1], calls) if makers else _site(reader, calls, use_input=True), reason)


def _stages(calls: list[Call], maps: list[Call]) -> list[Choice]:
    """For each size of map, the last output of the largest module that gives it. No short cut passes that."""
    by_size: dict[tuple[int, ...], Call] = {}
    for call in maps:
        known = by_size.get(call.shape[2:])
        is_branch = known is not None and call.name.count(".") > known.name.count(".")
        by_size[call.shape[2:]] = known if known and is_branch else call
    return [
        Choice(_site(call, calls), f"the convolutional stage of size {' x '.join(map(str, call.shape[2:]))}")
        for call in sorted(by_size.values(), key=lambda call: call.ended)[-MAX_STAGES:]
    ]


def _hidden_layers(calls: list[Call], weighted: list[Call]) -> list[Choice]:
    """What the modules with weights read, after the first. Spread evenly, and the head's is among them."""
    readers = list({call.takes: call for call in sorted(weighted, key=lambda call: call.started)}.values())
    readers = [call for call in readers[1:] if not isinstance(call.module, nn.Embedding | nn.EmbeddingBag)]
    places = sorted({-(-each * len(readers) // MAX_LAYERS) - 1 for each in range(1, MAX_LAYERS + 1)} - {-1})
    return [_read_by(readers[i], calls, f"the hidden layer that {readers[i].name!r} reads") for i in places]


def _site(call: Call, calls: list[Call], use_input: bool = False) -> Site:
    same = [each for each in calls if each.name == call.name]
    return Site(call.name, call=same.index(call) if len(same) > 1 else None, use_input=use_input)


def _survey(model: Model, batch: Batch) -> tuple[list[Call], list[Call], list[Call]]:
    """The calls that matter, those of them that have weights, and the stack of blocks."""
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
    return calls, weighted, _stack(calls, named_layers(model.root))


def choose_layer(model: Model, batch: Batch) -> tuple[Layer, str]:
    """The layer, and why it was chosen."""
    calls, weighted, stack = _survey(model, batch)
    head = max(weighted, key=lambda call: call.started)
    if stack:
        (choice,) = _residual_streams(calls, stack, [4])
    elif maps := _feature_maps(calls, head):
        choice = Choice(_site(maps[-1], calls), "the last convolutional stage that still has positions")
    else:
        choice = _read_by(head, calls, "the last hidden layer, which the output layer reads")
    return Layer.find(model, choice.site), choice.reason


def choose_layers(model: Model, batch: Batch) -> list[Choice]:
    """Up to four layers for a circuit, in the order in which they run."""
    calls, weighted, stack = _survey(model, batch)
    if stack:
        return _residual_streams(calls, stack, [2, 3, 4, 5])
    stages = _stages(calls, _feature_maps(calls, max(weighted, key=lambda call: call.started)))
    return stages if len(stages) > 1 else _hidden_layers(calls, weighted) or stages
