"""A circuit's figures, measured again with PyTorch's own hooks."""

from contextlib import ExitStack
from functools import partial

import pytest
import torch

TEXT = "the plot was never good"
BERT = ["bert.encoder.layer.0", "bert.encoder.layer.1"]


@torch.no_grad()
def by_hooks(fits, inputs, readout, change):
    """The readout, and each layer's codes, with ``change(layer, rows, codes)`` at every layer."""
    codes = {}

    def hook(layer, module, args, output):
        rows = (output[0] if isinstance(output, tuple) else output).clone()
        view = rows[0].movedim(0, -1) if rows.ndim == 4 else rows[0]
        codes[layer] = fits[layer].units.codes(view)
        change(layer, view, codes[layer])
        return (rows, *output[1:]) if isinstance(output, tuple) else rows

    with ExitStack() as hooks:
        for layer, fit in enumerate(fits):
            hooks.enter_context(fit.layer.register_forward_hook(partial(hook, layer)))
        output = fits[0].forward_func(inputs)
    return float(readout(getattr(output, "logits", output)[0])), codes


def decomposed(fit, rows):
    """The rows' offsets, every latent's code, and each unit's part ``(..., units, neurons)``, from dense arrays."""
    encoded = fit.units.dictionary.encode(rows)
    codes = encoded.sparse(len(fit.latents)).to_dense()
    parts = [
        codes[..., unit.latents.tolist()] @ fit.latents.directions[unit.latents.tolist()]
        for unit in fit.units
    ]
    return encoded.offset, codes, torch.stack(parts, -2)


def assert_measured(circuit, fits, inputs, readout, blanked):
    def remove(node, layer, rows, codes):
        if node.kind == "input" or node.layer != layer:
            return
        offset, _, parts = decomposed(fits[layer], rows)
        at = ... if node.position is None else node.position
        if node.kind == "unit":
            rows[at] -= parts[..., node.unit, :][at]
        else:
            rows[:] = offset + parts.sum(-2)

    output, intact = by_hooks(fits, inputs, readout, lambda *_: None)
    assert circuit.output == pytest.approx(output, abs=1e-4) and len(circuit.edges) >= 5
    for node in circuit.nodes[:-1].itertuples():
        given = blanked(node.position) if node.kind == "input" else inputs
        changed, codes = by_hooks(fits, given, readout, partial(remove, node))
        assert node.effect == pytest.approx(output - changed, abs=1e-3)
        for edge in circuit.edges[circuit.edges.source == node.Index].itertuples():
            to, drop = circuit.nodes.loc[edge.target], output - changed
            if to.kind == "unit":
                at = ... if to.position is None else to.position
                drop = float(
                    intact[to.layer][at][..., to.unit].max() - codes[to.layer][at][..., to.unit].max()
                )
            assert edge.weight == pytest.approx(drop, abs=2e-3)


def masked(ids, fits, word):
    return ids.index_fill(1, torch.tensor([word]), fits[0].facts.blank_token)
