"""The tokens from which values come: one forward pass, and a balanced backward pass for each value."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress

import pandas as pd
import torch
from torch import Tensor

from ..base.failures import call_model
from ..base.tensors import at_least_float32
from ..data.batch import Batch
from ..modalities import BagOfWords, Tabular
from ..model.hooks import StopForward
from .balanced import InPlaceInSight, balanced
from .case import Case
from .feature_maps import pull
from .gradients import recording_gradients


@torch.no_grad()
def _change_by_first_token(
    case: Case, batch: Batch, run: Callable[[Batch], Tensor], intact: Tensor
) -> Tensor | None:
    """What the result loses when the first token is blanked. None if no text starts with a word."""
    ids = batch.inputs[batch.main]
    blanked = torch.cat([case.removal.blank(batch)[:, :1], ids[:, 1:]], 1)
    if torch.equal(blanked, ids):
        return None
    return at_least_float32(intact) - run(batch.with_inputs({batch.main: blanked}))


@recording_gradients()
def token_scores(
    case: Case, batch: Batch, run: Callable[[Batch], Tensor], weights: Callable[[Tensor], Iterable[Tensor]]
) -> tuple[Tensor, list[str]]:
    """What each token adds to several weighted sums of ``run(batch)``: its embedding times the balanced gradient.

    The columns of a table or a bag of words count as tokens, each by how far it is from its blank.

    Args:
        weights: From the result of ``run``, the weights of each sum, in its shape.

    Returns:
        The scores ``(sums, batch, tokens)``, and the operations for which the gradient has no rule.
    """
    points = at_least_float32(case.continuous.values(batch)[0]).clone().requires_grad_()
    with InPlaceInSight():
        result = case.continuous.call(run, batch, (points,))
    if not result.requires_grad:  # A decoder's first layers do not read the source.
        result = result.detach().requires_grad_()
    are_columns, scores = isinstance(case.removal, Tabular | BagOfWords), []
    change = points.detach() - case.removal.blank(batch).to(points) if are_columns else points.detach()
    by_first_token = _change_by_first_token(case, batch, run, result.detach()) if case.has_sink else None
    with balanced(result, points) as unknown:
        for weight in weights(result.detach()):
            (gradient,) = call_model(pull, result, points, weight.to(result))
            scores.append((gradient * change).nan_to_num() if are_columns else (gradient * change).sum(-1))
            if by_first_token is not None:
                bound = (weight.to(by_first_token) * by_first_token).reshape(len(batch), -1).sum(1).to(points)
                scores[-1][:, 0].clamp_(bound.clamp(max=0), bound.clamp(min=0))
    return torch.stack(scores), unknown or []


def latent_sources(case: Case, batch: Batch, firings: Sequence[Sequence[pd.DataFrame]]) -> Tensor:
    """``(latents, batch, tokens)``: what each token adds to the codes of some latents, where they count.

    Args:
        firings: For each row of the batch, the ledger's firings of each of its latents.
    """
    dictionary = case.fit.units.dictionary

    def layer(batch: Batch) -> Tensor:
        seen: list[Tensor] = []

        def stop(activations: Tensor) -> Tensor:
            seen.append(activations)
            raise StopForward

        with suppress(StopForward):
            case.hook_point.run(batch, stop)
        return seen[0]

    def code_gradients(activations: Tensor) -> Iterator[Tensor]:
        rows = at_least_float32(activations)[:, None].flatten(1, -2).requires_grad_()
        codes = dictionary.encode(rows)
        for number in range(max(map(len, firings))):
            weights = torch.zeros_like(codes.values)
            for row, tables in enumerate(firings):
                for firing in tables[number].itertuples() if number < len(tables) else ():
                    is_its_slot = codes.indices[row, firing.position] == firing.latent
                    weights[row, firing.position] += is_its_slot * abs(firing.share) / firing.code
            yield pull(codes.values, rows, weights)[0].view_as(activations)

    return token_scores(case, batch, layer, code_gradients)[0]
