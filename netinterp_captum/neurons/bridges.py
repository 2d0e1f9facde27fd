"""Units in the forms that Captum's own classes take."""

from collections.abc import Callable, Sequence

import torch
from captum.concept import Concept
from torch import Tensor

from ..data.batch import Batch
from ..model.hook_point import HookPoint
from ..model.model import Model
from ..units.concept_units import ConceptUnit, ConceptUnits


def _require_one_call(hook_point: HookPoint) -> None:
    if hook_point.n_calls > 1:
        raise ValueError(
            f"Layer {hook_point.layer.label} is called {hook_point.n_calls} times, and "
            "Captum's classes cannot tell its calls "
            "apart. Use attribute(), or a module that runs once."
        )


def layer_mask(hook_point: HookPoint, units: ConceptUnits) -> Tensor:
    _require_one_call(hook_point)
    groups = torch.from_numpy(units.membership)
    shape = [-1 if axis == hook_point.layout.neuron_axis else 1 for axis in range(hook_point.ndim)]
    return groups.masked_fill(groups < 0, len(units)).view(shape)


def neuron_selector(
    hook_point: HookPoint, unit: ConceptUnit
) -> Callable[[Tensor | Sequence[Tensor]], Tensor]:
    _require_one_call(hook_point)
    if hook_point.layout.folded is not None:
        raise ValueError(
            f"Layer {hook_point.layer.label} folds examples and positions into one axis, which Captum's neuron methods "
            "cannot take apart. Use attribute() instead."
        )
    neurons = torch.tensor(unit.neurons)

    def select(output: Tensor | Sequence[Tensor]) -> Tensor:
        values = hook_point.layout.canonical(hook_point.layer.tensor_in(output), -1)
        return values[..., neurons].flatten(1).sum(1)

    return select


def concept(model: Model, unit: ConceptUnit, batch: Batch, concept_id: int) -> Concept:
    """The name ends up in the paths of TCAV's cache, so it holds nothing from the data but a checksum."""
    batch = model.placed(batch)
    main, order = batch.inputs[batch.main], model.parameter_names
    # TCAV passes inputs by position, and a tokenizer's order is not the model's.
    keys = sorted(batch.inputs, key=lambda key: -1 if isinstance(key, int) else [*order, key].index(key))
    inputs = tuple(batch.inputs[key] for key in keys)
    # TCAV finds stale activations by name, and unit 3 of another fit is another concept.
    name = f"unit{unit.index}_{hash(tuple(best.index for best in unit.prototypes) + main.shape) % 16**8:08x}"
    return Concept(concept_id, name, [main if len(inputs) == 1 else inputs])
