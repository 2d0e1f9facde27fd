"""``steering_curve``: what steering with a unit does at each strength, and what it costs."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch

from ..concept_graph import LayerConceptGraph
from ..data.batch import Batch
from ..fitting.fit import Fit
from ..fitting.latents import Latent
from ..modalities import Text
from ..model.outputs import output_tensor
from .interventions import steered
from .outcomes import as_logits, at_real_places, divergence
from .selection import UnitOrLatent

STRENGTHS = (0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.65, 0.8, 1.0, 1.5, 2.0)
GENERATING = ("next_token", "sequence_to_sequence")


def _tokens(fit: Fit, words: Sequence[Any]) -> list[int]:
    """The words that are one token, as they stand inside a sentence."""
    ids = {int(word) for word in words if not isinstance(word, str)}
    if isinstance(fit.modality, Text):
        tokenizer = fit.modality.tokenizer
        forms = {
            " " + x
            for word in words
            if isinstance(word, str)
            for x in (word.strip(), word.strip().capitalize())
        }
        pieces = (tokenizer(form, add_special_tokens=False)["input_ids"] for form in forms)
        ids |= {each[0] for each in pieces if len(each) == 1} - {tokenizer.unk_token_id}
    if not ids:
        raise ValueError(
            f"None of {list(words)!r:.80} is a single token. Pass target= with words that are, or with ids."
        )
    return sorted(ids)


def _top_words(fit: Fit, unit: UnitOrLatent) -> Sequence[str]:
    if isinstance(unit, Latent):
        return [prototype.excerpt.word for prototype in unit.prototypes if prototype.excerpt.word]
    return fit.units[unit].top_words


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
            a tagger, a class index; by default the class that steering raises most.
        strengths: Negative ones suppress the unit.
        max_kl: The most damage that the recommended strength may do, in nats.

    Returns:
        One row a ``strength``, 0 included. ``effect`` is the target's mean probability, ``ratio`` that over its
        value at 0, and ``kl`` the mean divergence from the unsteered output. ``attrs["best"]`` is the strength
        that moves the effect furthest its own way within ``max_kl``, and ``attrs["target"]`` what was measured.

    Example:
        >>> curve = steering_curve(language_concepts, 1, texts[:8], ["good", "fine"])
        >>> with intervene(language_concepts, steer={1: curve.attrs["best"]}):
        ...     tokens = language_model.generate(**tokenizer("the film", return_tensors="pt"), max_new_tokens=5)
    """
    fit, task = concepts.fitted, concepts.facts.task
    if task not in (*GENERATING, "classes", "tags", "score"):
        raise ValueError(
            f"KL needs probabilities, which the task {task!r} does not give. Use intervene(steer=...)."
        )
    levels = np.unique([0.0, *strengths])
    if not np.isfinite(levels).all():
        raise ValueError(f"strengths must be finite, not {levels.tolist()}.")
    listed = (
        None
        if target is None
        else [target]
        if isinstance(target, str) or np.ndim(target) == 0
        else list(target)
    )
    if task in GENERATING or (listed and isinstance(listed[0], str)):
        listed = _tokens(fit, _top_words(fit, unit) if listed is None else listed)
    length, totals, kl, count = fit.row_length(), 0.0, np.zeros(len(levels)), 0
    feed = fit.feed(inputs, None, batch_size, additional_forward_args, show_progress)

    def read(output: Any, batch: Batch) -> torch.Tensor:
        return as_logits(at_real_places(output_tensor(output), batch), concepts.facts.threshold)

    for _, batch, _ in feed.batches(title="Steering"):
        intact, sums = read(fit.tap.model(batch), batch), []
        for row, level in enumerate(levels.tolist()):
            output = fit.tap.run(batch, steered(fit, {unit: level}, length)) if level else None
            logits = intact if output is None else read(output, batch)
            kl[row] += float(divergence(intact, logits).sum())
            sums.append(logits.float().softmax(1).sum(0).cpu().double().numpy())
        totals, count = totals + np.array(sums), count + len(intact)
    means, zero = np.asarray(totals) / count, int(np.flatnonzero(levels == 0)[0])
    if not np.isfinite(means[zero]).all():
        raise ValueError("An example gives NaN or infinite outputs. Remove or repair it.")
    listed = listed or [int((np.sign(levels) @ (means - means[zero])).argmax())]
    if max(listed) >= means.shape[1]:
        raise ValueError(f"target={target!r} is outside the output, which has {means.shape[1]} classes.")
    effect = means[:, listed].sum(1)
    table = pd.DataFrame(
        {"effect": effect, "ratio": effect / effect[zero], "kl": kl / count},
        pd.Index(levels, name="strength"),
    )
    gain = np.sign(levels) * (effect - effect[zero]) - 1e-9 * abs(levels)
    table.attrs = {
        "best": float(levels[np.where(table.kl <= max_kl, gain, -np.inf).argmax()]),
        "target": listed,
    }
    return table
