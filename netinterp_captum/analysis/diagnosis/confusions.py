"""The classes that fail, what they are taken for, and the concepts that push them that way."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ...base.sampling import subsample
from ...data.batch import Batch
from ...data.feed import Feed
from ...explain.shares import estimate_shares
from ...fitting.fit import Fit
from ...model.outputs import output_tensor
from ..outputs import as_logits
from .descriptions import numbered
from .outcomes import Outcomes
from .result import spoken

N_EXPLAINED, MIN_COUNT = 3, 3  # confusions, and the errors of one
N_COMPARED, N_STEPS = 16, 5  # examples on each side, and steps for each example
N_TOGETHER = 4  # So few examples differ much in length, and a batch of them all would be half padding.
N_CAUSES = 5  # units, and as many latents
SURE, NOTABLE = 2.0, 0.02  # standard errors, and a share of the whole difference
CAUSE_COLUMNS = ("label", "prediction", "concept", "unit", "latent", "in_errors", "in_correct", "text")


def _named(numbers: Any, outcomes: Outcomes) -> list[Any]:
    return [outcomes.class_names[number] for number in numbers]


def class_table(outcomes: Outcomes) -> pd.DataFrame:
    decisions = outcomes.decisions
    table = (
        (decisions.label != decisions.prediction).groupby(decisions.label).agg(size="size", error_rate="mean")
    )
    table.index = pd.Index(_named(table.index, outcomes), name="class")
    return table.sort_values(["error_rate", "size"], ascending=False)


def _confusion_counts(outcomes: Outcomes) -> pd.Series:
    wrong = outcomes.decisions.query("label != prediction and prediction >= 0")
    return wrong.groupby(["label", "prediction"]).size().sort_values(ascending=False, kind="stable")


def confusion_table(outcomes: Outcomes) -> pd.DataFrame:
    table = _confusion_counts(outcomes).reset_index(name="count")
    return table.assign(label=_named(table.label, outcomes), prediction=_named(table.prediction, outcomes))


def _shares(
    fit: Fit, feed: Feed, examples: Any, label: int, prediction: int
) -> tuple[np.ndarray, np.ndarray]:
    """``(examples, units)`` and ``(examples, latents)``: shares in the margin of the prediction over the label."""
    dictionary, max_rows = fit.units.dictionary, min(feed.batch_size, N_TOGETHER * N_STEPS)
    feed = replace(feed, batch_size=min(feed.batch_size, N_TOGETHER))

    def margin(output: Any, batch: Batch) -> Tensor:
        logits = as_logits(output_tensor(output).reshape(len(batch), -1), fit.hook_point.model.facts)
        return logits[:, prediction] - logits[:, label]

    units, latents = [torch.empty(0, len(dictionary))], [torch.empty(0, dictionary.n_latents)]
    for _, batch, _ in feed.batches(subsample(examples, N_COMPARED), title="Explaining a confusion"):
        shares = estimate_shares(fit.reader, dictionary, batch, margin, n_steps=N_STEPS, max_rows=max_rows)
        by_latent = shares.latents.new_zeros(len(batch), dictionary.n_latents)
        latents.append(
            by_latent.scatter_add(1, shares.codes.indices.flatten(1), shares.latents.flatten(1)).cpu()
        )
        units.append(shares.totals.cpu())
    return torch.cat(units).numpy(), torch.cat(latents).numpy()


def _pushing(in_errors: np.ndarray, in_correct: np.ndarray) -> Iterator[tuple[int, float, float]]:
    """The columns whose mean share is clearly higher in the errors, best first, with the two means."""
    sides = [in_errors, in_correct] if len(in_correct) else [in_errors]
    correct_means = in_correct.mean(0) if len(in_correct) else np.full(in_errors.shape[1], np.nan)
    excess = in_errors.mean(0) - np.nan_to_num(correct_means)
    standard_error = np.sqrt(sum(shares.var(0) / len(shares) for shares in sides))
    is_clear = (excess > SURE * standard_error) & (excess > NOTABLE * abs(excess.sum()))
    for column in np.flatnonzero(is_clear)[np.argsort(-excess[is_clear])][:N_CAUSES].tolist():
        yield column, float(in_errors[:, column].mean()), float(correct_means[column])


def _in_words(pair: list[Any], in_errors: float, in_correct: float) -> str:
    label, prediction = pair
    if in_errors > 0:
        sign, verb, side = 1, "adds", prediction
    else:
        sign, verb, side = -1, "adds only", label
    text = f"{verb} {sign * in_errors + 0:+.2f} towards {spoken(side)} in these errors"
    return (
        text if np.isnan(in_correct) else f"{text}, and {sign * in_correct + 0:+.2f} where the model is right"
    )


def cause_table(fit: Fit, feed: Feed, outcomes: Outcomes) -> pd.DataFrame:
    counts, rows = _confusion_counts(outcomes), list[tuple[Any, ...]]()
    can_explain = outcomes.has_one_class and fit.hook_point.model.facts.layer_gradient
    for label, prediction in counts.index[counts >= MIN_COUNT][:N_EXPLAINED] if can_explain else ():
        of_class, pair = (
            outcomes.decisions[outcomes.decisions.label == label],
            _named((label, prediction), outcomes),
        )
        wrong, right = (
            _shares(fit, feed, of_class.example[of_class.prediction == answer], label, prediction)
            for answer in (prediction, label)
        )
        for unit, *means in _pushing(wrong[0], right[0]):
            rows.append(
                (
                    *pair,
                    numbered("unit", unit, fit.units[unit].name),
                    unit,
                    None,
                    *means,
                    _in_words(pair, *means),
                )
            )
        for index, *means in _pushing(wrong[1], right[1]) if fit.units.has_directions else ():
            latent = fit.latents[index]
            if latent.unit is None or len(fit.units[latent.unit].latents) > 1:
                rows.append(
                    (
                        *pair,
                        numbered("latent", index, latent.name),
                        latent.unit,
                        index,
                        *means,
                        _in_words(pair, *means),
                    )
                )
    return pd.DataFrame(rows, columns=CAUSE_COLUMNS).astype({"unit": "Int64", "latent": "Int64"})
