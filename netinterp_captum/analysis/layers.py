"""Working with several layers: listing them, and fitting many in one pass over the data."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pandas as pd
from torch import nn

from ..attributor import LayerConceptGraph, fit_together
from ..capture.model import Model
from ..capture.site import Site
from ..capture.survey import survey
from ..data.examples import Examples
from ..data.feed import Feed
from ..discovery.activations import Discovery
from ..fitting.pipeline import Options
from ..modalities import Modality


def list_layers(
    model: nn.Module, inputs: Any, *, modality: Modality | None = None, additional_forward_args: Any = None
) -> pd.DataFrame:
    """Every layer's name, type, output shape, neurons and number of calls, from a pass over up to two inputs.

    Example:
        >>> list_layers(nn.Sequential(nn.Linear(4, 16), nn.ReLU()), torch.zeros(2, 4)).neurons.tolist()
        [16, 16]
    """
    modality, plain = modality or Modality(), Model(model)
    bound = modality.bind(plain.knowing(**modality.declared_facts(plain)))
    return survey(plain, Feed(Examples.of(inputs), bound, extra=additional_forward_args).first())


def fit_layers(
    forward_func: Callable[..., Any],
    layers: Sequence[nn.Module | str | Site],
    data: Any,
    labels: Any = None,
    *,
    modality: Modality | None = None,
    discovery: Discovery | None = None,
    mask: Callable[..., Any] | None = None,
    pool: str | None = None,
    facts: Mapping[str, Any] | None = None,
    **options: Any,
) -> list[LayerConceptGraph]:
    """One fitted :class:`LayerConceptGraph` a layer, from one pass over the data.

    ``options`` are those of :meth:`LayerConceptGraph.fit`. The layers share the memory budget.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 8))
        >>> first, second = fit_layers(model, ["1", "2"], torch.randn(500, 4))
    """
    if isinstance(layers, str | Site) or len(layers) == 0:
        raise ValueError("layers must be a list of at least one module, name or Site.")
    graphs = [
        LayerConceptGraph(
            forward_func, layer, modality=modality, discovery=discovery, mask=mask, pool=pool, facts=facts
        )
        for layer in layers
    ]
    fit_together(graphs, data, labels, Options(**options))
    return graphs
