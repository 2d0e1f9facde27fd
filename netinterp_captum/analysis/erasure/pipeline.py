"""``erase``: a plain model without a concept, by least-squares erasure (Belrose et al., 2023)."""

import logging
import warnings
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from scipy import linalg
from torch import Tensor, nn

from ...base.labels import Labels
from ...concept_graph import LayerConceptGraph
from ...data.batch import Batch
from ...data.feed import Feed
from ...fitting.fit import Fit
from ...fitting.labelling import AMOUNTS
from ...graph import Moments
from ...model.model import Model
from ...model.outputs import output_tensor
from ...model.reader import Reader, stream
from ...model.surgery import Affine, built_in, first_linear_input
from ...model.tap import Tap, run_edited
from ..diagnosis.outcomes import (
    TASKS,
    UnsuitableLabels,
    as_logits,
    at_real_places,
    divergence,
    kept_output,
    outcomes,
)
from ..selection import Selection, UnitOrLatent

MAX_NEURONS, MAX_CLASSES = 8192, 100
RIDGE = 1e-4  # of the mean variance, with many rows
MUCH_LEFT, MUCH_EFFECT, NOTABLE = 0.5, 0.25, 0.03
SAID = {
    "left": "share of the codes left",
    "changed": "predictions changed",
    "effect_left": "share of the effect left",
}
DISTRIBUTIONS = ("classes", "tags", "next_token", "sequence_to_sequence")


def _moments(fit: Fit, feed: Feed, units: Selection, labels: Labels) -> Moments:
    """Of each row, followed by the units' codes there and then by its example's class."""
    classes = (
        {label: i for i, label in enumerate(dict.fromkeys(labels.values()))}
        if labels.kind == "classes"
        else {}
    )
    moments = Moments()
    for (rows,), _ in stream([replace(fit.reader, pool=None, special=True)], feed.batches(title="Erasing")):
        columns = [rows.values, units.dictionary.codes(rows.values)]
        if 1 < len(classes) <= MAX_CLASSES:
            own = torch.tensor([classes.get(labels.get(example), -1) for example in rows.keys()[0].tolist()])
            columns.append((own[:, None] == torch.arange(len(classes))).to(rows.values))
        moments.update(torch.cat(columns, 1))
    return moments


def _eraser(fit: Fit, units: Selection, moments: Moments) -> Affine:
    """It takes away the units' directions times the best linear reading of how much more than usual a row holds.

    The mean stays, since a concept's absence is evidence to the model too.
    """
    width, count = fit.tap.width, len(units)
    covariance, mean = moments.covariance(), moments.mean
    scale = np.sqrt(covariance.diagonal()[width:])
    for label, size, definition in zip(units.labels, scale, units.definitions, strict=False):
        if not (size or definition):
            name = label.capitalize() if isinstance(label, str) else f"Unit {label}"
            raise ValueError(
                f"{name} never fires on this data, so nothing is known of it. Pass data where it does."
            )
    scale = np.where(scale > 0, scale, 1)
    causes = covariance[width:, width:] / scale / scale[:, None]
    slopes = (
        linalg.pinvh(causes, atol=1e-5) @ (covariance[width:, :width] / scale[:, None]) / scale[:, None]
    )[:count]
    shared = covariance[:width, width : width + count] @ slopes
    rest = (
        covariance[:width, :width]
        - shared
        - shared.T
        + slopes.T @ covariance[width : width + count, width : width + count] @ slopes
    )
    traces = [
        slope[None] if definition is None else definition.traces.double().numpy()
        for definition, slope in zip(units.definitions, slopes, strict=True)
    ]
    removed = linalg.orth(
        np.concatenate([x / linalg.norm(x, axis=1, keepdims=True) for x in traces]).T, rcond=1e-4
    ).T
    ridge = (RIDGE + 0.1 * width / moments.count) * (
        np.median(rest.diagonal()[rest.diagonal() > 0]) if rest.any() else 1
    )
    whitened = linalg.solve(rest + ridge * np.eye(width), removed.T, assume_a="sym")
    reading = linalg.solve(removed @ whitened, whitened.T)
    return Affine(*map(torch.from_numpy, (reading, removed, mean[:width] @ reading.T @ removed)))


