"""From data to fits: one pass of the model for all the layers, then discovery, then prototypes."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from ..base.failures import is_model_failure
from ..base.files import PathLike
from ..base.processes import ALONE, Processes, all_processes
from ..data.batch import Batch
from ..data.columns import detached
from ..data.examples import Examples
from ..data.feed import Feed
from ..discovery.activations import Activations, Discovery, reads_latents
from ..modalities import Modality
from ..model.choice import choose_layer
from ..model.layer import Layer
from ..model.model import Model
from ..model.reader import Reader, stream
from ..model.recording import Recording
from ..model.tap import Tap
from .adaptation import adapted, require_repeatable_encoding
from .catalog import with_prototypes
from .checkpoint import Checkpoint, evidence
from .examination import Samples, attach, examine
from .fit import Fit, checksums, with_a_graph
from .labelling import with_task_of_labels
from .placement import autoencoder_layer, require_place
from .promotion import is_named_by_classes, with_promotions
from .recovery import discover

MEMORY_BUDGET = 2 * 2**30
N_SAMPLES = 4


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keyword arguments of ``fit``.

    Attributes:
        additional_forward_args: Passed after the inputs. A tensor with one row an example is batched too.
        last_is_label: Whether a tuple's last item is the label. In what a data set, a loader or a generator
            yields, the model's signature and the values settle that by default. If they cannot, it is an error.
        batched: Whether a generator yields batches. By default arrays of two or more axes are batches.
        memory_budget: Bytes of activations to keep, for prototypes and ``refit``. The model runs a second
            time on the examples beyond it. By default 2 GiB, falling to 512 MiB on layers of 16,384 neurons.
        checkpoint: A file to save the moments in, and to resume from. It is deleted when the fit is done.
        checkpoint_every: Seconds between saves.
        distributed: Whether every rank of ``torch.distributed`` makes this call, each with its own shard.
        timeout: Seconds to wait for a rank that does not answer.
    """

    batch_size: int = 32
    show_progress: bool = False
    additional_forward_args: Any = None
    last_is_label: bool | None = None
    batched: bool | None = None
    memory_budget: float | None = None
    checkpoint: PathLike | None = None
    checkpoint_every: float = 300
    distributed: bool = False
    timeout: float = 600

    def __post_init__(self) -> None:
        if not isinstance(self.memory_budget, Real | None):
            raise TypeError(f"memory_budget is a number of bytes, such as 4e9, not {self.memory_budget!r}.")


def _budget(options: Options, widths: Sequence[int]) -> float:
    """By default, very wide layers keep fewer activations, to leave room for their moments within 4 GiB."""
    if options.memory_budget is not None:
        return options.memory_budget
    return min(MEMORY_BUDGET, max(MEMORY_BUDGET / 4, 2.75 * 2**30 - 9 * sum(width**2 for width in widths)))


