"""Working with several layers: listing them, fitting many in one pass, and keeping their fits together."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

import pandas as pd
from torch import nn

from ..base.files import PathLike
from ..concept_graph import LayerConceptGraph
from ..data.examples import Examples
from ..data.feed import Feed
from ..discovery.activations import Discovery
from ..fitting.pipeline import fit_model
from ..io.container import read_fits
from ..io.reader import load_fit
from ..io.writer import save_fits
from ..modalities import Modality
from ..model.facts import checked_overrides
from ..model.layer import Site
from ..model.layer_choice import layer_table
from ..model.model import Model


def list_layers(
    model: nn.Module, inputs: Any, *, modality: Modality | None = None, additional_forward_args: Any = None
) -> pd.DataFrame:
    """Every layer's name, type, output shape, neurons and number of calls, from a pass over up to two inputs.

    Example:
        >>> list_layers(nn.Sequential(nn.Linear(4, 16), nn.ReLU()), torch.zeros(2, 4)).neurons.tolist()
        [16, 16]
    """
    modality, plain = modality or Modality(), Model(model)
    bound = modality.bind(plain.with_facts(**modality.declared_facts(plain)))
    return layer_table(plain, Feed(Examples.of(inputs), bound, extra=additional_forward_args).first())


class LayerFits(list[LayerConceptGraph]):
    """A list with one fit for each layer, which can be saved as one file."""

    def save(self, path: PathLike, *, examples: bool = True) -> None:
        """Write all the fits to one safetensors file, each as :meth:`LayerConceptGraph.save` would."""
        if not self:
            raise ValueError("There are no fits to save.")
        save_fits(path, [concepts.fitted for concepts in self], examples)


def fit_layers(
    forward_func: Callable[..., Any],
    layers: Sequence[nn.Module | str | Site] | None = None,
    data: Any = None,
    labels: Any = None,
    *,
    modality: Modality | None = None,
    discovery: Discovery | None = None,
    mask: Callable[..., Any] | None = None,
    pool: str | None = None,
    facts: Mapping[str, Any] | None = None,
    **options: Any,
) -> LayerFits:
    """One fitted :class:`LayerConceptGraph` for each layer, from one pass over the data.

    With ``layers=None`` it chooses up to four for :func:`trace`, and says which. ``options`` are those of
    :meth:`LayerConceptGraph.fit`. The layers share the memory budget. The result is a list that has ``save``.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 8))
        >>> first, second = fit_layers(model, ["1", "2"], torch.randn(500, 4))
        >>> len(fit_layers(language_model, None, texts, modality=Text(tokenizer)))
        2
    """
    if data is None:
        raise TypeError(
            "fit_layers needs data. To have the layers chosen, call fit_layers(model, None, data)."
        )
    if layers is not None and (isinstance(layers, str | Site) or len(layers) == 0):
        raise ValueError("layers must be a list of at least one module, name or Site.")
    unfitted = partial(
        LayerConceptGraph,
        forward_func,
        modality=modality,
        discovery=discovery,
        mask=mask,
        pool=pool,
        facts=facts,
    )
    graphs = [unfitted(layer) for layer in ([None] if layers is None else layers)]
    named = None if layers is None else [graph._named for graph in graphs]
    model, settings = Model(forward_func, checked_overrides(facts)), graphs[0]._settings(**options)
    fits = fit_model(model, named, data, labels, settings)
    return LayerFits(unfitted(fit.hook_point.layer.site)._hold(fit) for fit in fits)


def load_layers(
    path: PathLike,
    forward_func: Callable[..., Any],
    *,
    modality: Modality | None = None,
    layers: Sequence[nn.Module | str | Site] | None = None,
    mask: Callable[..., Any] | None = None,
    facts: Mapping[str, Any] | None = None,
    strict: bool = True,
) -> LayerFits:
    """Read the fits that ``fit_layers(...).save`` wrote, each as :meth:`LayerConceptGraph.load` would.

    Pass the ``modality`` and ``mask`` again, and the ``layers`` if they have no names.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 8))
        >>> fit_layers(model, ["1", "2"], torch.randn(500, 4)).save("fits.safetensors")
        >>> first, second = load_layers("fits.safetensors", model)
    """
    saved_fits = read_fits(path)
    if layers is not None and (isinstance(layers, str | Site) or len(layers) != len(saved_fits)):
        raise ValueError(f"{path} holds {len(saved_fits)} fits, so layers must be a list of as many.")
    fits = [
        load_fit(saved, forward_func, modality, layer, mask, facts, None, strict)
        for saved, layer in zip_longest(saved_fits, () if layers is None else layers)
    ]
    return LayerFits(LayerConceptGraph._from_fit(fit, modality) for fit in fits)
