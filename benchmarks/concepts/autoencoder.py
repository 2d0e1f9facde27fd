"""A small top-k sparse autoencoder (Gao et al., 2024), with as many latents as the others have units."""

from dataclasses import dataclass

import torch
from torch.nn import functional

from netinterp_captum.base.tensors import unit_length

RATE = 0.1


@dataclass(frozen=True)
class TopK:
    encoder: torch.Tensor
    centre: torch.Tensor
    active: int
    unit_rows: bool

    def codes(self, centred):
        scores = centred @ self.encoder.T
        values, chosen = scores.topk(self.active)
        return torch.zeros_like(scores).scatter(1, chosen, values.relu())

    def __call__(self, rows):
        return self.codes((unit_length(rows) if self.unit_rows else rows) - self.centre).detach()


def train_autoencoder(rows, n_units, unit_rows, seed, active=None, n_steps=800, batch_size=256):
    """The encoder and the decoder's rows. `rows` are prepared and shuffled; latents start at some of them."""
    centre = rows.mean(0)
    decoder = functional.normalize(rows[:n_units] - centre).requires_grad_()
    active = active or max(1, round(n_units / 10))
    model = TopK((decoder.detach() / active**0.5).requires_grad_(), centre, active, unit_rows)
    optimizer = torch.optim.Adam([model.encoder, decoder], RATE / rows.shape[1] ** 0.5, eps=1e-12, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.01, n_steps)
    for batch in torch.randint(
        len(rows), (n_steps, batch_size), generator=torch.Generator().manual_seed(seed)
    ):
        centred = rows[batch] - centre
        optimizer.zero_grad()
        functional.mse_loss(model.codes(centred) @ functional.normalize(decoder), centred).backward()
        optimizer.step()
        schedule.step()
    return model, functional.normalize(decoder).detach().numpy()
