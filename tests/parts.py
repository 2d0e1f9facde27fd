"""A fit's parts of a layer, from the public codes and directions of its latents."""

import torch


def owners(concepts):
    """``(latents, units)``: 1 where the latent belongs to the unit."""
    units = range(len(concepts.units))
    return torch.tensor([[float(latent.unit == unit) for unit in units] for latent in concepts.latents])


def unit_parts(concepts, inputs):
    """``(batch, *positions, units, neurons)``: the sum of code times direction over each unit's latents."""
    codes = concepts.codes(inputs, per="position", of="latents").to_dense()
    return (codes[..., None, :] * owners(concepts).T) @ concepts.latents.directions
