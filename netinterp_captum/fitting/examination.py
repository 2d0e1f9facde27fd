"""Finding a model's facts out, on the user's own first examples, before anything rests on them."""

import logging
import re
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
from ..model.hook_point import HookPoint
from ..model.model import DECODER_INPUTS, Model
from ..model.output_ranges import trace_operations, trace_output
from ..model.outputs import (
    are_probabilities,
    children_of,
    float_tensors,
    main_key,
    output_tensor,
    outputs_agree,
)
from ..model.reader import Reader

EMBEDDING_KEY = re.compile(r"(embeds|embeddings?|hidden_states?|pooler_output|feature_maps)$")
MIN_EMBEDDING_WIDTH = 8
CLASS_AXES = {"dense": 1, "tags": 2}

# The first examples, each beside the batch that a modality makes of it alone.
Samples = Callable[[Modality], Sequence[tuple[Any, Batch]]]


def _chosen_name(model: Model) -> str:
    chosen = model.facts.output
    return chosen if isinstance(chosen, str) and EMBEDDING_KEY.search(chosen) else "logits"


def _is_pooled(model: Model, values: Tensor) -> bool:
    """Whether rows without a name are embeddings: each has length 1, or is as wide as the transformer inside."""
    if values.ndim != 2 or values.shape[1] < MIN_EMBEDDING_WIDTH:
        return False
    has_length_1 = (values.float().norm(dim=1) - 1).abs().max() < min(0.01, 100 * model.rounding)
    is_as_wide = values.shape[1] == getattr(model.config, "hidden_size", None)
    return bool(has_length_1 and values.min() < 0) or (is_as_wide and not are_probabilities(values))


def _task(model: Model, output: Any) -> str:
    values = output_tensor(output)
    keys = list(map(str, output)) if isinstance(output, Mapping) else ["logits"]
    name = str(main_key(output)) if isinstance(output, Mapping) else _chosen_name(model)
    problem = getattr(model.config, "problem_type", None)
    if {"start_logits", "end_logits"} <= set(keys):
        return "spans"
    if "depth" in name:
        return "regression"
    if "logits" not in name and (values.ndim > 2 or EMBEDDING_KEY.search(name)):
        return "embedding"
    if not isinstance(output, Mapping) and _is_pooled(model, values):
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
        return "sequence_to_sequence" if model.is_encoder_decoder else "next_token"
    return "detection" if "pred_boxes" in keys else "tags"


def _require_suitable_task(task: str | None, values: Tensor) -> None:
    if (
        (task in ("score", "similarity") and values.numel() != len(values))
        or (task in ("classes", "labels") and values.ndim != 2)
        or (task in ("tags", "next_token", "sequence_to_sequence", "detection") and values.ndim != 3)
        or (task == "dense" and values.ndim <= 2)
    ):
        raise ValueError(
            f"The task {task!r} does not suit an output of shape {tuple(values.shape[1:])} for each example. Choose "
            "another, or leave it to be found."
        )


def _require_a_name_for_each_class(model: Model, values: Tensor) -> None:
    names, task = model.facts.class_names, model.facts.task
    if names is None or task not in ("classes", "labels", *CLASS_AXES):
        return
    n_classes = values.shape[CLASS_AXES.get(task or "", 1)]
    if len(names) != n_classes and (len(names), n_classes) != (2, 1):
        raise ValueError(
            f"class_names has {len(names):,} names, but the model has {n_classes:,} outputs. Name all of the model's "
            "classes in their order, also those that your data lacks."
        )


def _with_threshold(model: Model, batch: Batch, values: Tensor) -> Model:
    """A probability is decided at 0.5. Several that do not compete are labels."""
    task = model.facts.task
    is_lone = task in ("score", "similarity") or (task in CLASS_AXES and values.shape[CLASS_AXES[task]] == 1)
    if not ((is_lone or task in ("classes", "labels")) and 0 <= values.min() <= values.max() <= 1):
        return model
    operation = trace_output(lambda: output_tensor(model(batch)))
    if not operation.is_probability or (task == "classes" and operation.competes):
        return model
    return model.with_facts(threshold=0.5, task=task if is_lone else "labels")


