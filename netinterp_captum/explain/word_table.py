"""What each word of a prompt adds to each token of its continuation.

The balanced gradient finds the words that a token draws on, also where several stand in for each other. It also credits
some that the model could do without. So the leading words are deleted too, and their scores are corrected by that.
"""

import numpy as np
import torch
from torch import Tensor

from ..data.batch import Batch
from ..model.prefix import CALL_IN_TOKENS, Prefix, calls_by_start
from .case import Case
from .continuation import ContinuedPrompt
from .games import require_few_players
from .last_position import with_last_logits
from .sources import token_scores

N_DELETED = 8
# A deletion counts for at most so many times the gradient's score. It also breaks the sentence, so that without a
# limit the last words would lead nearly every column.
MOST_BY_DELETION = 1.5
LEAST_LOSS = 0.1  # A token that the prompt does not help on the whole still has its ranking of the words.


def _logits(case: Case, continued: ContinuedPrompt, batch: Batch) -> Tensor:
    return continued.logits(case.hook_point.model, case.hook_point.model(batch))


def _log_probabilities(continued: ContinuedPrompt, logits: Tensor) -> np.ndarray:
    return continued.log_probabilities(logits.detach()).cpu().double().numpy()


def _with_each_blanked(case: Case, continued: ContinuedPrompt, words: list[int]) -> np.ndarray:
    """``(words, tokens)``: the log-probabilities with each of these words blanked."""
    require_few_players(len(words))
    rows = [np.zeros((0, len(continued.tokens)))]
    for first in range(0, len(words), case.batch_size):
        keep = torch.arange(case.n_features) != torch.tensor(words[first : first + case.batch_size])[:, None]
        rows.append(_log_probabilities(continued, _logits(case, continued, case.variants(keep))))
    return np.concatenate(rows)


def _with_each_deleted(case: Case, continued: ContinuedPrompt, words: list[int]) -> np.ndarray:
    """``(words, tokens)``: the log-probabilities with each of these words cut out of the prompt."""
    owners = case.features.index[: len(continued.fields["input_ids"])]
    kept = {word: (owners != word).tolist() for word in words}
    # The prompt's last token must run, since the first written one is read there.
    starts = {word: min(kept[word].index(False), sum(kept[word]) - 1) for word in words}
    pays = sum(starts.values()) > len(owners) + 2 * CALL_IN_TOKENS
    prefix = Prefix.of(case.hook_point.model, case.batch) if pays else None
    rows = np.zeros((case.n_features, len(continued.tokens)))
    for length in {sum(mask) for mask in kept.values()}:
        alike = {word: 0 if prefix is None else starts[word] for word in words if sum(kept[word]) == length}
        for call in calls_by_start(alike, case.batch_size):
            records = [continued.keeping(kept[word]).record() for word in call]
            batch = Batch.of(case.fit.modality.encode(records), case.batch.repeat(len(call)).extra)
            batch = with_last_logits(batch, case.hook_point, len(continued.tokens))
            batch = batch if prefix is None else prefix.skipped(batch, min(map(starts.__getitem__, call)))
            rows[call] = _log_probabilities(continued, _logits(case, continued, batch))
    return rows[words]


def _by_gradient(
    case: Case, continued: ContinuedPrompt, blank: Tensor
) -> tuple[np.ndarray, np.ndarray] | None:
    """The log-probabilities, and scores ``(words, tokens)`` for each token's lead over what it displaces.

    That is the other tokens, weighted by their probabilities with the prompt blanked. A log-probability's own gradient
    would vanish for a sure token. None if the balanced gradient lacks a rule.
    """
    places, measured = range(len(continued.tokens)), []
    rivals = blank[0].clone()
    rivals[places, continued.tokens] = -torch.inf
    rivals = rivals.softmax(1).nan_to_num()

    def leads(batch: Batch) -> Tensor:
        logits = _logits(case, continued, batch)
        measured.append(_log_probabilities(continued, logits)[0])
        return logits[0, places, continued.tokens] - (rivals * logits[0].nan_to_num(neginf=0)).sum(1)

    by_token, unknown = token_scores(case, case.batch, leads, lambda _: torch.eye(len(places)))
    return None if unknown else (measured[0], np.stack(list(map(case.per_feature, by_token)), 1))


@torch.inference_mode(False)
@torch.no_grad()
def word_table(case: Case, continued: ContinuedPrompt) -> tuple[np.ndarray, np.ndarray]:
    """The tokens' log-probabilities, and the scores ``(words, tokens)``.

    Each column's absolute scores sum to the log-probability that its token loses with the prompt blanked. So a token
    that follows from those before it counts for little in a row's sum. Without a gradient, a score is what the token
    loses with that word blanked.
    """
    estimate = None
    if case.n_features and case.has_gradient():
        blank = _logits(case, continued, case.blank())
        estimate = _by_gradient(case, continued, blank)
    if estimate is None:
        intact = _log_probabilities(continued, _logits(case, continued, case.batch))
        return intact[0], intact - _with_each_blanked(case, continued, list(range(case.n_features)))

    intact, scores = estimate
    losses = (intact - _log_probabilities(continued, blank)[0]).clip(min=LEAST_LOSS)

    def in_nats(table: np.ndarray) -> np.ndarray:
        return np.asarray(table * losses / abs(table).sum(0).clip(min=1e-30))

    scores = in_nats(scores)
    leading = np.argsort(-scores.sum(1), kind="stable")[:N_DELETED].tolist()
    # The very first word is blanked instead. Without it, the second would become a decoder's attention sink.
    first = [word for word in leading if word == case.features.index[0]]
    later = [word for word in leading if word not in first]
    without = [_with_each_blanked(case, continued, first), _with_each_deleted(case, continued, later)]
    drops, estimates = np.nan_to_num(intact - np.concatenate(without)), scores[first + later]
    limits = MOST_BY_DELETION * abs(estimates)
    scores[first + later] = (estimates + drops.clip(-limits, limits)) / 2
    return intact, in_nats(scores)
