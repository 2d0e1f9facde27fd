"""Changing units while the user runs the model, and finding a strength to steer with."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..base.classes import class_index
from ..base.failures import Attempt
from ..base.tensors import at_least_float32, unit_length
from ..concept_graph import LayerConceptGraph
from ..data.batch import Batch
from ..explain.gradients import layer_gradients
from ..explain.targets import Versus, following_ids
from ..fitting.fit import Fit
from ..fitting.latents import Latent
from ..fitting.promotion import promotes_next_tokens
from ..modalities import Text
from ..model.hook_point import Edit, editing
from ..model.outputs import output_tensor
from ..units.naming import SLASH
from .fluency import N_TEXTS, Fluency, can_sample, fluency
from .outputs import as_logits, at_real_places, divergence
from .selection import Selection, UnitOrLatent, checked

STRENGTHS = (0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.65, 0.8, 1.0, 1.5, 2.0)
ATTENTION_SINK = 5  # times the typical row's length
N_RELATED = 7  # The latents that make a topic, the chosen one included.
PLAIN_TEXT = "We had a long talk about the new one, and later they told us that there was also some good"


def _by_unit(name: str, amounts: Mapping[Any, float] | None) -> Mapping[Any, float]:
    if not isinstance(amounts, Mapping | None):
        raise TypeError(f"{name} maps units to amounts, as in {name}={{7: 2.0}}, not {amounts!r:.60}.")
    if amounts and not np.isfinite(list(amounts.values())).all():
        raise ValueError(f"The amounts in {name} must be finite, not {dict(amounts)}.")
    return amounts or {}


def _single_token(tokenizer: Any, word: str) -> set[int]:
    """The word's token inside a sentence, if it is one."""
    ids = following_ids(tokenizer, f" {word.strip()}")
    return set(ids) - {tokenizer.unk_token_id} if len(ids) == 1 else set()


def _token_ids(tokenizer: Any, word: str) -> set[int]:
    """The word's forms that are one token."""
    return _single_token(tokenizer, word) | _single_token(tokenizer, word.strip().capitalize())


def _top_words(fit: Fit, unit: UnitOrLatent) -> list[str]:
    if not isinstance(unit, Latent):
        return list(fit.units[unit].top_words)
    words = [prototype.excerpt.word for prototype in unit.prototypes if prototype.excerpt.word]
    return words or unit.name.split(SLASH)  # A file without examples has only the name.


def _towards_words(fit: Fit, text: Text, weights: Mapping[str, float]) -> Tensor:
    """The gradient of the words' weighted log-probabilities in a plain text. It is 0 if the model has none."""
    tokens: dict[int, float] = defaultdict(float)
    for word, weight in weights.items():
        for token in _single_token(text.tokenizer, word):
            tokens[token] += weight

    def value(output: Any, _: Batch) -> Tensor:
        scores = at_least_float32(output_tensor(output)[:, 1:])
        logits = fit.hook_point.model.facts.logits(scores).log_softmax(-1)
        return logits[..., list(tokens)] @ logits.new_tensor(list(tokens.values()))

    with Attempt():
        batch = Batch.of(text.encode([text.fields(PLAIN_TEXT)[0]]), fit.latents.extra_for(0))
        return layer_gradients(fit.hook_point, batch, value)[1][0, 1:].sum(0).cpu()
    return torch.zeros(fit.hook_point.width)


def _topic_direction(fit: Fit, text: Text, latent: Latent) -> Tensor:
    """What makes a language model write about a latent.

    Its own direction says that its word has just been read, which mostly makes a comma likely. So this adds the
    gradient that raises its words. Both take in the nearest latents, since a topic has more words than one latent.
    """
    directions = unit_length(fit.latents.directions)
    cosines, related = (
        (directions @ directions[latent.index]).clamp(min=0).topk(min(N_RELATED, len(directions)))
    )
    weights: dict[str, float] = defaultdict(float)
    for cosine, index in zip(cosines.tolist(), related.tolist(), strict=True):
        words = _top_words(fit, fit.latents[index])
        for word in words:
            weights[word] += cosine / len(words)
    reading, writing = cosines @ directions[related], _towards_words(fit, text, weights)
    return unit_length(unit_length(reading) + 2 * unit_length(writing))


def _direction(fit: Fit, item: Any) -> Tensor:
    """Of length 1, for a unit, a latent or a vector."""
    if isinstance(item, Tensor) and item.ndim == 1 and item.is_floating_point():
        if len(item) != fit.hook_point.width or not (item.isfinite().all() and item.any()):
            raise ValueError(
                f"A vector to steer along needs {fit.hook_point.width} finite numbers, one for each neuron and not "
                f"all 0. This one has {len(item)}."
            )
        return unit_length(item.detach().float().cpu())
    item = checked(fit.units, item)
    if not isinstance(item, Latent):
        return fit.units.direction(item)
    if isinstance(fit.modality, Text) and promotes_next_tokens(fit.reader, fit.modality):
        return _topic_direction(fit, fit.modality, item)
    return unit_length(item.direction)