def _checkpoint(
    options: Options,
    processes: Processes,
    feed: Feed,
    modality: Modality,
    readers: Sequence[Reader],
    settings: Any,
) -> Checkpoint | None:
    if options.checkpoint is None:
        return None
    indices = feed.examples.indices
    some = [
        sorted(map(repr, modality.fingerprint(feed.examples[i]))) for i in indices[:: 1 + len(indices) // 64]
    ]
    path = Path(f"{options.checkpoint}.{processes.rank}" if processes.size > 1 else options.checkpoint)
    return Checkpoint(
        path,
        options.checkpoint_every,
        repr((settings, len(indices), int(indices.sum()), some)),
        evidence(readers, feed),
    )


def _record(
    recordings: Sequence[Recording],
    summaries: Sequence[Activations],
    checkpoint: Checkpoint | None,
    processes: Processes,
) -> None:
    feed = recordings[0].feed
    indices = feed.examples.indices
    todo = feed.by_content(
        indices if checkpoint is None else np.setdiff1d(indices, checkpoint.resume(summaries))
    )
    readers = [each.reader for each in recordings]
    for layers, labels in processes.paced(stream(readers, feed.batches(todo), recorded=True)):
        for rows, recording, summary in zip(layers, recordings, summaries, strict=True):
            recording.add(rows, labels)
            summary.add(rows)
        if checkpoint is not None:
            checkpoint.note(layers[0].examples, summaries)
    if checkpoint is not None:
        checkpoint.save(summaries)


def _trial_batch(feed: Feed, processes: Processes) -> Batch:
    """The first examples of all the data, so that a rank with an empty shard learns the layer too."""
    own = (
        [
            feed.first(8).map(
                lambda tensor: tensor.detach().to("cpu" if processes.size > 1 else None, copy=True)
            )
        ]
        if len(feed.examples)
        else []
    )
    return next(batch for batches in processes.exchange(own) for batch in batches)


def samples_of(feed: Feed, processes: Processes = ALONE) -> Samples:
    """Of the first rank that has examples."""
    own = [
        (detached(feed.examples[i]), feed.extra_for(np.array([i]))) for i in feed.examples.indices[:N_SAMPLES]
    ]
    first = next(each for each in processes.exchange(own) if each)
    return lambda modality: [
        (x, Batch.of(modality.encode([x]), extra).map(Tensor.detach)) for x, extra in first
    ]


@contextmanager
def _failures_explained(batch: Batch) -> Iterator[None]:
    try:
        yield
    except (AssertionError, AttributeError, LookupError, RuntimeError) as error:
        if not is_model_failure(error):
            raise
        shapes = {key: tuple(x.shape) for key, x in batch.inputs.items() if isinstance(x, Tensor)}
        raise ValueError(
            f"The model fails on a batch of the first examples, {shapes}: {type(error).__name__}: {error}. It must "
            "take any number of examples, one a row, and none may depend on another, as a graph's nodes do. If it "
            "needs other inputs, give LayerConceptGraph a function that adds them."
        ) from error


def _chosen(model: Model, trial_batch: Batch, discovery: Discovery) -> tuple[Layer, str]:
    if reads_latents(discovery):
        layer, reason = autoencoder_layer(model, discovery)
    else:
        layer, reason = choose_layer(model, trial_batch.split(2)[0])
    side = "the input of " * layer.site.use_input
    logging.getLogger("netinterp_captum").warning("Fitting %slayer %s: %s.", side, layer.label, reason)
    return layer, reason


def fit_all(
    model: Model,
    named: Sequence[Layer | None],
    data: Any,
    labels: Any,
    modality: Modality,
    discovery: Discovery,
    mask: Callable[..., Any] | None,
    pool: str | None,
    options: Options,
) -> list[Fit]:
    with all_processes(options.timeout) if options.distributed else nullcontext(ALONE) as processes:
        examples = Examples.shard(
            data, labels, processes, options.last_is_label, options.batched, modality.lists_are_examples()
        )
        feed = Feed(
            examples,
            modality.bind(model),
            options.batch_size,
            options.additional_forward_args,
            options.show_progress,
        )
        modality = adapted(modality, model, feed, processes)
        model, sample = examine(model, modality, samples_of(feed, processes))
        feed = replace(feed, encoder=(bound := modality.bind(model)))
        require_repeatable_encoding(feed)
        model = with_task_of_labels(model, feed, processes)
        trial_batch = _trial_batch(feed, processes)
        with _failures_explained(trial_batch):
            layers, reasons = zip(
                *(
                    (replace(layer, model=model), None) if layer else _chosen(model, trial_batch, discovery)
                    for layer in named
                ),
                strict=True,
            )
            taps = [Tap.calibrate(layer, trial_batch) for layer in layers]
        for tap in taps:
            if reads_latents(discovery):
                require_place(tap.layer, discovery, trial_batch)
                discovery.autoencoder.require_width(tap.width)
        trial_batch = trial_batch.split(2)[0]
        readers, modalities = zip(
            *(attach(tap, modality, sample or trial_batch, mask, pool) for tap in taps), strict=True
        )
        weights = [checksums(layer) for layer in layers]
        if any(other != weights for other in processes.exchange(weights)):
            raise ValueError("The ranks' models have different weights. Load the same weights on every rank.")

        if model.facts.task == "classes" and is_named_by_classes(
            readers[0], modality, trial_batch.inputs[trial_batch.main][0]
        ):
            readers = tuple(replace(reader, predicts=True) for reader in readers)
        widths = [reader.tap.width for reader in readers]
        recordings = [
            Recording(each, feed, _budget(options, widths) * each.tap.width / sum(widths)) for each in readers
        ]
        summaries = [Activations(discovery, processes, _budget(options, widths)) for _ in layers]
        sites = [replace(layer.site, layer=layer.label) for layer in layers]
        settings = (sites, weights, discovery, pool, mask is None)
        checkpoint = _checkpoint(options, processes, feed, bound, readers, settings)
        _record(recordings, summaries, checkpoint, processes)

        fits, n_examples = [], sum(processes.exchange(len(examples)))
        for recording, summary, aligned, own_weights, reason in zip(
            recordings, summaries, modalities, weights, reasons, strict=True
        ):
            summary.merge_processes()
            units, recovery = discover(summary, recording.reader, feed, processes)
            units = with_a_graph(units, discovery, summary)
            units = with_prototypes(units, recording, aligned, processes=processes, activations=summary)
            units = with_promotions(units, recording.reader, aligned, feed, processes)
            fit = Fit(
                recording.reader,
                aligned,
                discovery,
                units,
                trial_batch,
                own_weights,
                n_examples,
                summary.n_rows,
                recovery,
                reason,
            )
            fits.append(fit if processes.size > 1 else replace(fit, recording=recording, activations=summary))
        if checkpoint is not None:
            checkpoint.path.unlink()
        return fits
