"""Naming the tensor to study."""

import difflib
from dataclasses import KW_ONLY, dataclass

from torch import nn

from .model import unwrapped
from .selection import Step


@dataclass(frozen=True)
class Site:
    """Says which tensor is meant, where the module alone does not.

    Args:
        layer: A module, or its dotted name in the model.
        output: Which of several outputs: an index, a key, or a tuple of them. ``(1, 0)`` is an LSTM's ``h_n``.
            With ``use_input``, which argument: its position or its keyword.
        call: Which call, from 0, of a module that runs several times in one pass. -1 is the last.
        neuron_axis: The axis that holds the neurons.
        batch_axis: The axis that holds the examples.
        use_input: Study what goes into the module instead of what comes out.

    Example:
        >>> site = Site("layer4.0.relu", call=1)
    """

    layer: nn.Module | str
    _: KW_ONLY
    output: Step | tuple[Step, ...] | None = None
    call: int | None = None
    neuron_axis: int | None = None
    batch_axis: int | None = None
    use_input: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.layer, nn.Module | str):
            raise TypeError(
                f"A layer is one module, its dotted name or a Site, not a {type(self.layer).__name__}. "
                "Make one LayerConceptGraph for each layer."
            )


def named_layers(root: nn.Module) -> dict[str, nn.Module]:
    """The model's modules, under the names that they have without ``torch.compile``."""
    return {_plain(name): module for name, module in root.named_modules(remove_duplicate=False)}


def _plain(name: str) -> str:
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def find_layer(root: nn.Module | None, layer: nn.Module | str) -> tuple[nn.Module, str | None]:
    """The module, and its name where the model is known."""
    layers = {} if root is None else named_layers(root)
    if isinstance(layer, nn.Module):
        module = unwrapped(layer)
        return module, next((name for name, other in layers.items() if other is module), None)
    if root is None:
        raise ValueError(
            f"Layer {layer!r} cannot be looked up, because forward_func is a function and not a module. "
            f"Pass the module itself, as in model.get_submodule({layer!r})."
        )
    for name in (_plain(layer), _plain(layer).removeprefix("module.")):
        if name in layers:
            return layers[name], name
    endings = [name for name in layers if name.endswith(f".{layer}")]
    near = endings[:3] or difflib.get_close_matches(layer, layers, n=3, cutoff=0.5)
    hint = f" Did you mean {' or '.join(map(repr, near))}?" if near else ""
    raise ValueError(f"The model has no layer {layer!r}.{hint} list_layers(model, inputs) shows them all.")
