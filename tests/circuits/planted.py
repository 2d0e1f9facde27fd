"""A network built by hand, whose circuit is known. Each concept drives four neurons of its layer."""

import torch
from torch import nn

from netinterp_captum import GraphCommunities, fit_layers

CONCEPTS = {
    "first": ("a", "b", "c", "loud", "even", "silent"),
    "second": ("a and b", "loud again", "even again", "silent again"),
    "third": ("verdict", "dead end", "both classes"),
}
# "loud" leads nowhere, "even" raises both classes alike, and "silent" would matter if it fired.
EXAMPLE = torch.tensor([2.0, 1.5, 1.0, 3.0, 2.0, 0.0])
EDGES = {
    ("0", "a"),
    ("1", "b"),
    ("2", "c"),
    ("a", "a and b"),
    ("b", "a and b"),
    ("a and b", "verdict"),
    ("c", "verdict"),  # It skips the second layer.
    ("verdict", "output"),
}
BY_NEURONS = GraphCommunities.paper(partition="components", min_penalty=0.5)


class Planted(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = nn.Identity(), nn.Identity(), nn.Identity()
        self.register_buffer("spread", torch.full((4,), 0.5))

    def through(self, layer, *concepts):
        rows = layer((torch.stack(concepts, 1)[..., None] * self.spread).flatten(1))
        return (rows.unflatten(1, (-1, 4)) @ self.spread).unbind(1)

    def forward(self, x):
        a, b, c, loud, even, silent = self.through(self.first, *x.unbind(1))
        both, loud, even, silent = self.through(self.second, a * b, 3 * loud, even, silent)
        verdict, _, even = self.through(self.third, both + c + silent, loud, even)
        return torch.stack([2 * verdict + even, even + 1], 1)


def planted_data(count=1500, seed=0):
    generator = torch.Generator().manual_seed(seed)
    is_on = torch.rand(count, 6, generator=generator) < 0.25
    return is_on * (1 + 2 * torch.rand(count, 6, generator=generator))


def planted_fits(discovery):
    """Each unit is named after the concept whose neurons it has."""
    fits = fit_layers(Planted(), list(CONCEPTS), planted_data(), discovery=discovery)
    for fit, names in zip(fits, CONCEPTS.values(), strict=True):
        assert [unit.neurons.tolist() for unit in fit.units] == torch.arange(4 * len(names)).view(
            -1, 4
        ).tolist()
        fit.rename(dict(enumerate(names)))
    return fits


def named_edges(circuit):
    names = circuit.nodes["name"].where(circuit.nodes.kind != "output", "output")
    return {(names[edge.source], names[edge.target]): edge.weight for edge in circuit.edges.itertuples()}
