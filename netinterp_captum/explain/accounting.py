"""From cases to their ledgers: the shares, the places where they arise, and the words that they come from."""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from ..base.text import SEPARATOR
from ..data.batch import Batch
from ..data.feed import Feed
from ..modalities import BagOfWords, Tabular, Text
from ..model.outputs import outputs_agree
from ..model.replay import Replay, Replayer
from .batches import batch_targets, batches_of_cases, measure_batches
from .case import Case, Fitted
from .illustrations import Illustrations, Latents, pushes_by_position
from .ledgers import N_LEDGERS_SHOWN, N_PLACES, WORTH_NAMING, Ledger, Ledgers, top_words
from .raised_classes import with_raised_classes
from .shares import Shares, estimate_shares
from .sources import latent_sources
from .targets import ValueFunction


def _places(firings: pd.DataFrame, by: str, name_of: Callable[[int], str]) -> dict[int, tuple[str, ...]]:
    """For each unit or latent, the names of the positions where it added most."""
    places: dict[int, tuple[str, ...]] = defaultdict(tuple)
    for owner, sizes in pushes_by_position(firings, by).items():
        least = WORTH_NAMING * max(sizes.values())
        best = [position for position, size in islice(sizes.items(), N_PLACES) if size >= least]
        places[owner] = tuple(dict.fromkeys(map(name_of, best)))
    return places


def _place(case: Case, example: Any, grid: tuple[int, ...], position: int) -> str:
    """A word that stands in both texts of a pair is given with its text's number."""
    modality = case.fit.modality
    name = modality.place(example, position, grid)
    if case.features.border is not None and isinstance(modality, Text):
        excerpt = modality.show(example, position, grid)
        if excerpt.span is not None and excerpt.word == name and excerpt.is_in_both_texts:
            return f"{name} (text {1 + excerpt.text.count(SEPARATOR, 0, excerpt.span[0])})"
    return name


def ledger_of(case: Case, shares: Shares, row: int, latents: Latents) -> Ledger:
    """The ledger of the example in this ``row`` of the shares."""

    def array(tensor: Tensor) -> np.ndarray:
        return tensor.cpu().double().numpy()

    codes, units, modality = shares.codes[row], case.fit.units, case.fit.modality
    latent_units, grid = shares.dictionary.latent_units[codes.indices], tuple(codes.values.shape[:-1])
    fired = (codes.values > 0) & (latent_units >= 0)
    firings = pd.DataFrame(
        {
            "position": fired[None].flatten(0, -2).nonzero()[:, 0].cpu().numpy(),
            "latent": codes.indices[fired].cpu().numpy(),
            "unit": latent_units[fired].cpu().numpy(),
            "code": array(codes.values[fired]),
            "share": array(shares.latents[row][fired]),
        }
    )
    read, shown = case.as_read().example, case.example if case.continued is None else case.continued.prompt
    name_of = cache(partial(_place, case, read, grid))
    placed = firings if grid else firings[:0]
    unit_places = _places(placed, "unit", name_of)
    defined = firings[firings.latent >= shares.dictionary.coder.n_latents]
    return Ledger(
        example=case.example,
        text=modality.outline(shown, case.features).text,
        target=case.target.description,
        output=float(shares.output[row]),
        base=float(shares.base[row]),
        codes=array(shares.dictionary.by_unit(codes)),
        position_shares=array(shares.units[row]),
        position_remainder=array(shares.remainder[row]),
        firings=firings,
        names=[unit.name for unit in units],
        places=[unit_places[unit.index] for unit in units],
        n_latents=[len(unit.latents) for unit in units],
        latent_names={latent: latents.name(latent) for latent in firings.latent.unique().tolist()},
        latent_places=_places(placed, "latent", name_of),
        illustrations=Illustrations(modality, read, case.features, grid, firings, latents),
        defined=dict(zip(defined.unit.tolist(), defined.latent.tolist(), strict=True)),
    )


def _has_sources(case: Case) -> bool:
    return isinstance(case.fit.modality, Text | Tabular | BagOfWords) and case.has_gradient()


def with_sources(ledgers: list[Ledger], cases: Sequence[Case], batch: Batch) -> list[Ledger]:
    """The ledgers of texts and tables, with the words or columns that made their leading latents fire.

    The batch has a row for each case, or one row with which all of them begin.
    """
    if not _has_sources(cases[0]):
        return ledgers
    asked = [(number, latent) for number, ledger in enumerate(ledgers) for latent in ledger.named_latents()]
    if not asked:
        return ledgers
    firings: list[list[pd.DataFrame]] = [[] for _ in range(len(batch))]
    for number, latent in asked:
        table = ledgers[number].firings
        firings[number % len(batch)].append(table[table.latent == latent])
    scores_by_row = list(map(iter, latent_sources(cases[0], batch, firings).transpose(0, 1)))
    cases = [case.as_read() for case in cases]
    sources: dict[int, dict[int, tuple[str, ...]]] = defaultdict(dict)
    for number, latent in asked:
        case, scores = cases[number], next(scores_by_row[number % len(batch)])
        by_word = case.per_feature(scores[: len(case.features.index)])
        sources[number][latent] = top_words(case.features.names, by_word)
    return [replace(ledger, latent_sources=sources[number]) for number, ledger in enumerate(ledgers)]


