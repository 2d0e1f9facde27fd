"""The first stage: reading the user's data, and learning from its first examples what the model and modality need."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..base.hashing import content_hash
from ..base.processes import Processes
from ..base.sampling import subsample
from ..data.batch import Batch
from ..data.columns import detached, is_table_row
from ..data.examples import Examples
from ..data.feed import Feed
from ..explain.embeddings import compared_texts, first_text
from ..modalities import Modality, Tabular, Text
from ..model.model import Model
from .examination import Samples, examine
from .labelling import with_task_of_labels
from .settings import FitSettings

N_EXAMINED, N_TRIAL = 4, 8
N_TYPICAL = 4096  # The rows from which a table's typical values are taken.
N_ENCODINGS = 4


@dataclass(frozen=True, eq=False)
class Prepared:
    """The model with its facts, the modality as adapted to the data, and this rank's examples.

    Attributes:
        trial_batch: The first examples of all the data, so that a rank with an empty shard learns the layer too.
        short_example: One short example, if the model ran on it alone.
    """

    model: Model
    modality: Modality
    feed: Feed
    trial_batch: Batch
    short_example: Batch | None


def prepare(model: Model, data: Any, labels: Any, settings: FitSettings, processes: Processes) -> Prepared:
    modality = _or_own_tokenizer(settings.modality, model)
    of_lists = modality.lists_are_examples()
    examples = Examples.of(data, labels, of_lists, settings.last_is_label, settings.batched, processes)
    feed = Feed(
        examples,
        modality.bind(model),
        settings.batch_size,
        settings.additional_forward_args,
        settings.show_progress,
    )
    modality = _adapted(modality, model, feed, processes)
    model, short_example = examine(model, modality, _first_examples(feed, processes))
    feed = replace(feed, modality=modality.bind(model))
    feed = _with_pairs_apart(feed, modality.bind(model), processes)
    _require_repeatable_encoding(feed)
    feed = replace(feed, modality=modality.bind(model).for_fitted_data())
    model = with_task_of_labels(model, feed, processes)
    device = "cpu" if processes.size > 1 else None
    trial_batch = (
        feed.first(N_TRIAL).map(lambda x: x.detach().to(device, copy=True)) if len(examples) else None
    )
    return Prepared(model, modality, feed, processes.first_true(trial_batch), short_example)


def _or_own_tokenizer(modality: Modality, model: Model) -> Modality:
    """A ``SentenceTransformer`` needs no modality, since it holds its tokenizer."""
    names = {kind.__name__ for kind in type(model.function).__mro__}
    if type(modality) is Modality and "SentenceTransformer" in names:
        return Text(model.function.tokenizer)  # type: ignore[attr-defined]
    return modality


def _with_pairs_apart(feed: Feed, modality: Modality, processes: Processes) -> Feed:
    """An embedding model reads each text of a pair alone, so each becomes an example, with the pair's label."""
    firsts = feed.only(feed.examples.indices[:N_EXAMINED]).examples
    if not any(processes.exchange(any(compared_texts(modality, example) for example in firsts))):
        return feed
    texts, labels = [], []
    for index, label in feed.labels().items():
        example = feed.examples[index]
        for text in compared_texts(modality, example) or [example]:
            texts.append(text)
            labels.append(label)
    has_labels = any(label is not None for label in labels)
    return replace(feed, examples=Examples.of(texts, labels if has_labels else None, processes=processes))


def _adapted(modality: Modality, model: Model, feed: Feed, processes: Processes) -> Modality:
    """The modality for this data. A table that comes without one gets a ``Tabular`` of its columns."""
    if type(modality) is Modality:
        first: Any = next(iter(feed.examples), None)
        columns = processes.first_true(list(first.keys()) if is_table_row(first) else None)
        if columns:
            modality = Tabular.implied(columns)
    if isinstance(modality, Tabular):
        precise = modality.in_float64()
        chosen = subsample(feed.examples.indices, N_TYPICAL).tolist()
        rows = processes.union(
            {index: precise.encode([feed.examples[index]])[0].tolist() for index in chosen}
        )
        modality = modality.fitted_to(np.array([rows[index] for index in subsample(list(rows), N_TYPICAL)]))
    if any(processes.exchange(_function_takes_float64(modality, model, feed))):
        modality = modality.in_float64()
    return modality


def readapted(
    modality: Modality, model: Model, remembered: Mapping[str, Any], trial_batch: Batch | None
) -> Modality:
    """The modality as a fit adapted it, from what the fit's file holds."""
    if type(modality) is Modality and not remembered.get("_is_implied"):
        modality = _or_own_tokenizer(modality, model).restored(remembered)
    elif type(modality) is Modality:
        modality = Tabular(remembered["_fitted_names"]).restored(remembered)
    if model.root is None and trial_batch is not None and _has_float64(trial_batch):
        modality = modality.in_float64()
    return modality


def _has_float64(batch: Batch) -> bool:
    return any(getattr(value, "dtype", None) == torch.float64 for value in batch.inputs.values())


def _function_takes_float64(modality: Modality, model: Model, feed: Feed) -> bool:
    """Whether the model is a plain function that runs on the first example, where that would be rounded."""
    if model.root is not None or not len(feed.examples):
        return False
    rounded, precise = (
        replace(feed, modality=version.bind(model)).one(feed.examples.indices[0]).repeat(2)
        for version in (modality, modality.in_float64())
    )
    return _has_float64(precise) and not _has_float64(rounded) and model.output_or_none(precise) is not None


def _first_examples(feed: Feed, processes: Processes) -> Samples:
    indices = feed.examples.indices[:N_EXAMINED]
    firsts = processes.first_true(
        [(detached(feed.examples[i]), feed.extra_for(np.array([i]))) for i in indices]
    )
    return lambda modality: [
        (example, Batch.of(modality.encode([first_text(modality, example)]), extra).map(Tensor.detach))
        for example, extra in firsts
    ]


def _require_repeatable_encoding(feed: Feed) -> None:
    for index in feed.examples.indices[:N_EXAMINED]:
        example = feed.examples[index]
        if len({content_hash(feed.modality.encode([example])) for _ in range(N_ENCODINGS)}) > 1:
            raise ValueError(
                f"{type(feed.modality).__name__} encodes example {index} differently each time, so no prototype or "
                "explanation would belong to the input that was scored. Take the random steps out of its "
                "preprocessing. To fit on augmented examples, put those steps in a Dataset."
            )
