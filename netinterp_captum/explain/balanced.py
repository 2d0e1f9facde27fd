"""The balanced gradient: a backward pass in which norms' divisors, gates and attention weights are constants.

The model runs as it always does. The rules are then attached to the graph that autograd recorded, and go with
it. So a norm or an attention that a model writes out by hand is seen for what it is.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..base.failures import call_model
from .balanced_rules import GATES, LINEAR, LINEAR_FAMILIES, PRODUCTS, READOUTS, RULES, Rule

IN_PLACE = re.compile(r"[a-z0-9_]*[a-z0-9]_|__i(mul|truediv|pow)__")
NO_ARITHMETIC = re.compile("(copy|detach|requires_grad|squeeze|unsqueeze|t|transpose|as_strided)_")

Gradients = Sequence[Tensor | None]


@dataclass(frozen=True)
class _Step:
    """An operation that depends on the source.

    Attributes:
        inputs: By their place, its inputs that do too, each with the share of its gradient that it gets.
        gate: How much of a gate its result is: 0 for a signal.
    """

    name: str
    inputs: dict[int, tuple[Any, float]]
    gate: int


def _name(node: Any) -> str:
    name = re.sub(r"^.*::|Backwards?\d*$", "", node.name())
    if name == "Pow" and not isinstance(getattr(node, "_saved_exponent", None), int | float):
        return "PowOfTensor"
    return name


def _is_attention(name: str) -> bool:
    return name.startswith("ScaledDotProduct")


def _step(node: Any, steps: dict[Any, _Step]) -> _Step | None:
    children = {place: child for place, (child, _) in enumerate(node.next_functions) if child in steps}
    if not children:
        return None
    gates = {place: steps[child].gate for place, child in children.items()}
    name, shares = _name(node), dict.fromkeys(children, 1.0)
    if _is_attention(name) and 2 in children:
        shares = {place: float(place == 2) for place in children}
    elif name == "Div" and len(children) == 2:
        shares[1] = 0.0
    elif name in PRODUCTS and set(PRODUCTS[name]) <= set(children):
        one, other = PRODUCTS[name]
        shares[one] = 0.5 if gates[one] == gates[other] else float(gates[one] < gates[other])
        shares[other] = 1 - shares[one]
    if (name == "Pow" and node._saved_exponent < 0) or (name == "Div" and 0 not in children):
        gate = GATES["Reciprocal"]
    elif name in LINEAR or name in ("Mul", "Div"):  # A gate stays one until it meets weights or a signal.
        gate = min(gates[place] for place in children if shares[place])
    else:
        gate = GATES.get(name, 0)
    return _Step(name, {place: (child, shares[place]) for place, child in children.items()}, gate)


def graph_steps(last: Any, source: Tensor) -> dict[Any, _Step]:
    """Each comes after its inputs. A loop, since graphs run deeper than Python's recursion."""
    steps: dict[Any, _Step] = {}
    seen, stack = {None}, [last]
    while stack:
        node = stack.pop()
        if node in seen:
            continue
        waiting = [child for child, _ in node.next_functions if child not in seen]
        if waiting:
            stack += [node, *waiting]
            continue
        seen.add(node)
        is_source = getattr(node, "variable", None) is source
        step = _Step("AccumulateGrad", {}, 0) if is_source else _step(node, steps)
        if step is not None:
            steps[node] = step
    return steps


def _shared(shares: dict[int, float], plain: Gradients, _: Gradients) -> Gradients:
    gradients = list(plain)
    for place, share in shares.items():
        gradient = plain[place]
        gradients[place] = gradient * share if share and gradient is not None else None
    return tuple(gradients)


def _ruled(rule: Rule, node: Any, plain: Gradients, received: Gradients) -> Gradients:
    if plain[0] is None or received[0] is None:
        return plain
    return rule(node, received[0], plain[0]).to(plain[0]), *plain[1:]


def _is_balanced(step: _Step) -> bool:
    if _is_attention(step.name):
        return 2 in step.inputs
    if step.name == "Div":
        return 0 in step.inputs
    if step.name in RULES:
        return set(step.inputs) == {0}
    return step.name in LINEAR or step.name in PRODUCTS or step.name.startswith(LINEAR_FAMILIES)


class InPlaceInSight(TorchFunctionMode):
    """For the forward pass. Autograd hides which operation changed a view in place, so it runs on a copy instead."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        in_place = kwargs.get("inplace") is True or (
            IN_PLACE.fullmatch(name) and not NO_ARITHMETIC.fullmatch(name)
        )
        view = args[0] if args else None
        if in_place and isinstance(view, Tensor) and view._base is not None and view.requires_grad:
            copies = [argument.clone() if argument is view else argument for argument in args]
            return view.copy_(call_model(func, *copies, **kwargs))
        return call_model(func, *args, **kwargs)


@contextmanager
def balanced(output: Tensor, source: Tensor) -> Iterator[list[str] | None]:
    """Inside, backward passes between ``output`` and the leaf ``source`` are balanced.

    Yields the names of the operations on the way that have no rule. They pass on their plain gradient.
    Yields None if there is no way.
    """
    unknown: set[str] = set()
    feeds_weights = {output.grad_fn: False}  # Holds the nodes that the gradient reaches.
    steps = graph_steps(output.grad_fn, source)
    with ExitStack() as hooks:
        for node, step in reversed(steps.items()):
            if node not in feeds_weights:
                continue
            has_weights = feeds_weights[node] or (step.name in PRODUCTS and step.name != "Mul")
            for child, share in step.inputs.values():
                if share:
                    feeds_weights[child] = has_weights or feeds_weights.get(child, False)
            if not _is_balanced(step):
                if feeds_weights[node] or step.name not in READOUTS:
                    unknown.add(step.name)
            elif step.name in RULES:
                hooks.enter_context(node.register_hook(partial(_ruled, RULES[step.name], node)))
            elif any(share != 1 for _, share in step.inputs.values()):
                shares = {place: share for place, (_, share) in step.inputs.items()}
                hooks.enter_context(node.register_hook(partial(_shared, shares)))
        yield sorted(unknown) if steps else None
