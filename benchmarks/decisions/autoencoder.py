"""The rival: a top-k sparse autoencoder (Gao et al., 2024), trained for a given time.

As in that paper, the encoder starts as the decoder's transpose, the decoder's rows keep length 1, and an auxiliary
loss revives dead latents. Only the chosen latents are multiplied in the decoder and in the backward pass.
"""

import time

import torch
from torch import nn
from torch.nn import functional

from netinterp_captum.discovery.dictionary_learning.directions import sums_by_latent
from netinterp_captum.graph.dense import inner

BATCH, RATE, AUXILIARY, DEAD_AFTER = 1024, 0.08, 1 / 32, 50
SECONDS_A_RUN = 480


class TopK(nn.Module):
    """Its latents start at some of the rows, which does better than a random start in so short a time."""

    def __init__(self, rows, n_latents, n_active):
        super().__init__()
        self.scale, self.n_active, self.n_steps, self.seconds = (
            rows.square().sum(1).mean().sqrt(),
            n_active,
            0,
            0.0,
        )
        start = functional.normalize(rows[torch.multinomial(rows.norm(dim=1), n_latents)])
        self.decoder, self.encoder = nn.Parameter(start), nn.Parameter(start / n_active**0.75)
        self.bias, self.centre = (
            nn.Parameter(torch.zeros(n_latents)),
            nn.Parameter(torch.zeros(rows.shape[1])),
        )
        self.silent_steps = torch.zeros(n_latents)

    def _part(self, rows, indices):
        drives = _Drives.apply(rows, self.encoder, indices) + self.bias[indices]
        return functional.embedding_bag(indices, self.decoder, per_sample_weights=drives.relu(), mode="sum")

    def _drives(self, rows):
        with torch.no_grad():
            return inner(rows.detach(), self.encoder.detach()) + self.bias

    def rebuild(self, rows):
        centred = rows / self.scale - self.centre
        return (
            self._part(centred, self._drives(centred).topk(self.n_active).indices) + self.centre
        ) * self.scale

    def loss(self, rows):
        centred = rows / self.scale - self.centre
        drives = self._drives(centred)
        chosen = drives.topk(self.n_active, sorted=False).indices
        error = centred - self._part(centred, chosen)
        self.silent_steps.add_(1)[chosen.flatten()] = 0
        loss, dead = error.square().sum(1).mean(), (self.silent_steps > DEAD_AFTER).nonzero()[:, 0]
        if len(dead):
            revived = dead[drives[:, dead].topk(min(len(dead), self.n_active), sorted=False).indices]
            loss = loss + AUXILIARY * (error.detach() - self._part(centred, revived)).square().sum(1).mean()
        return loss


class _Drives(torch.autograd.Function):
    """Each row times its chosen rows of the encoder, with a backward pass that touches only those."""

    @staticmethod
    def forward(context, rows, encoder, indices):
        context.save_for_backward(rows, encoder, indices)
        blocks = zip(rows.split(32), indices.split(32), strict=True)
        return torch.cat([(encoder[chosen] @ block[:, :, None])[..., 0] for block, chosen in blocks])

    @staticmethod
    def backward(context, gradient):
        rows, encoder, indices = context.saved_tensors
        at_rows = functional.embedding_bag(
            indices, encoder, per_sample_weights=gradient.contiguous(), mode="sum"
        )
        return at_rows, sums_by_latent(indices, gradient, rows, len(encoder)), None


def train_top_k(rows, n_latents, n_active, seconds, checkpoint):
    """None if this run ends first. The next one then goes on from the ``checkpoint``."""
    torch.manual_seed(0)
    model = TopK(rows, n_latents, n_active)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    if checkpoint.exists():
        model, optimizer = torch.load(checkpoint, weights_only=False)
    draws, end = torch.Generator().manual_seed(model.n_steps), min(seconds, model.seconds + SECONDS_A_RUN)
    while model.seconds < end:
        started, progress = time.perf_counter(), model.seconds / seconds
        warmth = min(1, (1 + model.n_steps) / 20, (1 - progress) / 0.5)
        optimizer.param_groups[0]["lr"] = warmth * RATE / rows.shape[1] ** 0.5
        optimizer.zero_grad()
        model.loss(rows[torch.randint(len(rows), (BATCH,), generator=draws)]).backward()
        optimizer.step()
        model.decoder.data = functional.normalize(model.decoder.data)
        model.n_steps, model.seconds = model.n_steps + 1, model.seconds + time.perf_counter() - started
    torch.save((model, optimizer), checkpoint)
    return model if model.seconds >= seconds else None
