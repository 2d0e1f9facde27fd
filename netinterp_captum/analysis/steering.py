"""Changing units while the user runs the model, and finding a strength to steer with."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..base.classes import class_index
from ..base.tensors import at_least_float32, unit_length
from ..concept_graph import LayerConceptGraph
from ..data.batch import Batch
from ..explain.targets import Versus
from ..fitting.fit import Fit
from ..fitting.latents import Latent
from ..modalities import Text
from ..model.hook_point import Edit, editing
from ..model.outputs import output_tensor
from .outputs import as_logits, at_real_places, divergence
from .selection import Selection, UnitOrLatent, checked

STRENGTHS = (0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.65, 0.8, 1.0, 1.5, 2.0)
ATTENTION_SINK = 5  # times the typical row's length


def _by_unit(name: str, amounts: Mapping[Any, float] | None) -> Mapping[Any, float]:
    if not isinstance(amounts, Mapping | None):
        raise TypeError(f"{name} maps units to amounts, as in {name}={{7: 2.0}}, not {amounts!r:.60}.")
    if amounts and not np.isfinite(list(amounts.values())).all():
        raise ValueError(f"The amounts in {name} must be finite, not {dict(amounts)}.")
    return amounts or {}


def _steering(fit: Fit, strengths: Mapping[Any, float], typical: float | None) -> Edit:
    """Adds each unit's direction, at its strength times the ``typical`` length of a row, or else the row's own.

    A causal model parks its attention on a first row of many times the usual length. That one is left alone.
    """
    shift = torch.zeros(fit.hook_point.width)
    for item, strength in strengths.items():
        item = checked(fit.units, item)
        shift += strength * (
            unit_length(item.direction) if isinstance(item, Latent) else fit.units.direction(item)
        )

    def edit(values: Tensor) -> Tensor:
        lengths = torch.linalg.vector_norm(at_least_float32(values), dim=-1, keepdim=True)
        if typical and fit.hook_point.model.facts.task == "next_token":
            return values + (typical * (lengths < ATTENTION_SINK * typical) * shift.to(lengths)).to(values)
        return values + ((typical or lengths) * shift.to(lengths)).to(values)

    return edit


@contextmanager
def intervene(
    concepts: LayerConceptGraph,
    *,
    remove: UnitOrLatent | Iterable[UnitOrLatent] = (),
    only: UnitOrLatent | Iterable[UnitOrLatent] | None = None,
    ablate: UnitOrLatent | Iterable[UnitOrLatent] = (),
    amplify: Mapping[Any, float] | None = None,
    steer: Mapping[Any, float] | None = None,
) -> Iterator[None]:
    """Change units at every position while you run the model as usual, ``generate`` included.

    Wherever a unit's number stands, one of ``concepts.latents`` may. Ablating or amplifying a latent scales its part.

    Args:
        remove: Units whose parts, code times direction, are taken away. It changes nothing where they are silent.
        only: The layer becomes its offset and these units' parts, without the other units and the remainder.
        ablate: Units whose neurons are set to 0.
        amplify: ``{unit: factor}``: the unit's neurons are multiplied. A silent unit stays silent.
        steer: ``{unit: strength}``: the unit's direction is added, which wakes a silent unit too. At strength
            1 the addition is about as long as a row of the layer. A negative strength suppresses the unit.
            :func:`steering_curve` finds a strength.

    Example:
        >>> with intervene(language_concepts, remove=[0], steer={1: 0.5}):
        ...     tokens = language_model.generate(**tokenizer("the film was", return_tensors="pt"), max_new_tokens=5)
    """
    fit = concepts.fitted
    units, latents = fit.units, fit.units.dictionary.per_latent()
    unit_factors, latent_factors = torch.ones(len(units)), torch.ones(len(latents))
    ablated = [(item, 0.0) for item in Selection.of(units, ablate).items]
    for item, factor in (*_by_unit("amplify", amplify).items(), *ablated):
        item = checked(units, item)
        if isinstance(item, Latent):
            latent_factors[item.index] *= factor
        else:
            unit_factors[item] *= factor
    latent_factors[Selection.of(units, remove).latent_mask] = 0
    kept = None if only is None else Selection.of(units, only).latent_mask * latent_factors
    steer_rows = _steering(fit, _by_unit("steer", steer), fit.row_length() if steer else 1.0)

    def edit(values: Tensor) -> Tensor:
        if kept is not None:
            values = latents.reconstruction(values, kept)
        elif (latent_factors != 1).any():
            values = latents.without(values, 1 - latent_factors)
        if (unit_factors != 1).any():
            values = units.groups.without(values, 1 - unit_factors)
        return steer_rows(values)

    with editing({fit.hook_point: edit}):
        yield


def _token_ids(tokenizer: Any, word: str) -> set[int]:
    """The word's forms that are one token, as they stand inside a sentence."""
    forms = (" " + word.strip(), " " + word.strip().capitalize())
    encoded = (tokenizer(form, add_special_tokens=False)["input_ids"] for form in forms)
    return {ids[0] for ids in encoded if len(ids) == 1} - {tokenizer.unk_token_id}