def _at_input(fit: Fit, units: Selection, feed: Feed) -> tuple[Tap, Affine] | None:
    """The same erasure by the definitions' own readings, where all of them have one at the model's input."""
    known = [own.at_input for own in units.definitions if own and own.at_input]
    if len(known) < len(units) or (tap := first_linear_input(fit.tap, feed.first())) is None:
        return None
    removed, weights = (
        torch.stack([getattr(x, name) for x in known]).double() for name in ("direction", "weights")
    )
    reading = torch.linalg.pinv(weights @ removed.T, rtol=1e-4) @ weights
    batches = stream([Reader(tap, fit.modality)], feed.batches(title="Erasing"))
    mean = sum((rows.values.cpu().double().sum(0) for (rows,), _ in batches), 0 * weights[0]) / len(
        feed.examples
    )
    return tap, Affine(reading, removed, reading @ mean @ removed)


@torch.no_grad()
def _outputs(fit: Fit, model: Model, examples: Any) -> Tensor:
    parts = [(at, output_tensor(model(batch))) for at, batch, _ in fit.feed(examples).batches()]
    rows = torch.cat([x.reshape(len(x), -1).float().cpu() for _, x in parts])
    rows = rows[np.concatenate([at for at, _ in parts]).argsort()]
    return rows - rows.mean(1, True) if model.facts.task == "classes" else rows


def _gap(one: Tensor, other: Tensor) -> float:
    """Between the means, less what chance alone would give."""
    noise = one.var(0).sum() / len(one) + other.var(0).sum() / len(other)
    noise = min(noise, (one - other).var(0).sum() / len(one)) if one.shape == other.shape else noise
    return float(((one.mean(0) - other.mean(0)).square().sum() - 2 * noise).clamp(min=0).sqrt())


def _are_twins(one: Tensor, other: Tensor) -> bool:
    """Whether the n-th rows of the two go together."""
    return one.shape == other.shape and bool(
        (one - other).var(0).sum() <= (one.var(0) + other.var(0)).sum() / 2
    )


def _on_trials(fit: Fit, erased: Model, units: Selection) -> dict[str, Any]:
    """The largest share left of the output's gap between a definition's two lists, and whether all are twins."""
    if fit.tap.model.facts.task not in set(TASKS) - {"tags"}:
        return {}
    shares, twins = [], []
    for own in units.definitions:
        if own and own.trials[0]:
            before, after = (
                [_outputs(fit, model, x) for x in own.trials] for model in (fit.tap.model, erased)
            )
            twins.append(_are_twins(*before) or _are_twins(*after))
            if gap := _gap(*before):
                shares.append(_gap(*after) / gap)
    return ({"effect_left": max(shares)} if shares else {}) | ({"paired": all(twins)} if twins else {})