def _gives_probabilities(model: Model, values: Tensor, batches: Sequence[Batch]) -> bool:
    """Logits may add up to 1 by chance, so other examples and the model's operations must agree."""
    axis = 1 if model.facts.task == "dense" else -1
    if values.shape[axis] == 1 or not are_probabilities(values.movedim(axis, -1)):
        return False
    others = (output for output in map(model.output_or_none, batches[1:]) if output is not None)
    if not all(are_probabilities(output.movedim(axis, -1)) for output in others):
        return False
    return not trace_output(lambda: output_tensor(model(batches[0]))).is_signed


def _candidate_outputs(output: Any) -> list[Any]:
    """The keys or places of an output's tensors, unless it is clear which of them is the prediction."""
    items = {} if type(output).__module__.startswith("transformers.") else children_of(output)
    keys = [key for key, item in items.items() if isinstance(item, Tensor) and item.is_floating_point()]
    return keys if len(keys) > 1 and not {"logits", "sentence_embedding"} & set(keys) else []


def _with_chosen_output(model: Model, batch: Batch) -> Model:
    """Of several outputs, the first that is no loss, no input, and no hidden state from which another is computed."""
    with trace_operations() as operation_of:
        output = model(batch)
    keys = _candidate_outputs(output)
    inputs = float_tensors(model.placed(batch).inputs)
    new = [
        key for key in keys if not any(torch.equal(output[key], given.to(output[key])) for given in inputs)
    ]
    made_by = {key: operation_of(output[key]) for key in new if output[key].ndim}
    final = [key for key in made_by if not any(other.reads(made_by[key]) for other in made_by.values())]
    chosen = [*final, *keys][0]
    if output[chosen].ndim == 3:  # Hidden states give way to the embedding that is pooled from them.
        as_wide = [key for key in final if output[key].shape[1:] == output[chosen].shape[2:]]
        pooled = [key for key in as_wide if EMBEDDING_KEY.search(str(key)) or _is_pooled(model, output[key])]
        chosen = [*pooled, chosen][0]
    message = 'The model returns the outputs %s. Explaining %r; for another, pass facts={"output": ...}.'
    logging.getLogger("netinterp_captum").warning(message, keys, chosen)
    return model if output[chosen] is output_tensor(output) else model.with_facts(output=chosen)


def _with_decoder_start(model: Model, batch: Batch) -> Model:
    """A decoder that fails without an input of its own, as Whisper's does, is given the token that it starts with."""
    if not model.is_encoder_decoder or model.facts.decoder_start is not None:
        return model
    unused = {*DECODER_INPUTS, "decoder_attention_mask"}
    source = replace(batch, inputs={key: value for key, value in batch.inputs.items() if key not in unused})
    started = model.with_facts(decoder_start=model.first_decoder_token)
    needs_start = model.output_or_none(source) is None and started.output_or_none(source) is not None
    return started if needs_start else model


def _input_gradient_is_sound(model: Model, batches: Sequence[Batch]) -> bool:
    with Attempt() as attempt:
        continuous = replace(Continuous.of(model, batches[0]), keys=(batches[0].main,))
    if attempt.error is not None:
        return False

    def run(trial: int, values: Tensor) -> Tensor:
        batch = batches[trial % len(batches)].repeat(len(values))
        return output_tensor(continuous.call(model, batch, (values,)))

    def point(trial: int) -> Tensor:
        return continuous.values(batches[trial % len(batches)])[0]

    # One row of a table may hide a category: nothing moves a 0.
    first = point(0)
    is_right = is_sound(run, point, model.rounding, thorough=first.ndim == 2)
    return is_right and (first.ndim < 4 or is_the_same_alone(run, first))


