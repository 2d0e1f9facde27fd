"""Finding a model's facts out, on the user's own first examples, before anything rests on them."""

import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..base.failures import Attempt
from ..data.batch import Batch
from ..explain.inputs import Continuous
from ..explain.soundness import is_sound, is_the_same_alone
from ..modalities import Modality
from ..model.embedding import embedding_tables
from ..model.model import Model
from ..model.origins import OriginTracer, origin_of
from ..model.outputs import agree, output_tensor, rival_items
from ..model.reader import Reader
from ..model.tap import Tap

VECTORS = (
    "embeds",
    "embedding",
    "embeddings",
    "hidden_state",
    "hidden_states",
    "pooler_output",
    "feature_maps",
)
CLASS_AXES = {"dense": 1, "tags": 2}

# The first examples as this modality encodes them, each alone, beside the example itself.
Samples = Callable[[Modality], Sequence[tuple[Any, Batch]]]


def _task(model: Model, output: Any) -> str:
    values, keys = (
        output_tensor(output),
        list(map(str, output)) if isinstance(output, Mapping) else ["logits"],
    )
    problem = getattr(model.config, "problem_type", None)
    if {"start_logits", "end_logits"} <= set(keys):
        return "spans"
    if "logits" not in keys and "depth" in keys[0]:
        return "regression"
    if "logits" not in keys and "logits" not in keys[0] and (values.ndim > 2 or keys[0].endswith(VECTORS)):
        return "embedding"
    if values.ndim <= 2 and problem == "regression":
        return "regression"
    if values.numel() == len(values):
        return "score"
    if values.ndim == 2:
        return "labels" if problem == "multi_label_classification" else "classes"
    if values.ndim > 3:
        return "dense"
    if model.generates:
        return "sequence_to_sequence" if getattr(model.config, "is_encoder_decoder", False) else "next_token"
    return "detection" if "pred_boxes" in keys else "tags"


def _require_fitting_task(task: str | None, values: Tensor) -> None:
    is_one = values.numel() == len(values)
    needs = {"score": is_one, "similarity": is_one, "classes": values.ndim == 2, "labels": values.ndim == 2}
    needs |= dict.fromkeys(("tags", "next_token", "sequence_to_sequence", "detection"), values.ndim == 3)
    if not (needs | {"dense": values.ndim > 2}).get(task or "", True):
        raise ValueError(
            f"The task {task!r} does not suit an output of shape {tuple(values.shape[1:])} an example. Choose another, "
            "or leave it to be found."
        )


def _with_threshold(model: Model, batch: Batch, values: Tensor) -> Model:
    """A probability is decided at 0.5. Several that do not compete are labels."""
    task = model.facts.task
    is_lone = task in ("score", "similarity") or (
        task in ("dense", "tags") and values.shape[CLASS_AXES[task]] == 1
    )
    if not ((is_lone or task in ("classes", "labels")) and 0 <= values.min() <= values.max() <= 1):
        return model
    origin = origin_of(lambda: output_tensor(model(batch)))
    if not origin.is_probability or (task == "classes" and origin.competes):
        return model
    return model.knowing(threshold=0.5, task=task if is_lone else "labels")


@torch.no_grad()
def _with_output(model: Model, batch: Batch) -> Model:
    """Of several outputs, the first that is neither a loss nor a hidden state from which another is computed."""
    with OriginTracer() as tracer:
        output = model(batch)
    rivals = rival_items(output)
    origins = {key: tracer.origin(output[key]) for key in rivals if output[key].ndim}
    final = (key for key in origins if not any(other.reads(origins[key]) for other in origins.values()))
    chosen = next(final, rivals[0])
    logging.getLogger("netinterp_captum").warning(
        'The model returns the outputs %s. Explaining %r; for another, pass facts={"output": ...}.',
        rivals,
        chosen,
    )
    return model if output[chosen] is output_tensor(output) else model.knowing(output=chosen)