def with_captions(ledgers: list[Ledger], latents: Latents) -> list[Ledger]:
    """One pass of the model serves all the ledgers' leading latents."""
    named = sorted({latent for ledger in ledgers for latent in ledger.named_latents()})
    captions = dict(zip(named, latents.captions(named), strict=True))
    return [replace(ledger, latent_captions=captions) for ledger in ledgers]


class _LaterSources(Mapping[int, tuple[str, ...]]):
    """A ledger's ``latent_sources``, which are traced when they are first read, since each takes a backward pass."""

    def __init__(self, ledger: Ledger, case: Case, activations: Tensor) -> None:
        self._ledger, self._case = ledger, replace(case, replay=None)
        self._lengths = activations.float().norm(dim=-1)

    @cached_property
    def _sources(self) -> Mapping[int, tuple[str, ...]]:
        case = self._case
        lengths = case.hook_point.read(case.batch)[0][0].float().norm(dim=-1)
        if outputs_agree(lengths.cpu(), self._lengths.cpu(), case.hook_point.model.rounding):
            return with_sources([self._ledger], [case], case.batch)[0].latent_sources
        warnings.warn(
            "The model has changed since this ledger was made, so the words that made its latents fire are left "
            "out. Its shares are still those of the model as it was. To see the words, explain the example again.",
            stacklevel=2,
        )
        return {}

    def __getitem__(self, latent: int) -> tuple[str, ...]:
        return self._sources[latent]

    def __iter__(self) -> Iterator[int]:
        return iter(self._sources)

    def __len__(self) -> int:
        return len(self._sources)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy holds the words, and not the model."""
        return dict, (dict(self),)


def _ledgers_by_case(
    cases: list[Case], n_steps: int, latents: Latents, traces_now: bool
) -> dict[Case, Ledger]:
    by_case: dict[Case, Ledger] = {}
    for group, batch, value in batches_of_cases(cases):
        fit, replays = group[0].fit, [case.replay for case in group if case.replay]
        replay = Replay.joined(replays, batch) if replays else None
        replay = replay or Replayer(fit.reader.hook_point).start(batch)[-1]
        shares = estimate_shares(
            fit.reader,
            fit.units.dictionary,
            batch,
            value,
            n_steps=n_steps,
            max_rows=group[0].batch_size,
            replay=replay,
        )
        together = [
            with_raised_classes(ledger_of(case, shares, row, latents), shares, replay, row, case.batch_size)
            for row, case in enumerate(group)
        ]
        if traces_now:
            together = with_sources(together, group, batch)
        for case, ledger, activations in zip(group, together, replay.activations, strict=True):
            if len(group) > 1 and not math.isclose(ledger.output, case.output, rel_tol=1e-2, abs_tol=1e-5):
                # The model's output depends on the rest of the batch.
                by_case |= _ledgers_by_case([case], n_steps, latents, traces_now)
            elif not traces_now and _has_sources(case):
                by_case[case] = replace(ledger, latent_sources=_LaterSources(ledger, case, activations))
            else:
                by_case[case] = ledger
    return by_case


def ledgers(cases: Iterator[Case], n_steps: int, batch_size: int, latents: Latents) -> Ledgers:
    """A ledger for each case, in their order. Among many, each traces its words when they are first read."""
    results = Ledgers()
    while chunk := list(islice(cases, batch_size)):
        are_few = len(results) + len(chunk) <= N_LEDGERS_SHOWN
        by_case = _ledgers_by_case(chunk, n_steps, latents, traces_now=are_few)
        together = [by_case[case] for case in chunk]
        writes = chunk[0].hook_point.model.facts.generates_tokens
        results += with_captions(together, latents) if writes else together
    warn_of_errors(results, "example", range(len(results)))
    return results


def warn_of_errors(results: Sequence[Ledger], kind: str, numbers: Sequence[int]) -> None:
    failed = [number for number, ledger in zip(numbers, results, strict=True) if not ledger.adds_up]
    if failed:
        warnings.warn(
            f"The ledger does not add up for {len(failed)} of {len(results)} {kind}s, first for {kind} {failed[0]}: "
            "the output jumps, or its gradient is cut, between the offset and the layer. Do not trust those "
            "shares. Raise n_steps, or test units with intervene(remove=...).",
            stacklevel=4,
        )


def ledger_shares(fit: Fitted, feed: Feed, target: Any, by_position: bool, n_steps: int) -> list[Tensor]:
    """The ledgers' shares by unit and their deltas, as tensors, from padded batches."""

    def measure(_: Feed, batch: Batch, value: ValueFunction) -> tuple[Tensor, Tensor]:
        shares = estimate_shares(
            fit.reader, fit.units.dictionary, batch, value, n_steps=n_steps, max_rows=feed.batch_size
        )
        return shares.units if by_position else shares.totals, shares.delta

    return measure_batches(batch_targets(fit, feed, target), measure)