def _layer_gradient_is_sound(hook_point: HookPoint, batch: Batch) -> bool:
    example, activations = batch.split(1)[0], hook_point.read(batch)[0][:1]

    def run(_: int, values: Tensor) -> Tensor:
        return output_tensor(hook_point.run(example.repeat(len(values)), values.to))

    return is_sound(run, lambda _: activations, hook_point.model.rounding) and is_the_same_alone(
        run, activations
    )


def examine(model: Model, modality: Modality, samples: Samples) -> tuple[Model, Batch | None]:
    """The model with its facts, and one short example if the model ran on it alone.

    A model that fails here keeps the facts that it declares. The fit itself then says what is wrong.
    """

    def size(sample: tuple[Any, Batch]) -> int:
        return int(sample[1].inputs[sample[1].main].numel())

    model = model.with_facts(**modality.declared_facts(model))
    by_size = sorted(samples(modality.bind(model)), key=size)
    by_size = [sample for sample in by_size if size(sample) > 4] or by_size
    if not by_size:
        return model, None
    example, batch = by_size[0]
    model = _with_decoder_start(model, batch)
    with torch.no_grad(), Attempt() as attempt:
        output = model(batch)
        if isinstance(output, list) and len(output) == 1 and len(model(batch.repeat(2))) == 2:
            return model.with_facts(lists_outputs=True), batch
        if _candidate_outputs(output):
            model = _with_chosen_output(model, batch.repeat(2))
            output = model(batch)
        twice = model.output_or_none(batch.repeat(2))
        if twice is not None and twice.shape == (2, *output_tensor(output).shape):
            model = model.with_facts(squeezes=True)
            output = model(batch)
        values = output_tensor(output)
    if attempt.error is not None or values.ndim == 0:
        return model, None
    model = model.with_facts(task=_task(model, output))
    _require_suitable_task(model.facts.task, values)
    _require_a_name_for_each_class(model, values)
    model, batches = _with_threshold(model, batch, values), [sample[1] for sample in by_size]
    model = model.with_facts(gives_probabilities=_gives_probabilities(model, values, batches))
    again = twice[:1] if twice is not None and twice.shape[1:] == values.shape[1:] else None
    if again is not None and not outputs_agree(again, values, 100 * model.rounding):
        if "repeatable" not in model.overrides:
            warnings.warn(
                "The model gives two outputs for one example: it samples, or mixes the examples of a batch. Any "
                "explanation will hold that noise, and none can be checked. Turn the sampling off or, to accept it, "
                'pass facts={"repeatable": False}.',
                stacklevel=5,
            )
        return model.with_facts(repeatable=False), batch
    if not batch.inputs[batch.main].is_floating_point():
        with Attempt():
            model = model.with_facts(n_tables=len(embedding_tables(model, batch, search=True)))
    model = model.with_facts(**modality.bind(model).tried_facts(model, example, batch, values))
    if "input_gradient" not in model.overrides:
        model = model.with_facts(input_gradient=_input_gradient_is_sound(model, batches))
    return model, batch


def attach(
    hook_point: HookPoint,
    modality: Modality,
    batch: Batch | None,
    mask: Callable[..., Any] | None,
    pool: str | None,
) -> tuple[Reader, Modality]:
    """Add the facts that depend on the layer. ``modality`` is the user's own, and ``batch`` one example."""
    model = hook_point.model
    if model.is_encoder_decoder and modality.direct_intake():
        core: Any = model.core
        model = model.with_facts(in_decoder=core.get_decoder() in hook_point.layer.lineage())
    model = model.with_facts(**modality.bind(model).layer_facts(hook_point, batch))
    if batch is not None and not model.facts.input_gradient and "layer_gradient" not in model.overrides:
        model = model.with_facts(layer_gradient=_layer_gradient_is_sound(hook_point, batch))
    modality = modality.bind(model)
    return Reader(
        replace(hook_point, layer=replace(hook_point.layer, model=model)), modality, mask, pool
    ), modality