def _input_gradient_is_sound(model: Model, batches: Sequence[Batch]) -> bool:
    with Attempt() as attempt:
        continuous = replace(Continuous.of(model, batches[0]), keys=(batches[0].main,))
    if attempt.error is not None:
        return False

    def run(trial: int, values: Tensor) -> Tensor:
        return output_tensor(
            continuous.call(model, batches[trial % len(batches)].repeat(len(values)), (values,))
        )

    def point(trial: int) -> Tensor:
        return continuous.values(batches[trial % len(batches)])[0]

    # One row of a table may hide a category: nothing moves a 0.
    first = point(0)
    is_right = is_sound(run, point, model.rounding, thorough=first.ndim == 2)
    return is_right and (first.ndim < 4 or is_the_same_alone(run, first))


def examine(model: Model, modality: Modality, samples: Samples) -> tuple[Model, Batch | None]:
    """The model with its facts, and one short example if the model ran on it alone.

    A model that fails here keeps the facts that it declares. The fit itself then says what is wrong.
    """
    model = model.knowing(**modality.declared_facts(model))
    pairs = sorted(samples(modality.bind(model)), key=lambda pair: pair[1].inputs[pair[1].main].numel())
    pairs = [pair for pair in pairs if pair[1].inputs[pair[1].main].numel() > 4] or pairs
    if not pairs:
        return model, None
    example, batch = pairs[0]
    with torch.no_grad(), Attempt() as attempt:
        output = model(batch)
        if rival_items(output):
            model = _with_output(model, batch.repeat(2))
            output = model(batch)
        values, twice = output_tensor(output), model.output_or_none(batch.repeat(2))
        if twice is not None and twice.shape == (2, *values.shape):
            model = model.knowing(squeezes=True)
            values = output_tensor(output := model(batch))
    if attempt.error is not None or values.ndim == 0:
        return model, None
    model = model.knowing(task=_task(model, output))
    _require_fitting_task(model.facts.task, values)
    model = _with_threshold(model, batch, values)
    if (
        twice is not None
        and twice.shape[1:] == values.shape[1:]
        and not agree(twice[:1], values, 100 * model.rounding)
    ):
        if "repeatable" not in model.overrides:
            warnings.warn(
                "The model gives two outputs for one example: it samples, or mixes the examples of a batch. Any "
                "explanation will hold that noise, and none can be checked. Turn the sampling off or, to accept it, "
                'pass facts={"repeatable": False}.',
                stacklevel=5,
            )
        return model.knowing(repeatable=False), batch
    if not batch.inputs[batch.main].is_floating_point():
        with Attempt():
            model = model.knowing(n_tables=len(embedding_tables(model, batch, search=True)))
    model = model.knowing(**modality.bind(model).tried_facts(model, example, batch, values))
    if "input_gradient" not in model.overrides:
        model = model.knowing(input_gradient=_input_gradient_is_sound(model, [each for _, each in pairs]))
    return model, batch


def attach(
    tap: Tap, modality: Modality, batch: Batch | None, mask: Callable[..., Any] | None, pool: str | None
) -> tuple[Reader, Modality]:
    """Add the facts that depend on the layer. ``modality`` is the user's own, and ``batch`` one example."""
    model = tap.model
    if batch is not None:
        model = model.knowing(**modality.bind(model).layer_facts(tap, batch))
    if batch is not None and not model.facts.input_gradient and "layer_gradient" not in model.overrides:
        rows, values = batch.split(1)[0], tap.read(batch)[0][:1]

        def run(_: int, points: Tensor) -> Tensor:
            return output_tensor(tap.run(rows.repeat(len(points)), lambda own: points.to(own)))

        model = model.knowing(
            layer_gradient=is_sound(run, lambda _: values, model.rounding) and is_the_same_alone(run, values)
        )
    tap = replace(tap, layer=replace(tap.layer, model=model))
    modality = modality.bind(model).align(lambda batch: tuple(tap.read(batch)[0].shape[1:-1]))
    return Reader(tap, modality, mask, pool), modality
