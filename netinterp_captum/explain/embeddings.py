"""An embedding model's vector for an example, and its cosine with another as a value to explain."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..base.tensors import at_least_float32
from ..data.batch import Batch
from ..modalities import Modality, Text
from ..model.frames import frame_mask
from ..model.model import Model
from ..model.outputs import output_tensor
from .forward_pass import ForwardPass, attention_mask


def embedding_of(model: Model, output: Any, batch: Batch) -> Tensor:
    """``(rows, width)``: the model's own embedding or, where it pools no text, the mean of its hidden states."""
    states, attended = at_least_float32(output_tensor(output)), attention_mask(batch)
    if states.ndim == 2:
        return states[:, : getattr(model.root, "truncate_dim", None)]  # A SentenceTransformer's setting.
    if states.ndim == 3 and attended is not None:
        weights = frame_mask(model, attended, states.shape[1])[..., None].to(states)
        if weights.shape[:-1] == states.shape[:2]:
            return (states * weights).sum(1) / weights.sum(1).clamp(min=1)
    if isinstance(output, Mapping) and "pooler_output" in output:
        return at_least_float32(output["pooler_output"]).flatten(1)
    return states.mean(1) if states.ndim == 3 else states.flatten(2).mean(2)


def unit_embedding(model: Model, output: Any, batch: Batch) -> Tensor:
    return functional.normalize(embedding_of(model, output, batch))


def compared_texts(modality: Modality, example: Any) -> tuple[str, ...]:
    """The two texts of a pair for an embedding model. Any other example has none."""
    return modality.compared_texts(example) if isinstance(modality, Text) else ()


def first_text(modality: Modality, example: Any) -> Any:
    """An example that the model can read alone: of a pair for an embedding model, the first text."""
    return (*compared_texts(modality, example), example)[0]


def is_vector(target: Any) -> bool:
    """Whether the target holds amounts, where Captum's targets hold indices."""
    return isinstance(target, tuple) and any(isinstance(item, float) for item in target)


def direction_of(target: str | tuple[float, ...], forward_pass: ForwardPass) -> Tensor:
    """A text's embedding, or a vector, at length 1."""
    model, modality = forward_pass.model, forward_pass.modality
    if isinstance(target, str):
        if forward_pass.tokenizer is None:
            raise ValueError(f"The target {target!r} needs the Text modality. Pass its embedding instead.")
        batch = Batch.of(modality.encode([target]), forward_pass.batch.extra)
        return unit_embedding(model, model(batch), batch)[0]
    embedding = embedding_of(model, forward_pass.output, forward_pass.batch)[0]
    vector = torch.tensor(target).to(embedding)
    if vector.shape != embedding.shape:
        raise ValueError(
            f"The target has {len(vector)} numbers, but the model's embeddings have {len(embedding)}. Pass an "
            "embedding from this model."
        )
    if not 0 < vector.norm() < torch.inf:
        raise ValueError("The target vector is 0 or not finite, so it has no cosine with anything.")
    return vector / vector.norm()
