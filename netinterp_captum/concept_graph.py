"""``LayerConceptGraph``, which ties the stages together."""

import copy
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from captum.attr import LayerAttribution
from captum.concept import Concept
from captum.log import log_usage
from sklearn.exceptions import NotFittedError
from torch import Tensor, nn

from .base.errors import require_choice
from .base.files import PathLike
from .data.batch import Batch
from .data.columns import is_columns
from .dictionary import Dictionary
from .discovery.activations import Discovery
from .discovery.communities import GraphCommunities
from .discovery.opening import outermost
from .explain.case import cases
from .explain.class_shares import ShareFunction
from .explain.continuation import Continuation
from .explain.generation import explain_continuation
from .explain.ledgers import Explanations
from .explain.pairs import ledgers_with_pairs, pair_shares
from .explain.shares import estimate_shares
from .explain.targets import per_example
from .fitting.definition import with_defined_unit
from .fitting.fit import Fit
from .fitting.latents import Latent, LatentSequence
from .fitting.pipeline import fit_model
from .fitting.prototypes import best_examples
from .fitting.recovery import Recovery
from .fitting.refitting import opened, rediscover
from .fitting.search import search_latents, search_units
from .fitting.settings import MEMORY_BUDGET, FitSettings
from .graph import DependencyGraph
from .io.container import read_fit
from .io.reader import load_fit
from .io.writer import save_fit
from .modalities import Modality, Tabular
from .model.facts import ModelFacts, checked_overrides
from .model.layer import Layer, Site
from .model.model import Model, unwrapped
from .model.recording import Recording
from .neurons import bridges
from .neurons.attribution import attribute_to_neurons, neuron_shares
from .units.concept_units import ConceptUnit, ConceptUnits
from .units.excerpts import Prototype


