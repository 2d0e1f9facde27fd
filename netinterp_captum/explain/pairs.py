"""Why an embedding model finds two texts alike.

Each text is explained against the other's intact embedding, and the two ledgers are averaged. Moving both at once
would start from two empty texts, whose cosine is about 1 whatever the pair.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..base.text import SEPARATOR
from ..data.feed import Feed
from ..modalities import Text
from ..units.excerpts import Excerpt
from .accounting import ledger_shares, ledgers
from .case import Case, Fitted, cases
from .embeddings import unit_embedding
from .illustrations import Illustrations, Latents
from .ledgers import Ledger, Ledgers
from .targets import per_example
from .tasks import Margin

N_MATCHES = 5
MEETS, NOWHERE = " ↔ ", "(none)"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PairLedger(Ledger):
    """The ledger of two texts' cosine. Its positions are the first text's, followed by the second's.

    Attributes:
        first, second: Each text's own ledger, of its cosine with the other. This one is their mean.
        alignment: A row for each word of the first text and a column for each of the second, with what the two
            words add to the cosine together. The cells sum to ``output``.
    """

    first: Ledger
    second: Ledger
    alignment: pd.DataFrame

    @property
    def shared(self) -> pd.DataFrame:
        """The latents that fire in both texts, largest absolute share first."""
        table = self.to_dataframe(of="latents")
        return table[
            table.index.isin(self.first.firings.latent) & table.index.isin(self.second.firings.latent)
        ]

    @property
    def matches(self) -> pd.DataFrame:
        """Pairs of words, of which each meets the other more than any third, largest ``share`` first."""
        cells = self.alignment.to_numpy()
        is_best = (cells == cells.max(0, initial=0)) & (cells == cells.max(1, initial=0)[:, None])
        rows, columns = (is_best & (cells > 0)).nonzero()
        words = {"first": self.alignment.index[rows], "second": self.alignment.columns[columns]}
        table = pd.DataFrame(words | {"share": cells[rows, columns]})
        return table.sort_values("share", ascending=False, kind="stable", ignore_index=True)

    def __repr__(self) -> str:
        leaders = self.matches[:N_MATCHES].itertuples(index=False)
        listed = ", ".join(f"{first}{MEETS}{second} {share:+.3f}" for first, second, share in leaders)
        return f"{super().__repr__()}\nThe pairs of words that add most: {listed or NOWHERE}"


@torch.no_grad()
def _word_vectors(case: Case) -> Tensor:
    """``(words, width)``, which sum to the text's embedding at length 1.

    A word's vector is the part of the embedding that is orthogonal to the embedding without the word. That is exact
    if the words add orthogonal vectors. Of what these leave, the part along the embedding is shared by their squared
    length. The rest is shared evenly, which cancels the blank token's own vector that each of them holds.
    """
    model = case.hook_point.model
    keep = torch.arange(case.n_features) != torch.arange(-1, case.n_features)[:, None]
    batches = map(case.variants, keep.split(case.batch_size))
    embeddings = torch.cat([unit_embedding(model, model(batch), batch).cpu().double() for batch in batches])
    intact, without = embeddings[0], embeddings[1:]
    vectors = intact - (without @ intact)[:, None] * without
    weights = vectors.square().sum(1, keepdim=True) + 1e-12
    rest = intact - vectors.sum(0)
    along = (rest @ intact) * intact
    return vectors + weights / weights.sum() * along + (rest - along) / max(1, len(vectors))


def _alignment(first: Case, second: Case) -> pd.DataFrame:
    cells = _word_vectors(first) @ _word_vectors(second).T
    return pd.DataFrame(cells.numpy(), list(first.features.names), list(second.features.names))


def _met(first: Sequence[str], second: Sequence[str]) -> tuple[str, ...]:
    sides = (", ".join(places) or NOWHERE for places in (first, second))
    return (MEETS.join(sides),) if first or second else ()


def _joined_excerpt(first: Ledger, second: Ledger) -> Excerpt:
    """Both texts, with a span for each position of the pair's ledger."""
    one, other = first.illustrations.excerpt, second.illustrations.excerpt
    shift, spans = len(one.text + SEPARATOR), list(one.token_spans)
    spans += [(0, 0)] * (first.position_remainder.size - len(spans))
    spans += [(start + shift, end + shift) for start, end in other.token_spans]
    has_positions = first.position_remainder.ndim == 1
    return replace(
        one, text=one.text + SEPARATOR + other.text, token_spans=tuple(spans) if has_positions else ()
    )


