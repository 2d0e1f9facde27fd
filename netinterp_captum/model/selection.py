"""Finding one tensor in what a module takes or returns, and putting another in its place."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

Step = int | str
Path = tuple[Step, ...]


def children_of(value: Any) -> dict[Step, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, tuple | list) and not isinstance(value, PackedSequence):
        return dict(enumerate(value))
    return {}


def candidates(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Every floating-point tensor or packed sequence inside ``value``."""
    if isinstance(value, PackedSequence) or (isinstance(value, Tensor) and value.is_floating_point()):
        yield path, value
    for step, child in children_of(value).items():
        yield from candidates(child, (*path, step))


def _leads_with_hidden_state(module: nn.Module) -> bool:
    """PyTorch's own layers and Hugging Face's blocks put the hidden state first."""
    if isinstance(module, nn.RNNBase | nn.RNNCellBase | nn.MultiheadAttention):
        return True
    return type(module).__module__.startswith(("transformers.", "torch.nn.modules.transformer"))


def choose(value: Any, wanted: Step | Path | None, module: nn.Module, label: str) -> Path:
    """The path to the tensor that is meant."""
    found = dict(candidates(value))
    if not found:
        raise ValueError(
            f"Layer {label} has no floating-point tensor there, only a {type(value).__name__}. "
            "Choose another layer, or its other side with Site(layer, use_input=...)."
        )
    if wanted is not None:
        path: Path = ()
        inner = value
        for step in wanted if isinstance(wanted, tuple) else (wanted,):
            steps = list(children := children_of(inner))
            key = steps[step] if isinstance(step, int) and -len(steps) <= step < len(steps) else step
            path, inner = (*path, key), children.get(key)
        if path in found:
            return path
        problem = f"has no tensor at output={wanted!r}"
    else:
        depth = min(map(len, found))
        outermost = [path for path in found if len(path) == depth]
        if len({id(found[path]) for path in outermost}) == 1 or _leads_with_hidden_state(module):
            return outermost[0]
        problem = "holds several tensors"
    options = ", ".join(
        f"output={(path[0] if len(path) == 1 else path or None)!r} for shape {tuple(tensor.data.shape)}"
        for path, tensor in found.items()
    )
    raise ValueError(f"Layer {label} {problem}. Say which with Site(layer, output=...): {options}.")


def pick(value: Any, path: Path) -> Any:
    return pick(value[path[0]], path[1:]) if path else value


def swap(value: Any, old: Any, new: Any) -> Any:
    """``value`` with ``new`` wherever it held ``old``: self-attention takes one tensor three times."""
    if value is old:
        return new
    children = children_of(value)
    swapped = {step: swap(child, old, new) for step, child in children.items()}
    if all(swapped[step] is child for step, child in children.items()):
        return value
    if isinstance(value, tuple):
        return getattr(value, "_make", type(value))(swapped.values())
    changed = copy.copy(value)
    for step, child in swapped.items():
        changed[step] = child
    return changed
