"""What ``explain`` returns for a ``Continuation``: a table of prompt words by tokens, and a ledger for each token."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, overload

import numpy as np
import pandas as pd

from ..base.text import SEPARATOR
from ..modalities import Text
from ..modalities.text_examples import last_question
from .accounting import ledger_of, warn_of_errors, with_captions, with_sources
from .case import Case
from .illustrations import Latents
from .last_position import with_last_logits
from .ledgers import Ledger, Ledgers, title_of, top_words
from .shares import shares_of_targets
from .word_table import word_table


def _question(example: Any, read: str) -> str:
    """What a chat's user asked, if the model read all of it. In a title the template would crowd it out."""
    question = (last_question(example) or "").strip()
    return question if question in read else ""


class TokenLedgers(Sequence[Ledger]):
    """A ledger for each token. It is computed when it is first read, since it takes many more passes than the table.

    Those that are read together, by a slice or a loop, share their forward passes.
    """

    def __init__(self, compute: Callable[[list[int]], list[Ledger]], n_tokens: int) -> None:
        self._compute, self._n_tokens = compute, n_tokens
        self._known: dict[int, Ledger] = {}

    def __len__(self) -> int:
        return self._n_tokens

    def at(self, places: Sequence[int]) -> Ledgers:
        missing = [place for place in places if place not in self._known]
        if missing:
            self._known.update(zip(missing, self._compute(missing), strict=True))
        return Ledgers(self._known[place] for place in places)

    @overload
    def __getitem__(self, index: int) -> Ledger: ...
    @overload
    def __getitem__(self, index: slice) -> Ledgers: ...
    def __getitem__(self, index: int | slice) -> Ledger | Ledgers:
        places = range(len(self))[index]
        return self.at(places) if isinstance(places, range) else self.at([places])[0]

    def __iter__(self) -> Iterator[Ledger]:
        return iter(self[:])

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy holds the ledgers, and not the model."""
        return Ledgers, (list(self),)

    def __repr__(self) -> str:
        return repr(self[:])

    def _repr_html_(self) -> str:
        return self[:]._repr_html_()


@dataclass(frozen=True, eq=False, repr=False)
class ExplainedContinuation:
    """The tokens that follow one prompt, and the words and concepts behind each.

    Attributes:
        example: The example as it was given.
        prompt, text: The prompt as the model read it, and the continuation.
        words: The prompt's words. A chat's include those of its template.
        tokens, token_ids: The continuation's tokens, as the tokenizer decodes each, and their ids.
        log_probabilities: ``(tokens,)``: each token's, given the prompt and the tokens before it.
        scores: ``(words, tokens)``: what each word adds to each token. A positive score raises it.
        ledgers: For each token, the ledger of its log-probability. Each is computed when it is first read.
            There are none if no gradient reaches the layer, as in a quantised model.
    """

    example: Any
    prompt: str
    text: str
    words: list[str]
    tokens: list[str]
    token_ids: list[int]
    log_probabilities: np.ndarray
    scores: np.ndarray
    ledgers: Sequence[Ledger]

    @property
    def output(self) -> float:
        """The log-probability of the whole continuation."""
        return float(self.log_probabilities.sum())

    @property
    def title(self) -> str:
        return title_of(repr(self.text), _question(self.example, self.prompt) or self.prompt)

    def to_dataframe(self) -> pd.DataFrame:
        """The scores: a row for each word of the prompt, and a column for each token."""
        return pd.DataFrame(
            self.scores, pd.Index(self.words, name="word"), pd.Index(self.tokens, name="token")
        )

    def top_words(self, token: int) -> tuple[str, ...]:
        """Up to three words that raise the token at this place most."""
        return top_words(self.words, self.scores[:, token])

    def __repr__(self) -> str:
        width = max(len(repr(token)) for token in [*self.tokens, "token"])
        lines = [self.title, f"  {'token':<{width}}  probability  prompt words that raise it most"]
        for place, (token, chance) in enumerate(
            zip(self.tokens, np.exp(self.log_probabilities), strict=True)
        ):
            lines.append(
                f"  {token!r:<{width}}  {chance:>#11.2g}  {', '.join(self.top_words(place))}".rstrip()
            )
        return "\n".join(lines)


def _token_ledgers(
    case: Case,
    log_probabilities: np.ndarray,
    n_steps: int,
    latents: Latents,
    places: list[int],
) -> list[Ledger]:
    """The ledgers of the tokens at these places. Each is the one that the text before its token would get alone."""
    fit, text, continued = case.fit, case.fit.modality, case.continued
    assert isinstance(text, Text) and continued is not None
    whole, read = replace(continued, tokens=continued.tokens[: max(places) + 1]), case.as_read(max(places))
    all_shares = shares_of_targets(
        fit.reader,
        fit.units.dictionary,
        with_last_logits(read.batch, case.hook_point, len(whole.tokens)),
        lambda output, _: whole.log_probabilities(whole.logits(case.hook_point.model, output))[:, places],
        len(places),
        n_steps=n_steps,
        max_rows=case.batch_size,
    )
    model, ledgers, prefixes = case.hook_point.model, [], [case.as_read(place) for place in places]
    grows = model.facts.in_decoder or "decoder_input_ids" not in continued.fields
    for place, prefix, shares in zip(places, prefixes, all_shares, strict=True):
        tolerance = max(1e-2, 30 * model.rounding)
        if not math.isclose(shares.output[0], log_probabilities[place], rel_tol=tolerance, abs_tol=tolerance):
            raise RuntimeError(
                f"Token {place} had the log-probability {log_probabilities[place]:.3g} when it was explained, and now "
                f"has {shares.output[0]:.3g}. Read the ledgers before the model changes or an intervention ends."
            )
        if grows and shares.whole.ndim == 2:
            shares = shares.first_positions(shares.whole.shape[1] - (max(places) - place))
        token = text.tokenizer.decode([continued.tokens[place]])
        ledger = ledger_of(prefix, shares, 0, latents)
        read_so_far = text.words(prefix.example).text
        question = _question(case.example, read_so_far)
        if question:
            read_so_far = SEPARATOR.join(
                filter(None, [question, text.tokenizer.decode(continued.tokens[:place])])
            )
        ledgers.append(replace(ledger, target=f"token {token!r}", text=read_so_far))
    warn_of_errors(ledgers, "token", places)
    return with_captions(with_sources(ledgers, prefixes, read.batch), latents)


def explain_continuation(case: Case, n_steps: int, latents: Latents) -> ExplainedContinuation:
    text, continued = case.fit.modality, case.continued
    assert isinstance(text, Text) and continued is not None
    log_probabilities, scores = word_table(case, continued)
    compute = partial(_token_ledgers, case, log_probabilities, n_steps, latents)
    return ExplainedContinuation(
        example=case.example,
        prompt=text.words(continued.prompt).text,
        text=text.tokenizer.decode(continued.tokens),
        words=list(case.features.names),
        tokens=[text.tokenizer.decode([token]) for token in continued.tokens],
        token_ids=continued.tokens,
        log_probabilities=log_probabilities,
        scores=scores,
        ledgers=TokenLedgers(compute, len(continued.tokens))
        if case.has_gradient(at_layer=True)
        else Ledgers(),
    )
