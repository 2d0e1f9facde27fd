"""What a modality learns from the data before a fit: a table's columns and typical values, and the precision."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ..base.processes import Processes
from ..base.shuffling import shuffle_keys
from ..data.batch import Batch
from ..data.columns import is_table_row
from ..data.draws import checksum
from ..data.feed import Feed
from ..modalities import Modality, Tabular
from ..model.model import Model

N_TYPICAL = 4096  # The rows from which typical values are taken.
N_ENCODED, N_ENCODINGS = 4, 4


def _sampled_table(modality: Tabular, feed: Feed, processes: Processes) -> np.ndarray:
    """A uniform sample of all the ranks' rows, which is the same however they are divided."""
    indices = feed.examples.indices
    chosen = np.sort(indices[np.argsort(shuffle_keys(indices))[:N_TYPICAL]])
    precise = modality.in_float64()
    rows = {int(index): precise.encode([feed.examples[index]])[0].tolist() for index in chosen}
    rows = {index: row for shard in processes.exchange(rows) for index, row in shard.items()}
    return np.array(list(rows.values()))[np.argsort(shuffle_keys(np.array(list(rows))))[:N_TYPICAL]]


def _function_takes_float64(modality: Modality, model: Model, feed: Feed) -> bool:
    """Whether the model is a plain function that runs on the first example, where that would be rounded."""
    if model.root is not None or not len(feed.examples):
        return False
    first = feed.examples.indices[:1]
    rounded, precise = (
        Batch.of(version.bind(model).encode([feed.examples[first[0]]]), feed.extra_for(first)).repeat(2)
        for version in (modality, modality.in_float64())
    )
    return _has_float64(precise) and not _has_float64(rounded) and model.output_or_none(precise) is not None


def _has_float64(batch: Batch) -> bool:
    return any(getattr(value, "dtype", None) == torch.float64 for value in batch.inputs.values())


def adapted(modality: Modality, model: Model, feed: Feed, processes: Processes) -> Modality:
    """The modality for this data. A table that comes without one gets a ``Tabular`` of its columns."""
    if type(modality) is Modality:
        firsts = [feed.examples[index] for index in feed.examples.indices[:1]]
        columns = [list(row.keys()) if is_table_row(row) else None for row in firsts]
        names = next(names for shard in processes.exchange(columns) for names in shard)
        if names:
            modality = Tabular.implied(names)
    if isinstance(modality, Tabular):
        modality = modality.fitted_to(_sampled_table(modality, feed, processes))
    if any(processes.exchange(_function_takes_float64(modality, model, feed))):
        modality = modality.in_float64()
    return modality


def readapted(
    modality: Modality, model: Model, remembered: Mapping[str, Any], trial_batch: Batch | None
) -> Modality:
    """As :func:`adapted`, from what a saved fit holds."""
    if type(modality) is Modality and remembered.get("_is_implied"):
        modality = Tabular(remembered["_fitted_names"]).restored(remembered)
    if isinstance(modality, Tabular) and modality.baseline is None and "baseline" not in remembered:
        modality = replace(modality, baseline=0.0)  # Fits in formats 1 and 2 removed a column by 0.
    if model.root is None and trial_batch is not None and _has_float64(trial_batch):
        modality = modality.in_float64()
    return modality


def require_repeatable_encoding(feed: Feed) -> None:
    for index in feed.examples.indices[:N_ENCODED]:
        example = feed.examples[index]
        if len({checksum(feed.encoder.encode([example])) for _ in range(N_ENCODINGS)}) > 1:
            raise ValueError(
                f"{type(feed.encoder).__name__} encodes example {index} differently each time, so no prototype or "
                "explanation would belong to the input that was scored. Take the random steps out of its "
                "preprocessing. To fit on augmented examples, put those steps in a Dataset."
            )