def _pair_ledger(
    pair: Any, first: Ledger, second: Ledger, sides: Sequence[Case], latents: Latents
) -> PairLedger:
    """``sides`` are the two texts' cases."""

    def joined(name: str) -> np.ndarray:
        join: Any = np.concatenate if first.codes.ndim > 1 else np.stack
        return np.asarray(join([getattr(first, name), getattr(second, name)]))

    moved = second.firings.assign(position=second.firings.position + first.position_remainder.size)
    firings = pd.concat([first.firings, moved], ignore_index=True)
    latent_names = {**first.latent_names, **second.latent_names}
    firings["share"] /= 2
    case, grid = sides[0], first.position_remainder.shape
    illustrations = Illustrations(case.fit.modality, case.example, case.features, grid, firings, latents)
    illustrations.excerpt = _joined_excerpt(first, second)
    return PairLedger(
        example=pair,
        text=illustrations.excerpt.text,
        target=first.target.partition(" with ")[0],
        output=first.output,
        base=(first.base + second.base) / 2,
        codes=joined("codes"),
        position_shares=joined("position_shares") / 2,
        position_remainder=joined("position_remainder") / 2,
        firings=firings,
        names=first.names,
        places=list(map(_met, first.places, second.places)),
        n_latents=first.n_latents,
        latent_names=latent_names,
        latent_places={i: _met(first.latent_places[i], second.latent_places[i]) for i in latent_names},
        illustrations=illustrations,
        defined={**first.defined, **second.defined},
        first=first,
        second=second,
        alignment=_alignment(*sides),
    )


def _pairs(fit: Fitted, feed: Feed) -> dict[int, tuple[str, ...]]:
    """The two texts of each example that is a pair for an embedding model, by its place in the feed."""
    if fit.reader.hook_point.model.facts.task != "embedding" or not isinstance(fit.modality, Text):
        return {}
    texts = map(fit.modality.compared_texts, feed.examples)
    return {place: pair for place, pair in enumerate(texts) if pair}


def _sides(feed: Feed, target: Any, pairs: Mapping[int, tuple[str, ...]]) -> list[tuple[Feed, list[Any]]]:
    """Two feeds with their targets, in which one text of each pair is explained against the other.

    The first has all the examples, and the second only the pairs, the other way round.
    """
    examples, targets = feed.examples, per_example(target, len(feed.examples))
    if not all(isinstance(targets[place], Margin | None) for place in pairs):
        raise ValueError(
            "For an embedding model, a pair is explained by its cosine and takes no target. Leave the target out, or "
            "pass one text."
        )
    sides = []
    for side, places in enumerate([list(range(len(examples))), list(pairs)]):
        items: list[Any] = [None] * len(examples.items)
        for place, index in zip(places, examples.indices[places].tolist(), strict=True):
            items[index] = pairs[place][side] if place in pairs else examples[index]
        texts = replace(feed, examples=replace(examples, items=items, last_is_label=False))
        others = [pairs[place][1 - side] if place in pairs else targets[place] for place in places]
        sides.append((texts.only(examples.indices[places]), others))
    return sides


def ledgers_with_pairs(fit: Fitted, feed: Feed, target: Any, n_steps: int, latents: Latents) -> Ledgers:
    """A ledger for each example. That of a pair for an embedding model is a :class:`PairLedger`."""
    pairs = _pairs(fit, feed)
    if not pairs:
        return ledgers(cases(fit, feed, target, with_replays=True), n_steps, feed.batch_size, latents)
    first_cases, second_cases = (list(cases(fit, *side)) for side in _sides(feed, target, pairs))
    results, seconds = (
        ledgers(iter(side), n_steps, feed.batch_size, latents) for side in (first_cases, second_cases)
    )
    for place, second, second_case in zip(pairs, seconds, second_cases, strict=True):
        pair, sides = feed.examples[feed.examples.indices[place]], (first_cases[place], second_case)
        results[place] = _pair_ledger(pair, results[place], second, sides, latents)
    return results


def pair_shares(fit: Fitted, feed: Feed, target: Any, by_position: bool, n_steps: int) -> list[Tensor]:
    """:func:`ledger_shares`, with pairs as their ledgers have them. Their positions are refused by the encoding."""
    pairs = {} if by_position else _pairs(fit, feed)
    if not pairs:
        return ledger_shares(fit, feed, target, by_position, n_steps)
    results, seconds = (ledger_shares(fit, *side, False, n_steps) for side in _sides(feed, target, pairs))
    for result, second in zip(results, seconds, strict=True):
        result[list(pairs)] = (result[list(pairs)] + second) / 2
    return results
