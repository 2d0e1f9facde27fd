"""Captions for a picture's latents that no class names: the likely class that each of them raises in this picture."""

from dataclasses import replace

import torch

from ..base.classes import class_name
from ..base.tensors import at_least_float32
from ..model.outputs import output_tensor
from ..model.replay import Replay
from ..units.class_names import RAISES, SHARED
from .illustrations import leading
from .ledgers import Ledger
from .shares import Shares

N_PLAUSIBLE, NEAR_THE_BEST = 10, 0.75
NEGLIGIBLE = 1e-3  # of the range of the logits


@torch.no_grad()
def with_raised_classes(ledger: Ledger, shares: Shares, replay: Replay, row: int, max_rows: int) -> Ledger:
    """Each leading latent is removed in turn from the example in this ``row``. Only the layers above run for that."""
    model, is_picture = replay.point.model, replay.batch.inputs[replay.batch.main].ndim == 4
    if not (is_picture and model.facts.task in ("classes", "labels")):
        return ledger
    shown = dict.fromkeys([*ledger.named_latents(), *leading(ledger.firings, "latent")])
    latents = [latent for latent in shown if ledger.latent_names[latent] in (SHARED, f"latent {latent}")]
    if not latents:
        return ledger
    codes = shares.codes[row]

    def logits_without(removed: torch.Tensor) -> torch.Tensor:
        values = codes.values * (
            codes.indices == removed.view(-1, *[1] * codes.indices.ndim).to(codes.indices)
        )
        parts = shares.dictionary.decode(replace(codes, values=values)) - codes.offset
        # A packed sequence is only as long as the longest in this call.
        output = replay(
            lambda rows: (rows - parts[tuple(map(slice, rows.shape))]).to(rows), torch.full_like(removed, row)
        )
        return model.facts.logits(at_least_float32(output_tensor(output))).cpu()

    logits = torch.cat([logits_without(removed) for removed in torch.tensor([-1, *latents]).split(max_rows)])
    if logits.shape[1] <= 2:  # The sign of its share says as much.
        return ledger
    drops, captions = logits[0] - logits[1:], {}
    if model.facts.task == "classes":
        drops -= drops.mean(1, keepdim=True)
    # Of a thousand classes, the one that a vague latent raises most is an accident, such as a spider for dark fur.
    plausible = logits[0].topk(min(N_PLAUSIBLE, logits.shape[1])).indices
    for latent, amounts in zip(latents, drops, strict=True):
        raised = int(plausible[amounts[plausible].argmax()])
        least = max(NEAR_THE_BEST * amounts.max(), NEGLIGIBLE * (logits[0].max() - logits[0].min()))
        if amounts[raised] > least:
            opening = f"{SHARED}; " if ledger.latent_names[latent] == SHARED else ""
            captions[latent] = opening + RAISES + class_name(model.class_labels, raised)
    return replace(ledger, latent_captions=captions)
