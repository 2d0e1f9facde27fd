"""Naming the tensor to study, and finding it in a model."""

import difflib
import operator
from dataclasses import KW_ONLY, dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from ..base.failures import UnsuitableModel
from ..data.batch import Batch
from .hooks import intercept
from .model import Model, named_layers, uncompiled_name, unwrapped
from .outputs import Path, Step, children_of, find_tensors, unpack
from .tracing import trace_neuron_axes

READ_LAST = (nn.Linear, nn.RNNBase, nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
SPATIAL_MODULES = ("conv", "batchnorm", "instancenorm", "pooling")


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
    for name in (uncompiled_name(layer), uncompiled_name(layer).removeprefix("module.")):
        if name in layers:
            return layers[name], name
    endings = [name for name in layers if name.endswith(f".{layer}")]
    near = endings[:3] or difflib.get_close_matches(layer, layers, n=3, cutoff=0.5)
    hint = f" Did you mean {' or '.join(map(repr, near))}?" if near else ""
    raise ValueError(f"The model has no layer {layer!r}.{hint} list_layers(model, inputs) shows them all.")


def _input_axis(module: nn.Module) -> int | None:
    """The neuron axis that a standard module expects of its input."""
    if isinstance(module, READ_LAST) or (type(module) is nn.LayerNorm and len(module.normalized_shape) == 1):
        return -1
    return 1 if type(module).__module__.removeprefix("torch.nn.modules.") in SPATIAL_MODULES else None


def _leads_with_hidden_state(module: nn.Module) -> bool:
    """PyTorch's own layers and Hugging Face's blocks put the hidden state first."""
    if isinstance(module, nn.RNNBase | nn.RNNCellBase | nn.MultiheadAttention):
        return True
    return type(module).__module__.startswith(("transformers.", "torch.nn.modules.transformer"))


def tensor_path(value: Any, wanted: Step | Path | None, module: nn.Module, label: str) -> Path:
    """The path to the tensor that is meant, in what a module takes or returns."""
    tensors = dict(find_tensors(value))
    if not tensors:
        raise ValueError(
            f"Layer {label} has no floating-point tensor there, only a {type(value).__name__}. "
            "Choose another layer, or its other side with Site(layer, use_input=...)."
        )
    if wanted is None:
        depth = min(map(len, tensors))
        outermost = [path for path in tensors if len(path) == depth]
        if len({id(tensors[path]) for path in outermost}) == 1 or _leads_with_hidden_state(module):
            return outermost[0]
        problem = "holds several tensors"
    else:
        path: Path = ()
        for step in wanted if isinstance(wanted, tuple) else (wanted,):
            children = children_of(value)
            is_index = isinstance(step, int) and -len(children) <= step < len(children)
            key = list(children)[int(step)] if is_index else step
            path, value = (*path, key), children.get(key)
        if path in tensors:
            return path
        problem = f"has no tensor at output={wanted!r}"
    options = ", ".join(
        f"output={(path[0] if len(path) == 1 else path or None)!r} for shape {tuple(tensor.data.shape)}"
        for path, tensor in tensors.items()
    )
    raise ValueError(f"Layer {label} {problem}. Say which with Site(layer, output=...): {options}.")


@dataclass(frozen=True, eq=False)
class Layer:
    """A site, looked up in a model. Its ``name`` is None if the model is a function or does not hold it."""

    model: Model
    site: Site
    module: nn.Module
    name: str | None

    @classmethod
    def find(cls, model: Model, site: Site) -> "Layer":
        return cls(model, site, *find_layer(model.root, site.layer))

    @property
    def label(self) -> str:
        kind = type(self.module).__name__
        return kind if self.name is None else f"{self.name!r} ({kind})"

    def lineage(self) -> list[nn.Module]:
        """The module and those that contain it, outermost first."""
        if self.model.root is None or self.name is None:
            return [self.module]
        layers, parts = named_layers(self.model.root), self.name.split(".")
        return [layers[".".join(parts[:depth])] for depth in range(len(parts) + 1)]

    def tensor_in(self, value: Any) -> Any:
        return reduce(operator.getitem, tensor_path(value, self.site.output, self.module, self.label), value)

    def _never_called_error(self) -> ValueError:
        if any(
            isinstance(module, torch.jit.ScriptModule | torch.fx.GraphModule) for module in self.lineage()
        ):
            cause = "TorchScript and exported programs run without hooks. Pass the original nn.Module"
        elif isinstance(self.module, nn.ModuleList | nn.ModuleDict):
            cause = "it only holds other modules. Choose one of them"
        elif "NonDynamicallyQuantizable" in type(self.module).__name__:
            cause = "MultiheadAttention uses out_proj without calling it. Choose the attention module"
        elif self.name is None and self.model.root is not None:
            cause = "it is not part of this model. Pass the layer's name, or a module of the same copy"
        else:
            cause = (
                "it is on a branch that these inputs do not take, or its parent calls forward() directly. "
                "list_layers(model, inputs) shows the layers that run"
            )
        return UnsuitableModel(f"Layer {self.label} was never called: {cause}.")

    def which_call(self, n_calls: int) -> int:
        """The site's call, counted from 0, in a pass that calls the module ``n_calls`` times."""
        if n_calls == 0:
            raise self._never_called_error()
        call = self.site.call
        if (call is None and n_calls > 1) or not -n_calls <= (call or 0) < n_calls:
            times = "time" if n_calls == 1 else "times"
            raise UnsuitableModel(
                f"Layer {self.label} is called {n_calls} {times} in one forward pass. "
                f"Say which call is meant with Site(layer, call=...), from 0 to {n_calls - 1}."
            )
        return (call or 0) % n_calls

    def observe(self, batch: Batch) -> tuple[Tensor, int | None, int]:
        """A whole traced pass: the tensor, its neuron axis where that is certain, and the number of calls."""
        if isinstance(self.module, torch.jit.ScriptModule):
            raise self._never_called_error()
        seen: list[tuple[Tensor, int | None]] = []

        def record(value: Any) -> Any:
            tensor = self.tensor_in(value)
            axis = -1 if isinstance(tensor, PackedSequence) else axes.get(tensor)
            if self.site.use_input or (axis is None and self.site.output is None):
                axis = _input_axis(self.module) or axis
            seen.append((unpack(tensor)[0].clone(), axis))
            return value

        with (
            torch.no_grad(),
            intercept(self.module, self.site.use_input, record),
            trace_neuron_axes() as axes,
        ):
            try:
                self.model(batch)
            except TypeError as error:
                if "positional argument" not in str(error):
                    raise
                raise TypeError(
                    f"The model was given {len(batch.args)} inputs: {error}. If one is the label, pass it as labels= "
                    "or set last_is_label=True; if a data set's last item is an input, set last_is_label=False."
                ) from error
        return *seen[self.which_call(len(seen))], len(seen)
