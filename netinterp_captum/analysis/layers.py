"""Working with several layers: listing them, fitting many in one pass, and keeping their fits together."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import zip_longest
from typing import Any

import pandas as pd
from torch import nn

from ..base.files import PathLike
from ..base.processes import ALONE, all_processes
from ..concept_graph import LayerConceptGraph, fit_together
from ..data.columns import detached
from ..data.examples import Examples
from ..data.feed import Feed
from ..discovery.activations import Discovery
from ..fitting.examination import examine
from ..fitting.pipeline import Options, samples_of
from ..io.container import read_fits
from ..io.reader import load_fit
from ..io.writer import save_fits
from ..modalities import Modality
from ..model.choice import Choice, choose_layers
from ..model.facts import checked_overrides
from ..model.model import Model
from ..model.site import Site
from ..model.survey import survey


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


class LayerFits(list[LayerConceptGraph]):
    """A list with one fit for each layer, which can be saved as one file."""

    def save(self, path: PathLike, *, examples: bool = True) -> None:
        """Write all the fits to one safetensors file, each as :meth:`LayerConceptGraph.save` would."""
        if not self:
            raise ValueError("There are no fits to save.")
        save_fits(path, [concepts.fitted for concepts in self], examples)


def _choices(model: Model, data: Any, modality: Modality, options: Options) -> list[Choice]:
    if model.root is None:
        raise ValueError(
            "Layers can be chosen only in an nn.Module, not in a function. Pass layers=[module, ...]."
        )
    with all_processes(options.timeout) if options.distributed else nullcontext(ALONE) as processes:
        examples = Examples.shard(
            data, None, processes, options.last_is_label, options.batched, modality.lists_are_examples()
        )
        samples = samples_of(Feed(examples, modality, extra=options.additional_forward_args), processes)
    model, _ = examine(model, modality, samples)
    choices = choose_layers(model, samples(modality.bind(model))[0][1].repeat(2))
    if not choices:
        raise ValueError("No hidden layer was found. Name some; list_layers(model, inputs) shows them all.")
    for choice in choices:
        side = "the input of layer" if choice.site.use_input else "layer"
        logging.getLogger("netinterp_captum").warning(
            "Fitting %s %r: %s.", side, choice.site.layer, choice.reason
        )
    return choices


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
    settings, choices = Options(**options), []
    if layers is None:
        kept = list(map(detached, data)) if isinstance(data, Iterator) else None  # It is read twice.
        model = Model(forward_func, checked_overrides(facts))
        choices = _choices(model, data if kept is None else iter(kept), modality or Modality(), settings)
        layers, data = [choice.site for choice in choices], data if kept is None else iter(kept)
    if isinstance(layers, str | Site) or len(layers) == 0:
        raise ValueError("layers must be a list of at least one module, name or Site.")
    graphs = [
        LayerConceptGraph(
            forward_func, layer, modality=modality, discovery=discovery, mask=mask, pool=pool, facts=facts
        )
        for layer in layers
    ]
    fit_together(graphs, data, labels, settings)
    for number, choice in enumerate(choices):
        graphs[number] = graphs[number]._holding(replace(graphs[number].fitted, reason=choice.reason))
    return LayerFits(graphs)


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
        for saved, layer in zip_longest(saved_fits, layers or ())
    ]
    return LayerFits(LayerConceptGraph._from_fit(fit, modality) for fit in fits)