class LayerConceptGraph(LayerAttribution):
    """Finds the concept units of a layer, shows what each responds to, and attributes outputs to them.

    The model runs in evaluation mode, and is handed back as it was.

    Args:
        forward_func: The model, or a function that calls it. Its inputs have a row for each example.
        layer: A module, its dotted name, or a :class:`Site`. With None, ``fit`` chooses one and says which.
        device_ids: Accepted as in Captum. A ``DataParallel`` model runs on its first device.
        modality: How examples become inputs: :class:`Text`, :class:`Images`, ... By default they are tensors.
        discovery: How units are found. The default is ``GraphCommunities()``.
        mask: A function from the model's inputs to booleans ``(batch, *positions)``, true at the positions
            that count. It takes the place of the modality's.
        pool: ``"mean"``, ``"max"``, ``"first"`` or ``"last"``: reduce each example's real positions to one row.
        facts: Overrides for fields of :attr:`facts`, as in ``{"task": "labels"}``.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 3))
        >>> concepts = LayerConceptGraph(model, "1").fit(torch.randn(500, 4))
        >>> shares = concepts.attribute(torch.randn(2, 4), target=0)  # (2, units)
    """

    def __init__(
        self,
        forward_func: Callable[..., Any],
        layer: nn.Module | str | Site | None = None,
        device_ids: list[int] | None = None,
        *,
        modality: Modality | None = None,
        discovery: Discovery | None = None,
        mask: Callable[..., Any] | None = None,
        pool: str | None = None,
        facts: Mapping[str, Any] | None = None,
    ) -> None:
        self.modality = Modality() if modality is None else modality
        self.discovery = GraphCommunities() if discovery is None else discovery
        self.mask, self.pool, self._overrides = mask, pool, checked_overrides(facts)
        self._settings()  # This checks them.
        model = Model(forward_func)
        if layer is None and model.root is None:
            raise ValueError(
                "A layer can be chosen only in an nn.Module, not in a function. Pass layer=module."
            )
        self._named = (
            None if layer is None else Layer.find(model, layer if isinstance(layer, Site) else Site(layer))
        )
        self._fit: Fit | None = None
        super().__init__(forward_func, self._named and self._named.module, device_ids)

    def _settings(self, **options: Any) -> FitSettings:
        return FitSettings(
            modality=self.modality, discovery=self.discovery, mask=self.mask, pool=self.pool, **options
        )

    @property
    def _layer(self) -> Layer:
        return self._named or self.fitted.hook_point.layer

    @property
    def layer(self) -> nn.Module | None:
        """The module that is studied. None until ``fit`` has chosen one."""
        return self._layer.module if self._named or self._fit else None

    @layer.setter
    def layer(self, module: nn.Module | None) -> None:
        # TCAV assigns each of its layers in turn.
        if (None if module is None else unwrapped(module)) is not self.layer:
            raise ValueError(
                f"These concepts belong to layer {self._layer.label}. Fit others for another layer."
            )

    @property
    def fitted(self) -> Fit:
        """The fit's parts, for this package's own functions. They are not part of the stable interface."""
        if self._fit is None:
            raise NotFittedError("This LayerConceptGraph is not fitted yet. Call fit(data) first.")
        return self._fit

    @property
    def units(self) -> ConceptUnits:
        return self.fitted.units

    @property
    def latents(self) -> LatentSequence:
        """The dictionary's latents, each with an ``index``, a ``unit``, a ``name``, ``prototypes`` and ``promotes``.

        Example:
            >>> concepts.latents[concepts.units[2].latents[0]].unit
            2
        """
        return self.fitted.latents

    @property
    def graph(self) -> DependencyGraph:
        if self.units.graph is None:
            raise ValueError(
                "This fit has no graph. Call refit with a discovery that does not set graph=False."
            )
        return self.units.graph

    @property
    def facts(self) -> ModelFacts:
        """What the fit found out about the model: its task, padding, blank token, length limit and more.

        Example:
            >>> concepts.facts.task, concepts.facts.padding_side
            ('classes', 'right')
        """
        return self.fitted.hook_point.model.facts

    @property
    def recovery(self) -> Recovery | None:
        """``recovered``, ``agreement`` and ``active`` on examples that the dictionary did not learn from.

        None without directions, after ``refit`` and ``open``, which do not run the model, and after loading
        with another model.
        """
        return self.fitted.recovery

    def fit(
        self,
        data: Any,
        labels: Any = None,
        *,
        batch_size: int = 32,
        show_progress: bool | None = None,
        **options: Any,
    ) -> "LayerConceptGraph":
        """Learn the graph, its units and their prototypes, and return self.

        Args:
            data: A tensor or array, a tuple or mapping of them, a ``Dataset``, a ``DataLoader``, a table, a
                generator, or a list of the modality's examples.
            labels: One for each example, of any hashable type. Tagging data may have a list for each example.
            options: ``additional_forward_args``, ``last_is_label``, ``batched``, ``memory_budget``,
                ``checkpoint``, ``checkpoint_every``, ``distributed`` and ``timeout``: see
                :class:`~netinterp_captum.fitting.settings.FitSettings`.
        """
        settings = self._settings(batch_size=batch_size, show_progress=show_progress, **options)
        (fit,) = fit_model(Model(self.forward_func, self._overrides), [self._named], data, labels, settings)
        return self._hold(fit)

    def _hold(self, fit: Fit) -> "LayerConceptGraph":
        self._fit = fit
        if isinstance(self.modality, Tabular):  # The fit's knows the table's typical values.
            self.modality = fit.modality
        return self

    def _holding(self, fit: Fit) -> "LayerConceptGraph":
        """A copy with another fit."""
        other = copy.copy(self)
        other.discovery = outermost(fit.discovery)
        return other._hold(fit)

    def refit(self, discovery: Discovery) -> "LayerConceptGraph":
        """A copy with the units of another discovery, from the kept activations. The model does not run.

        The dictionary keeps the size that the fit chose. Prototypes come from the examples that the memory budget
        kept. A loaded or distributed fit has no kept activations.
        """
        return self._holding(rediscover(self.fitted, discovery))

    def open(self, unit: int, n_units: int | None = None) -> "LayerConceptGraph":
        """A copy whose units are the finer ones inside ``unit``. The model does not run.

        A family opens into its single latents or, with ``n_units``, into smaller families.
        """
        return self._holding(opened(self.fitted, unit, n_units))

    def rename(self, names: Mapping[int, str] | Callable[[ConceptUnit], str]) -> "LayerConceptGraph":
        """Replace names, by ``{unit: name}`` or a function from a unit to its name, and return self."""
        self._fit = replace(self.fitted, units=self.units.renamed(names))
        return self

    def search(self, query: Any, k: int = 5, *, of: str = "units") -> list[ConceptUnit] | list[Latent]:
        """The ``k`` ``"units"`` or ``"latents"`` that respond most to a word, a text, a picture, a row or a list.

        A model that reads no text is searched for words by its units' names and classes, and may give fewer.

        Example:
            >>> unit = concepts.search(["dull", "bad"])[0]
        """
        require_choice("of", of, ("units", "latents"))
        return (search_units if of == "units" else search_latents)(self.fitted, query, k)

    def define(
        self,
        name: str,
        examples: Any,
        counterexamples: Any,
        *,
        batch_size: int = 32,
        show_progress: bool | None = None,
        additional_forward_args: Any = None,
    ) -> "LayerConceptGraph":
        """A copy whose last unit is a concept of your own. That unit's ``accuracy`` is from held-out examples.

        The unit learns whatever tells the two apart, so the best counterexamples are the examples themselves
        without the concept, in the same order.

        Example:
            >>> mine = concepts.define("negation", [f"{text} not" for text in texts], texts)
            >>> mine.units[-1].name, mine.units[-1].accuracy > 0.9
            ('negation', True)
        """
        fit = self.fitted
        feeds = (
            fit.feed(side, None, batch_size, additional_forward_args, show_progress)
            for side in (examples, counterexamples)
        )
        return self._holding(with_defined_unit(fit, name, *feeds))

    def transform(
        self,
        inputs: Any,
        *,
        per: str = "example",
        batch_size: int = 32,
        show_progress: bool | None = None,
        additional_forward_args: Any = None,
    ) -> Tensor:
        """Unit scores ``(batch, units)``: each unit's highest over the example's real positions.

        With ``per="position"`` the units stand where the layer's neuron axis was. Padding, special tokens and
        examples without a real position score 0.
        """
        require_choice("per", per, ("example", "position"))
        feed = self.fitted.feed(inputs, None, batch_size, additional_forward_args, show_progress)
        return self.fitted.scores(feed, per)

    def codes(
        self,
        inputs: Any,
        *,
        per: str = "example",
        of: str = "units",
        batch_size: int = 32,
        show_progress: bool | None = None,
        additional_forward_args: Any = None,
    ) -> Tensor:
        """How much of each unit the layer holds, ``(batch, units)``: the largest code over the positions.

        Codes are never negative, and mostly 0. ``per="position"`` gives ``(batch, *positions, units)``, special
        tokens included and 0 on padding. At a position, a unit's code is the sum of its latents'.
        ``of="latents"`` gives a sparse COO tensor with latents in the place of units.

        Example:
            >>> tuple(concepts.codes(["the plot", "not bad at all"], per="position").shape[:2])
            (2, 4)
        """
        require_choice("per", per, ("example", "position"))
        feed = self.fitted.feed(inputs, None, batch_size, additional_forward_args, show_progress)
        require_choice("of", of, ("units", "latents"))
        return self.fitted.codes(feed, per) if of == "units" else self.fitted.latent_codes(feed, per)

    def explain(
        self,
        inputs: Any,
        target: Any = None,
        *,
        n_steps: int = 50,
        batch_size: int = 16,
        show_progress: bool | None = None,
        additional_forward_args: Any = None,
    ) -> Explanations[Any]:
        """For each example, a ledger: ``output`` as ``base``, the units' ``shares`` and a ``remainder``.

        For an embedding model, a pair's ledger is of its two texts' cosine, and has an ``alignment`` of their words.
        With more than ten examples, the words that made a ledger's latents fire are traced when it is first shown.

        Args:
            target: As in :func:`compare`. The default is the prediction's margin over the runner-up. With a
                :class:`Continuation`, each result has ``tokens``, ``ledgers`` and a table of words by tokens.
            n_steps: The most points on the path from the offset to the layer. Most examples need far fewer.
            batch_size: The most rows in one call of the model.

        Example:
            >>> (ledger,) = concepts.explain(["not bad at all"])
            >>> ledger.to_dataframe().columns.tolist(), ledger.adds_up
            (['name', 'share', 'code', 'where'], True)
        """
        feed = self.fitted.feed(inputs, None, batch_size, additional_forward_args, show_progress)
        are_continuations = {
            isinstance(item, Continuation) for item in per_example(target, len(feed.examples))
        }
        if len(are_continuations) > 1:
            raise ValueError(
                "Either every target is a Continuation or none is. Explain the others separately."
            )
        if any(are_continuations):
            return Explanations(
                explain_continuation(case, n_steps, self.latents) for case in cases(self.fitted, feed, target)
            )
        return ledgers_with_pairs(self.fitted, feed, target, n_steps, self.latents)

    def prototypes(
        self,
        candidates: Any,
        k: int = 10,
        *,
        labels: Any = None,
        firing: bool = False,
        batch_size: int = 32,
        show_progress: bool | None = None,
        additional_forward_args: Any = None,
    ) -> list[list[Prototype]]:
        """For each unit, the ``k`` candidates that score highest, best first. Single words are candidates too.

        With ``firing``, as for a unit's own prototypes, only those count in which its code fires.
        """
        if k < 1:
            raise ValueError(f"k must be at least 1, not {k}.")
        fit = self.fitted
        feed = fit.feed(candidates, labels, batch_size, additional_forward_args, show_progress)
        return best_examples(
            fit.units, Recording(fit.reader, feed, MEMORY_BUDGET / 4), fit.modality, k, firing
        )

    def encode(self, inputs: Any, additional_forward_args: Any = None) -> Batch:
        """The inputs as the model gets them: call it with ``model(*batch.args, **batch.kwargs)``."""
        return self.fitted.feed(inputs, extra=additional_forward_args).whole()

    @log_usage()
    def attribute(
        self,
        inputs: Any,
        baselines: Any = None,
        target: Any = None,
        additional_forward_args: Any = None,
        *,
        method: str | None = None,
        per: str = "example",
        n_steps: int = 50,
        internal_batch_size: int = 32,
        return_convergence_delta: bool = False,
        attribute_to_layer_input: bool | None = None,
        show_progress: bool | None = None,
    ) -> Any:
        """Each unit's share in the output, ``(batch, units)``. A tuple of input tensors gives a 1-tuple.

        ``"gradient"`` takes one pass, ``"conductance"`` takes ``n_steps``, and ``"ablation"`` takes one row for each
        unit. By position or by neuron, ablation takes a row for every cell, and more than 100,000 for an example are
        refused. An example that gives NaN gets a row of NaN, with a warning.

        Args:
            baselines: For ``"conductance"``, the inputs to start from: by default zeros, or a text with its
                words blanked. For ``"ablation"``, the layer's values to put in: by default zero.
            target: Any of Captum's forms, or of :func:`compare`'s. The default is the prediction's margin over the
                runner-up, which for a model with one output is that output.
            method: ``"code"``, the default, gives the shares of :meth:`explain`. The others act on the unit's
                neurons. ``"gradient"`` and ``"conductance"`` are Captum's ``LayerGradientXActivation`` and
                ``LayerConductance``, summed over the unit. ``"ablation"`` is the output's drop without it.
            per: ``"position"`` puts units where the neuron axis was. ``"neuron"`` is shaped like the layer, and
                its default method is ``"gradient"``.
            n_steps: The steps on the path of ``"conductance"``, and the most on that of ``"code"``.
            internal_batch_size: The most rows in one call of the model.
            return_convergence_delta: With ``"conductance"``, also return ``(batch,)``: the total of all
                neurons less the output's change from the baseline. With ``"code"``, the ledgers' deltas.
            attribute_to_layer_input: As TCAV passes it. It must agree with the site's ``use_input``.
        """
        method = method or ("gradient" if per == "neuron" else "code")
        require_choice("method", method, ("code", "gradient", "conductance", "ablation"))
        require_choice("per", per, ("example", "position", "neuron"))
        if method == "conductance" and per != "neuron":
            self.units.require_neurons("Conductance")
        require_choice(
            "attribute_to_layer_input", attribute_to_layer_input, (None, self._layer.site.use_input)
        )
        if return_convergence_delta and method not in ("conductance", "code"):
            raise ValueError('Only method="conductance" and method="code" have a convergence delta.')
        if method == "code" and (per == "neuron" or baselines is not None):
            raise ValueError(
                'method="code" starts from the offset and shares among units. Drop baselines and per="neuron", or '
                'choose method="conductance" or "ablation".'
            )
        fit, by_position = self.fitted, per != "example"
        feed = fit.feed(inputs, None, internal_batch_size, additional_forward_args, show_progress)
        if method == "code":
            shares, *deltas = pair_shares(fit, feed, target, by_position, n_steps)
        else:
            width = fit.hook_point.width
            groups = (
                Dictionary.of_membership(np.arange(width), width) if per == "neuron" else fit.units.groups
            )
            shares, *deltas = attribute_to_neurons(
                fit, groups, feed, target, baselines, method, by_position, n_steps
            )
        if method == "ablation" and shares.numel() and shares.abs().max() < 1e-7:
            hint = "If the model uses another of the layer's outputs, choose it with Site(layer, output=...)."
            warnings.warn(f"No ablation changed the output. {hint}", stacklevel=3)
        shares = fit.hook_point.layout.for_user(shares) if by_position else shares
        result = (shares,) if isinstance(inputs, tuple) and is_columns(inputs) else shares
        return (result, deltas[0]) if return_convergence_delta else result

    def has_convergence_delta(self) -> bool:
        return True

    @property
    def multiplies_by_inputs(self) -> bool:
        return True

    def ablation_effects(
        self,
        inputs: Any,
        groups: Sequence[Any] | Dictionary,
        target: Any = None,
        *,
        baselines: Any = None,
        additional_forward_args: Any = None,
        internal_batch_size: int = 32,
        show_progress: bool | None = None,
    ) -> Tensor:
        """The output's drop ``(batch, groups)`` without each group of neurons. The target is as in ``attribute``."""
        feed = self.fitted.feed(inputs, None, internal_batch_size, additional_forward_args, show_progress)
        if not isinstance(groups, Dictionary):
            groups = Dictionary.of_neurons(groups, self.fitted.hook_point.width)
        return attribute_to_neurons(self.fitted, groups, feed, target, baselines, "ablation")[0]

    def share_function(self, method: str, batch_size: int) -> ShareFunction:
        """A method of ``class_importance``, as a function. It is not part of the stable interface."""
        fit = self.fitted
        if method != "code":
            return partial(neuron_shares, fit, method, batch_size)
        estimate = partial(estimate_shares, fit.reader, fit.units.dictionary, max_rows=batch_size)
        return lambda batch, value: estimate(batch, value).totals

    def layer_mask(self) -> Tensor:
        """The units as ``LayerFeatureAblation``'s ``layer_mask``. Neurons in no unit form one last group.

        ``LayerFeatureAblation`` repeats a unit's score in each of its cells, so do not sum them.
        """
        self.units.require_neurons("A layer mask")
        return bridges.layer_mask(self.fitted.hook_point, self.units)

    def neuron_selector(self, unit: int) -> Callable[..., Tensor]:
        """A unit as the ``neuron_selector`` of Captum's neuron methods: the sum of its activations."""
        self.units.require_neurons("A neuron selector")
        return bridges.neuron_selector(self.fitted.hook_point, self.units[unit])

    def concept(self, unit: int, *, id: int | None = None, examples: Any = None) -> Concept:
        """A unit as a TCAV ``Concept``, made of its prototypes or other ``examples``. ``id`` defaults to ``unit``.

        TCAV caches activations on disk by its ``model_id``, so change that when the model changes. As TCAV's
        ``layer_attr_method``, a fit needs ``per="neuron"``, and serves only its own layer.
        """
        prototypes = [best.example for best in self.units[unit].prototypes if best.example is not None]
        if examples is None and not prototypes:
            raise ValueError(
                f"Unit {unit} has no examples: its code never fired, or the fit was saved without them. Pass examples=."
            )
        chosen = prototypes if examples is None else examples
        return bridges.concept(
            self.fitted.hook_point.model, self.units[unit], self.encode(chosen), unit if id is None else id
        )

    def save(self, path: PathLike, *, examples: bool = True) -> None:
        """Write the graph, units, prototypes and settings to one safetensors file, atomically.

        Of each prototype's example, the file keeps only the part that the model was given. With
        ``examples=False`` it keeps no example, excerpt or picture at all.
        """
        save_fit(path, self.fitted, examples)

    @classmethod
    def load(
        cls,
        path: PathLike,
        forward_func: Callable[..., Any],
        *,
        modality: Modality | None = None,
        layer: nn.Module | str | Site | None = None,
        mask: Callable[..., Any] | None = None,
        facts: Mapping[str, Any] | None = None,
        encoder: Callable[..., Any] | None = None,
        strict: bool = True,
    ) -> "LayerConceptGraph":
        """Read a saved fit. Pass the ``modality`` and ``mask`` again, and the ``layer`` if it has no name.

        A fit of ``Latents(encoder, decoder)`` needs that ``encoder`` again too.

        Other weights are refused, and so is a modality that is missing or reads examples differently. The same
        weights in another precision or on another device are the same model. ``strict=False`` accepts the
        difference, and then ``recovery`` is None.
        """
        fit = load_fit(read_fit(path), forward_func, modality, layer, mask, facts, encoder, strict)
        return cls._from_fit(fit, modality)

    @classmethod
    def _from_fit(cls, fit: Fit, modality: Modality | None) -> "LayerConceptGraph":
        return cls(
            fit.hook_point.model.forward_func,
            fit.hook_point.layer.site,
            modality=modality and modality.restored(fit.modality.saved_settings()),
            mask=fit.reader.mask,
            pool=fit.reader.pool,
            facts=fit.hook_point.model.overrides,
        )._holding(fit)

    def __repr__(self) -> str:
        if self._fit is None:
            return f"<LayerConceptGraph of {self._named.label if self._named else 'a layer to be chosen'}, not fitted>"
        return f"<LayerConceptGraph of {self._layer.label}: {self._fit.summary()}>"
