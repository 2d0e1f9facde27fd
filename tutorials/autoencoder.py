"""A top-k sparse autoencoder (Gao et al., 2024) that trains in minutes on a CPU."""

import json
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch.nn import functional


def train(rows, folder, n_latents, k, n_steps, batch_size=1024):
    """Write an autoencoder of `rows`, `(rows, neurons)`, to `folder` in SAELens' format."""
    rng = np.random.default_rng(0)

    def draw(count):
        return torch.from_numpy(rows[np.sort(rng.choice(len(rows), count, replace=False))]).float()

    first = draw(n_latents)
    centre, scale = first.mean(0), (first - first.mean(0)).norm(dim=1).mean()
    # Half a row and half noise: rows alone would give a common word hundreds of twins.
    noise = torch.from_numpy(rng.normal(size=first.shape)).float()
    decoder = functional.normalize(functional.normalize(first - centre) + 2 * functional.normalize(noise))
    encoder, bias = decoder / 2, torch.zeros(n_latents)
    weights = [each.requires_grad_() for each in (encoder, bias, decoder)]
    optimizer = torch.optim.Adam(
        [{"params": [encoder, decoder]}, {"params": [bias], "lr": 2e-4}], 2e-3, eps=1e-12, fused=True
    )
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(1, (step + 1) / 20, 3 * (1 - step / n_steps))
    )
    batch_size = min(batch_size, len(rows))
    owners = torch.arange(batch_size).repeat_interleave(k)
    for _ in range(n_steps):
        batch = (draw(batch_size) - centre) / scale
        with torch.no_grad():
            values, chosen = functional.linear(batch, encoder, bias).topk(k)
        values = values.relu().requires_grad_()
        optimizer.zero_grad()
        rebuilt = functional.embedding_bag(chosen, decoder, per_sample_weights=values, mode="sum")
        (rebuilt - batch).square().sum(1).mean().backward()
        # The encoder's gradient by hand, since autograd's would be a dense product.
        slopes = (values.grad * (values > 0)).flatten()
        order, counts = chosen.flatten().argsort(), chosen.flatten().bincount(minlength=n_latents)
        encoder.grad = functional.embedding_bag(
            owners[order], batch, counts.cumsum(0) - counts, mode="sum", per_sample_weights=slopes[order]
        )
        bias.grad = chosen.flatten().bincount(slopes, n_latents)
        optimizer.step()
        schedule.step()
        with torch.no_grad():
            decoder /= decoder.norm(dim=1, keepdim=True)
    encoder, bias, decoder = (each.detach() for each in weights)
    tensors = {"W_enc": encoder.T.contiguous(), "b_enc": bias * scale, "W_dec": decoder, "b_dec": centre}
    Path(folder).mkdir(exist_ok=True)
    save_file(tensors, Path(folder) / "sae_weights.safetensors")
    settings = {"architecture": "topk", "k": k, "d_in": len(centre), "d_sae": n_latents, "dtype": "float32"}
    (Path(folder) / "cfg.json").write_text(json.dumps(settings))