def _steering(fit: Fit, shift: Tensor, typical: float | None) -> Edit:
    """Adds the ``shift`` times the ``typical`` length of a row, or else times the row's own.

    A causal model parks its attention on a first row of many times the usual length. That one is left alone.
    """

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

    The edit applies to the block's own code, to the threads and asyncio tasks that it starts, and to what it submits
    to a ``ThreadPoolExecutor``. Wait for that work before the block ends. A worker that was already running must
    enter the block itself. To follow the work, ``Thread.start`` and ``ThreadPoolExecutor.submit`` are wrapped while a
    block is open. A cache of past tokens that was filled outside the block is not changed.

    Args:
        remove: Units whose parts, code times direction, are taken away. It changes nothing where they are silent.
        only: The layer becomes its offset and these units' parts, without the other units and the remainder.
        ablate: Units whose neurons are set to 0.
        amplify: ``{unit: factor}``: the unit's neurons are multiplied. A silent unit stays silent.
        steer: ``{unit: strength}``: the unit's direction is added, which wakes a silent unit too. At strength
            1 the addition is about as long as a row of the layer. A negative strength suppresses the unit.
            :func:`steering_curve` finds a strength. In a causal language model, a latent stands for its topic: its
            nearest latents and the gradient that raises their words are added too. A vector may also be a key, so
            ``{latent.direction: strength}`` adds that alone.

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
    shift = torch.zeros(fit.hook_point.width)
    for item, strength in _by_unit("steer", steer).items():
        shift += strength * _direction(fit, item)
    steer_rows = _steering(fit, shift, fit.row_length() if steer else 1.0)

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


def _output_indices(fit: Fit, target: Any, n_outputs: int) -> list[int]:
    """The classes or tokens that a name, an index or a list of them stands for."""
    model, indices = fit.hook_point.model, set[int]()
    tokenizer = fit.modality.tokenizer if isinstance(fit.modality, Text) else None
    are_tokens = tokenizer is not None and (model.facts.generates_tokens or n_outputs >= tokenizer.vocab_size)
    for name in [target] if np.ndim(target) == 0 else target:
        if isinstance(name, str):
            indices |= _token_ids(tokenizer, name) if are_tokens else {class_index(model.class_labels, name)}
        else:
            indices.add(int(name))
    if not indices:
        raise ValueError(
            f"None of {target!r:.80} is a single token. Pass target= with words that are, or with ids."
        )
    if max(indices) >= n_outputs:
        raise ValueError(f"target={target!r} is outside the output, which has {n_outputs} classes.")
    return sorted(indices)


def _best_fluent(ranked: list[float], measure: Callable[[float], Fluency]) -> tuple[float, pd.DataFrame]:
    """The first strength that leaves the text fluent, as 0 does, and a row for each one that a bisection tried."""
    tried = {0.0: measure(0.0)}

    def is_fluent(strength: float) -> bool:
        tried[strength] = measure(strength)
        return tried[strength].is_near(tried[0.0])

    best = ranked[bisect_left(ranked, True, hi=ranked.index(0), key=is_fluent)]
    return best, pd.DataFrame(map(asdict, tried.values()), list(tried))


@torch.no_grad()
def steering_curve(
    concepts: LayerConceptGraph,
    unit: UnitOrLatent | Tensor,
    inputs: Any,
    target: Any = None,
    *,
    strengths: Iterable[float] = STRENGTHS,
    max_kl: float = 1.0,
    batch_size: int = 8,
    additional_forward_args: Any = None,
    show_progress: bool | None = None,
) -> pd.DataFrame:
    """Run ``intervene(steer={unit: strength})`` at each strength, and set its effect beside its damage.

    Args:
        unit: A unit's number, a latent or a vector.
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

        A model that has ``generate`` must also stay fluent at that strength. It continues some of the inputs, and
        the texts' ``perplexity`` under the unsteered model may be 2.5 times that at 0, and their ``repetition`` 0.1
        higher. ``text`` is one of them. The three are NaN at strengths that did not have to be tried.

    Example:
        >>> curve = steering_curve(language_concepts, 1, texts[:8], ["good", "fine"])
        >>> with intervene(language_concepts, steer={1: curve.attrs["best"]}):
        ...     tokens = language_model.generate(**tokenizer("the film", return_tensors="pt"), max_new_tokens=5)
    """
    fit, task = concepts.fitted, concepts.facts.task
    if task not in ("classes", "tags", "score") and not concepts.facts.generates_tokens:
        raise ValueError(
            f"A steering curve needs probabilities, which the task {task!r} does not give. Use intervene(steer=...)."
        )
    levels = np.unique([0.0, *strengths])
    if not np.isfinite(levels).all():
        raise ValueError(f"strengths must be finite, not {levels.tolist()}.")
    feed = fit.feed(inputs, None, batch_size, additional_forward_args, show_progress)
    length, direction = fit.row_length(), _direction(fit, unit)

    def edit(strength: float) -> Edit:
        return _steering(fit, strength * direction, length)

    def logits(batch: Batch, strength: float) -> Tensor:
        output = fit.hook_point.run(batch, edit(strength))
        return as_logits(at_real_places(output_tensor(output), batch), concepts.facts)

    if target is None and concepts.facts.generates_tokens:
        if isinstance(unit, Tensor) and unit.is_floating_point():
            raise ValueError("A vector has no words of its own. Pass target= with the words to measure.")
        target = _top_words(fit, checked(fit.units, unit))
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
    ranked = levels[np.argsort(np.where(table.kl <= max_kl, -gain, np.inf), kind="stable")].tolist()
    best = ranked[0]
    if can_sample(fit) and additional_forward_args is None:
        prompts = list(feed.sample(N_TEXTS).examples)
        best, tried = _best_fluent(ranked, lambda strength: fluency(fit, prompts, edit(strength)))
        table = table.join(tried)
    table.attrs["best"] = best
    table.attrs["target"] = target if isinstance(target, Versus) else outputs[0]
    return table
