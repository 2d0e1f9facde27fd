"""Listing a model's layers, and choosing one or several through which the decision passes."""

import math
from collections import defaultdict
from dataclasses import dataclass

import pandas as pd
from torch import nn

from ..data.batch import Batch
from .layer import Layer, Site
from .model import Model, named_layers
from .tracing import ModuleCall, trace_calls

LARGE_STACK = 0.4  # A stack of blocks counts if it has this share of the weights of the largest.
MAX_LAYERS, MAX_STAGES = 4, 3
PASS_THROUGH = (nn.Identity, nn.Flatten, nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)


@dataclass(frozen=True)
class LayerChoice:
    site: Site
    reason: str


def layer_table(model: Model, batch: Batch) -> pd.DataFrame:
    """Every layer's type, the shape and the neurons of its first output, and its number of calls."""
    if model.root is None:
        raise TypeError("Layers can be listed only for an nn.Module. Pass the model instead of a function.")
    outputs = defaultdict(list)
    for call in trace_calls(model, batch):
        outputs[call.name].append((call.shape or None, None if call.axis is None else call.shape[call.axis]))
    rows = [
        (name, type(module).__name__, *(outputs[name] or [(None, None)])[0], len(outputs[name]))
        for name, module in named_layers(model.root).items()
        if name
    ]
    table = pd.DataFrame(rows, columns=["layer", "type", "shape", "neurons", "calls"])
    return table.astype({"neurons": "Int64"}).set_index("layer")


class _Architecture:
    """The candidate layers of a transformer, a convolutional network and any other model, from one traced pass."""

    def __init__(self, model: Model, batch: Batch) -> None:
        assert model.root is not None
        self.layers = named_layers(model.root)
        calls = trace_calls(model, batch)
        self.calls = [call for call in calls if call.shape and not isinstance(call.module, PASS_THROUGH)]
        self.weighted = [
            call
            for call in sorted(self.calls, key=lambda call: call.started)
            if any(weight.ndim > 1 for weight in call.module.parameters(recurse=False))
        ]
        if len(self.weighted) < 2:
            raise ValueError(
                "No hidden layer was found: fewer than two modules with weights were seen to run. Name one with "
                "layer=...; list_layers(model, inputs) shows them all."
            )
        self.head = self.weighted[-1]

    def choice(self, call: ModuleCall, reason: str, use_input: bool = False) -> LayerChoice:
        same = [other for other in self.calls if other.name == call.name]
        number = same.index(call) if len(same) > 1 else None
        return LayerChoice(Site(call.name, call=number, use_input=use_input), reason)

    def input_of(self, reader: ModuleCall, reason: str) -> LayerChoice:
        for call in reversed(self.calls):
            if call.is_bare and call.ended <= reader.started and call.gives is reader.takes:
                return self.choice(call, reason)
        return self.choice(reader, reason, use_input=True)

    def blocks(self) -> list[ModuleCall]:
        """The first large stack of like blocks that keep the shape of a sequence, if there is one."""
        groups = defaultdict(list)
        for call in self.calls:
            parent = call.name.rpartition(".")[0]
            n_weighted = sum(bool(list(part.parameters(recurse=False))) for part in call.module.modules())
            in_a_list = isinstance(self.layers[parent], nn.ModuleList | nn.Sequential | nn.ModuleDict)
            if n_weighted > 1 and in_a_list and len(call.shape) > 2 and call.axis == len(call.shape) - 1:
                groups[parent, type(call.module), call.shape].append(call)
        stacks = [group for group in groups.values() if len(group) > 1]
        sizes = [sum(x.numel() for call in stack for x in call.module.parameters()) for stack in stacks]
        large = (stack for stack, size in zip(stacks, sizes, strict=True) if size >= LARGE_STACK * max(sizes))
        return next(large, [])

    def residual_streams(self, sixths: list[int]) -> list[LayerChoice]:
        """Those that lie so many sixths of the way up the blocks."""
        blocks, reason = (
            self.blocks(),
            "the residual stream after block {} of {}, which all later blocks read",
        )
        depths = sorted({math.ceil(sixth * len(blocks) / 6) for sixth in sixths} - {0})
        return [self.choice(blocks[depth - 1], reason.format(depth, len(blocks))) for depth in depths]

    def feature_maps(self) -> list[ModuleCall]:
        """Calls stand in the order in which they end, so the last of these is also the outermost."""
        before_head = [call for call in self.calls if call.ended <= self.head.started and call.is_bare]
        return [call for call in before_head if call.axis == 1 and math.prod(call.shape[2:]) > 1]

    def stages(self) -> list[LayerChoice]:
        """For each size of map, the last output of the largest module that gives it. No short cut passes that."""
        by_size: dict[str, ModuleCall] = {}
        for call in self.feature_maps():
            size = " x ".join(map(str, call.shape[2:]))
            if size not in by_size or call.name.count(".") <= by_size[size].name.count("."):
                by_size[size] = call
        sizes = sorted(by_size, key=lambda size: by_size[size].ended)[-MAX_STAGES:]
        return [self.choice(by_size[size], f"the convolutional stage of size {size}") for size in sizes]

    def hidden_layers(self) -> list[LayerChoice]:
        """What the modules with weights read, after the first. They are spread evenly, and end with the head's."""
        readers = list({call.takes: call for call in self.weighted}.values())[1:]
        readers = [call for call in readers if not isinstance(call.module, nn.Embedding | nn.EmbeddingBag)]
        depths = {math.ceil(step * len(readers) / MAX_LAYERS) for step in range(1, MAX_LAYERS + 1)} - {0}
        chosen = [readers[depth - 1] for depth in sorted(depths)]
        return [self.input_of(call, f"the hidden layer that {call.name!r} reads") for call in chosen]


def choose_layer(model: Model, batch: Batch) -> tuple[Layer, str]:
    """The layer, and why it was chosen."""
    architecture = _Architecture(model, batch)
    streams, maps = architecture.residual_streams([4]), architecture.feature_maps()
    if streams:
        choice = streams[0]
    elif maps:
        choice = architecture.choice(maps[-1], "the last convolutional stage that still has positions")
    else:
        choice = architecture.input_of(
            architecture.head, "the last hidden layer, which the output layer reads"
        )
    return Layer.find(model, choice.site), choice.reason


def choose_layers(model: Model, batch: Batch) -> list[LayerChoice]:
    """Up to four layers for a circuit, in the order in which they run."""
    architecture = _Architecture(model, batch)
    streams, stages = architecture.residual_streams([2, 3, 4, 5]), architecture.stages()
    return streams or (stages if len(stages) > 1 else architecture.hidden_layers() or stages)