def _own_labels(feed: Feed) -> dict[int, Any]:
    indices, given = feed.examples.indices, feed.examples.labels
    if given is not None:
        return {index: given[index] for index in indices.tolist()}
    groups = np.array_split(indices, 1 + len(indices) // 64)
    if all(label is None for label in next(feed.examples.read(groups[:1]))[1]):
        return {}
    return dict(zip(indices.tolist(), (x for _, own in feed.examples.read(groups) for x in own), strict=True))


def _edited_layer(fit: Fit, tap: Tap, edit: Affine, batch: Batch, values: Tensor) -> Tensor:
    if tap is fit.tap:
        return edit(values)
    seen: list[Tensor] = []
    run_edited({tap: edit, fit.tap: lambda rows: seen.append(rows) or rows}, batch)  # type: ignore[func-returns-value]
    return seen[0]


@torch.no_grad()
def _cost(
    fit: Fit, erased: Model, tap: Tap, edit: Affine, units: Selection, feed: Feed, labels: Labels, names: Any
) -> dict[str, Any]:
    """Measured on the new model itself."""
    sums: dict[str, list[Tensor]] = defaultdict(list)
    kept: tuple[dict[int, Any], ...] = ({}, {})
    task, reader = fit.tap.model.facts.task, replace(fit.reader, pool=None, special=True)
    for examples, batch, _ in feed.batches(title="Measuring the cost"):
        output, values, mask = fit.tap.read_through(batch)
        both = output_tensor(output), output_tensor(erased(batch))
        layers = values, _edited_layer(fit, tap, edit, batch, values)
        codes, left = (
            units.dictionary.codes(reader.rows(examples, batch, each, mask).values) for each in layers
        )
        sums["codes"].append(torch.stack([codes.sum(), left[codes > 0].sum()])[None])
        before, after = (at_real_places(each, batch).float() for each in both)
        if task in DISTRIBUTIONS:
            before, after = (as_logits(each, fit.tap.model.facts.threshold) for each in (before, after))
            sums["changed"].append(before.argmax(1) != after.argmax(1))
            sums["kl"].append(divergence(before, after))
        else:
            sums["mean_change"].append((after - before).abs().mean(1))
        for store, rows in zip(kept, both if labels and task in TASKS else (), strict=False):
            for index, row in zip(examples.tolist(), rows, strict=True):
                example = feed.examples[index] if task == "tags" else None
                store[index] = kept_output(row, example, batch, fit.modality, fit.tap.model)
    total, left = torch.cat(sums.pop("codes")).sum(0)
    cost = {"left": float(left / total)} | {
        name: float(torch.cat(x).float().mean()) for name, x in sums.items()
    }
    for name, store in zip(("before", "after"), filter(None, kept), strict=False):
        try:
            found = outcomes(store, labels, fit.tap.model, names, None)
        except UnsuitableLabels:  # Labels that merely came with the data need not be the model's classes.
            if feed.examples.labels is None:
                break
            raise
        if found.confidence is not None:
            cost[f"accuracy_{name}"] = 1 - float(found.errors.mean())
        else:
            truth = np.array([labels[index] for index in found.examples], float)
            cost[f"error_{name}"] = float(abs(np.reshape(found.predictions, truth.shape) - truth).mean())
    return cost


def _say(cost: dict[str, Any]) -> None:
    # A defined concept is held at its mean, where its code may still fire. Its effect says more.
    said = {name: x for name, x in cost.items() if name != "left" or "effect_left" not in cost}
    figures = ", ".join(
        f"{SAID.get(name, name.replace('_', ' '))} {x:.3g}"
        for name, x in said.items()
        if isinstance(x, float)
    )
    logging.getLogger("netinterp_captum").warning(
        "Erased units %s, %s. On %d examples: %s.", cost["units"], cost["where"], cost["n_examples"], figures
    )
    if not cost["folded"]:
        warnings.warn(
            "The layer has no weights to hold the edit, so the model has a new module. Save it whole, with "
            "torch.save(model, path): from_pretrained or a freshly built model would lose the edit. To keep the "
            "architecture, fit a linear layer that has a bias, as in LayerConceptGraph(model, name).",
            stacklevel=3,
        )
    if cost.get("accuracy_after", 0) < cost.get("accuracy_before", 0) - NOTABLE:
        warnings.warn(
            f"Accuracy on this data fell from {cost['accuracy_before']:.2f} to {cost['accuracy_after']:.2f}. "
            "That is expected if the concept predicts the label here. If it does not, the unit holds real evidence "
            "too: define the concept by examples that differ in nothing else.",
            stacklevel=3,
        )
    if not cost.get("paired", True):
        warnings.warn(
            "The concept's examples and counterexamples do not look like pairs, so whatever else tells them apart was "
            "erased too. That can reverse a shortcut, and flatter the accuracy. Define it from the same examples with "
            "and without the concept, in the same order.",
            stacklevel=3,
        )
    elif cost.get("effect_left", 0) > MUCH_EFFECT:
        warnings.warn(
            f"The output still tells the concept's examples from its counterexamples, by {cost['effect_left']:.0%} of "
            "what it did. Define and erase it at an earlier layer, before the model has mixed it with other things.",
            stacklevel=3,
        )
    elif "effect_left" not in cost and cost["left"] > MUCH_LEFT:
        warnings.warn(
            f"The units' codes are still {cost['left']:.0%} of what they were: the layer holds them in a way that no "
            "linear edit removes. Try an earlier layer.",
            stacklevel=3,
        )


def erase(
    concepts: LayerConceptGraph,
    units: UnitOrLatent | Iterable[UnitOrLatent],
    data: Any,
    *,
    labels: Any = None,
    class_names: Any = None,
    batch_size: int = 32,
    additional_forward_args: Any = None,
    show_progress: bool = False,
) -> nn.Module:
    """A copy of the model whose layer no longer holds these units. It needs only PyTorch and the model's own class.

    The edit is affine. It goes into existing weights where that gives the same outputs, and else into a new module.

    Args:
        units: Units' numbers, or latents.
        data: Ordinary examples, on which the edit is kept as small as it can be. Two passes are made.
        labels: One an example. They add the accuracy before and after. They also keep a discovered unit's
            erasure from taking the rest of a class with it.
        class_names: As in :func:`diagnose`.

    Returns:
        The model. Its dictionary ``erasure`` says ``where`` the edit went and what it cost on the data: the share
        of the codes ``left``, of the predictions ``changed``, and the mean ``kl``. For a defined unit,
        ``effect_left`` is the share that is left of the output's gap between its examples and counterexamples,
        and ``paired`` says whether those look like the same examples with and without the concept.

    Example:
        >>> network, rows = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2)), torch.randn(500, 4)
        >>> erase(LayerConceptGraph(network, "0").fit(rows), [0], rows).erasure["where"]
        "folded into the weights of '0'"
    """
    fit = concepts.fitted
    chosen = Selection.of(fit.units, units).without_emptied_units()
    if not chosen:
        raise ValueError("There is no unit to erase. Pass their numbers, as in erase(concepts, [3], data).")
    if fit.tap.model.root is None or fit.tap.layer.name is None:
        raise ValueError(
            "Only an nn.Module can be copied. Give LayerConceptGraph the module, not a function that calls it."
        )
    if fit.tap.width > MAX_NEURONS:
        raise ValueError(
            f"Erasure takes at most {MAX_NEURONS:,} neurons, and this layer has {fit.tap.width:,}. Fit a narrower one."
        )
    feed, task = (
        fit.feed(data, labels, batch_size, additional_forward_args, show_progress),
        concepts.facts.task,
    )
    typed = Labels.of(_own_labels(feed), lambda: task == "tags", task in AMOUNTS)
    batch = feed.first(4).map(Tensor.detach)
    tap, edit = _at_input(fit, chosen, feed) or (
        fit.tap,
        _eraser(fit, chosen, _moments(fit, feed, chosen, typed)),
    )
    erased, is_folded, where = built_in(tap, batch, edit)
    cost = {"units": chosen.labels, "where": where, "folded": is_folded, "n_examples": len(feed.examples)}
    assert erased.root is not None
    vars(erased.root)["erasure"] = cost = cost | _cost(
        fit, erased, tap, edit, chosen, feed, typed, class_names
    )
    with suppress(FileNotFoundError):  # The definition's pictures may have moved.
        cost.update(_on_trials(fit, erased, chosen))
    _say(cost)
    return erased.root