def _output_indices(fit: Fit, target: Any, n_outputs: int) -> list[int]:
    """The classes or tokens that a name, an index or a list of them stands for."""
    model, indices = fit.hook_point.model, set[int]()
    tokenizer = fit.modality.tokenizer if isinstance(fit.modality, Text) else None
    are_tokens = tokenizer is not None and (model.facts.generates_tokens or n_outputs >= tokenizer.vocab_size)
    for name in [target] if np.ndim(target) == 0 else target:
        if isinstance(name, str):
            indices |= _token_ids(tokenizer, name) if are_tokens else {class_index(model.config, name)}
        else:
            indices.add(int(name))
    if not indices:
        raise ValueError(
            f"None of {target!r:.80} is a single token. Pass target= with words that are, or with ids."
        )
    if max(indices) >= n_outputs:
        raise ValueError(f"target={target!r} is outside the output, which has {n_outputs} classes.")
    return sorted(indices)


def _top_words(fit: Fit, unit: UnitOrLatent) -> list[str]:
    if isinstance(unit, Latent):
        return [prototype.excerpt.word for prototype in unit.prototypes if prototype.excerpt.word]
    return list(fit.units[unit].top_words)


@torch.no_grad()
def steering_curve(
    concepts: LayerConceptGraph,
    unit: UnitOrLatent,
    inputs: Any,
    target: Any = None,
    *,
    strengths: Iterable[float] = STRENGTHS,
    max_kl: float = 1.0,
    batch_size: int = 8,
    additional_forward_args: Any = None,
    show_progress: bool = False,
) -> pd.DataFrame:
    """Run ``intervene(steer={unit: strength})`` at each strength, and set its effect beside its damage.

    Args:
        unit: A unit's number, or a latent.
        inputs: A few ordinary examples or prompts.
        target: For a language model, words or token ids; by default the unit's top words. For a classifier or
            a tagger, a class's name or index; by default the class that steering raises most. The effect of
            a :class:`Versus` is its first's share of the two probabilities.
        strengths: Negative ones suppress the unit.
        max_kl: The most damage that the recommended strength may do, in nats.

    Returns:
        One row for each ``strength``, 0 included. ``effect`` is the target's mean probability, ``ratio`` that over its
        value at 0, and ``kl`` the mean divergence from the unsteered output. ``attrs["best"]`` is the strength
        that moves the effect furthest its own way within ``max_kl``, and ``attrs["target"]`` what was measured.

    Example:
        >>> curve = steering_curve(language_concepts, 1, texts[:8], ["good", "fine"])
        >>> with intervene(language_concepts, steer={1: curve.attrs["best"]}):
        ...     tokens = language_model.generate(**tokenizer("the film", return_tensors="pt"), max_new_tokens=5)
    """
    fit, task = concepts.fitted, concepts.facts.task
    if task not in ("classes", "tags", "score") and not concepts.facts.generates_tokens:
        raise ValueError(
            f"KL needs probabilities, which the task {task!r} does not give. Use intervene(steer=...)."
        )
    levels = np.unique([0.0, *strengths])
    if not np.isfinite(levels).all():
        raise ValueError(f"strengths must be finite, not {levels.tolist()}.")
    feed = fit.feed(inputs, None, batch_size, additional_forward_args, show_progress)
    length = fit.row_length()

    def logits(batch: Batch, strength: float) -> Tensor:
        output = fit.hook_point.run(batch, _steering(fit, {unit: strength}, length))
        return as_logits(at_real_places(output_tensor(output), batch), concepts.facts.threshold)

    if target is None and concepts.facts.generates_tokens:
        target = _top_words(fit, unit)
    n_outputs = logits(feed.first(1), 0).shape[1]
    sides = [target.first, target.second] if isinstance(target, Versus) else [target]
    outputs = [_output_indices(fit, side, n_outputs) for side in sides if side is not None]
    totals, kl, count = np.zeros((len(levels), n_outputs)), np.zeros(len(levels)), 0
    for _, batch, _ in feed.batches(title="Steering"):
        intact = logits(batch, 0)
        count += len(intact)
        for row, level in enumerate(levels.tolist()):
            steered = logits(batch, level) if level else intact
            kl[row] += float(divergence(intact, steered).sum())
            totals[row] += steered.softmax(1).sum(0).cpu().numpy()
    means, zero = totals / count, levels.searchsorted(0)
    if not np.isfinite(means[zero]).all():
        raise ValueError("An example gives NaN or infinite outputs. Remove or repair it.")
    outputs = outputs or [[int((np.sign(levels) @ (means - means[zero])).argmax())]]
    effect = means[:, outputs[0]].sum(1)
    if isinstance(target, Versus):
        effect /= effect + means[:, outputs[1]].sum(1)
    columns = {"effect": effect, "ratio": effect / effect[zero], "kl": kl / count}
    table = pd.DataFrame(columns, pd.Index(levels, name="strength"))
    gain = np.sign(levels) * (effect - effect[zero]) - 1e-9 * abs(levels)  # Of equals, the weakest wins.
    table.attrs["best"] = float(levels[np.where(table.kl <= max_kl, gain, -np.inf).argmax()])
    table.attrs["target"] = target if isinstance(target, Versus) else outputs[0]
    return table
