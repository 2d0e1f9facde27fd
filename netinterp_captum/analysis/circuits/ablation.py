"""Running the model without some nodes. Every figure that a circuit calls measured comes from here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from tqdm.auto import tqdm

from ...base.tensors import at_least_float32
from ...data.batch import Batch
from ...explain.case import Case
from ...explain.games import Game
from ...model.hook_point import run_edited
from ...model.prefix import Prefix, calls_by_start
from .circuit import OUTPUT
from .nodes import ALL, TracedLayer

N_RANDOM = 5

# It sees a layer's depth, its rows (variants, cells from a start, neurons) and that start, and may change the rows.
Watch = Callable[[int, Tensor, int], None]


@dataclass(frozen=True, eq=False)
class NodeAblation:
    """A removal game on one example, whose players are the ``nodes``.

    One more player, the last, stands for all the units that are silent on the intact example, since a removal
    below can wake them.
    """

    case: Case
    layers: Sequence[TracedLayer]
    nodes: pd.DataFrame
    progress: tqdm

    @cached_property
    def _players(self) -> list[Tensor]:
        """For each layer, ``(cells, units)``: the player to which each unit's part at each cell belongs."""
        tables = []
        for depth, layer in enumerate(self.layers):
            units = self.nodes[(self.nodes.kind == "unit") & (self.nodes.depth == depth)]
            table = np.full((len(layer.rows), len(layer.dictionary)), len(self.nodes))
            table[slice(None) if (units.cell == ALL).all() else units.cell, units.unit] = units.index
            tables.append(torch.from_numpy(table))
        return tables

    @cached_property
    def _prefix(self) -> Prefix | None:
        """In a causal language model, a removal changes nothing before its own token."""
        batch = self.case.batch
        if any(layer.grid != batch.inputs[batch.main].shape[1:] for layer in self.layers):
            return None
        return Prefix.of(self.case.hook_point.model, batch)

    @cached_property
    def _depths(self) -> np.ndarray:
        return np.append(self.nodes.depth, 0)

    @cached_property
    def _starts(self) -> np.ndarray:
        """For each player, how many tokens need not run without it."""
        starts = np.zeros(len(self.nodes) + 1, int)
        if self._prefix is None:
            return starts
        starts[:-1] = self.nodes.cell.clip(lower=0)
        words, first_tokens = np.unique(self.case.features.index, return_index=True)
        starts[: self.case.n_features] = 0
        starts[words[words >= 0]] = first_tokens[words >= 0]
        return starts.clip(max=self._prefix.length - self.case.batch.inputs["logits_to_keep"])

    @cached_property
    def remainders(self) -> list[int]:
        return self.nodes.index[self.nodes.kind == "remainder"].tolist()

    def _marked(self, nodes: Sequence[int]) -> np.ndarray:
        marked = np.zeros(len(self.nodes) + 1, bool)
        marked[list(nodes)] = True
        return marked

    def only(self, nodes: Sequence[int]) -> np.ndarray:
        """The players that stay if the layers hold nothing but these nodes."""
        return self._marked([*range(self.case.n_features), *nodes])

    def without(self, nodes: Sequence[int]) -> np.ndarray:
        return ~self._marked(nodes)

    def _remove(self, depth: int, rows: Tensor, start: int, keep: Tensor, are_intact: bool) -> None:
        """Take the removed players out of a layer's ``rows``, which are ``(variants, cells from start, neurons)``."""
        layer, keep = self.layers[depth], keep.to(rows.device)
        kept, has_remainder = keep[:, self._players[depth][start:]], keep[:, self.remainders[depth], None]
        variants, cells = (~(kept.all(2) & has_remainder) & layer.live[start:, 0]).nonzero(as_tuple=True)
        if not len(cells):
            return
        changing, has_remainder = rows[variants, cells], has_remainder[variants]
        codes = layer.latent_codes[start + cells] if are_intact else layer.dictionary.encode(changing)
        # A row that keeps its remainder loses the removed parts. Any other is built up from its offset.
        weights = kept[variants, cells].to(rows) - has_remainder.to(rows)
        parts = layer.dictionary.part(codes, weights)
        rows[variants, cells] = changing.where(has_remainder, codes.offset) + parts

    def _run(self, keep: Tensor, watch: Watch | None = None) -> tuple[Any, Batch]:
        """The model runs from the first layer that a variant changes or, if that saves more, from the first token."""
        removed = ~keep.all(0).numpy()
        lowest = int(self._depths[removed].min(initial=len(self.layers) - 1))
        start = int(min(self._starts[removed], default=0))
        if start * (len(self.layers) + 1) <= (lowest + 1) * len(self.layers[0].rows):
            start = 0

        def edit(depth: int, values: Tensor) -> Tensor:
            layer = self.layers[depth]
            if values.shape[1:-1] != ((layer.grid[0] - start,) if start else layer.grid):
                raise ValueError(
                    f"A removal changes the positions of layer {layer.fit.hook_point.layer.label} from {layer.grid} to "
                    f"{tuple(values.shape[1:-1])}, so nodes cannot be followed. The modality's remove must blank "
                    "features in place, and the model must not drop positions by their content."
                )
            rows = at_least_float32(values).reshape(len(values), -1, values.shape[-1]).clone()
            if watch is not None:
                watch(depth, rows, start)
            self._remove(
                depth, rows, start, keep, depth == lowest and self.case.hook_point.model.facts.repeatable
            )
            return rows.reshape(values.shape).to(values.dtype)

        features = keep[:, : self.case.n_features]
        batch = self.case.batch.repeat(len(keep)) if features.all() else self.case.variants(features)
        points = {depth: layer.fit.hook_point for depth, layer in enumerate(self.layers) if depth >= lowest}
        if not start and lowest >= 0:
            points[lowest] = self.layers[lowest].replay.point_for(torch.zeros(len(keep), dtype=torch.long))
        edits = {point: partial(edit, depth) for depth, point in points.items()}
        output = run_edited(edits, batch if self._prefix is None else self._prefix.skipped(batch, start))
        self.case.meter.forward += len(batch)
        self.progress.update(len(batch))
        return output, batch

    def _game(self, run: Callable[[Tensor], tuple[Any, Batch]]) -> Game:
        return Game(len(self.nodes) + 1, run, self.case.target, self.case.decision, self.case.batch_size)

    def play(self, keep: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """For each variant, the target's value and whether the decision has flipped."""
        return self._game(self._run).play(np.array(keep))

    def _drops(self, sources: pd.DataFrame, watched: pd.DataFrame, hold: bool) -> np.ndarray:
        """What :meth:`drops` gives for one batch of sources."""
        drops = np.zeros((len(sources), len(watched) + 1))

        def watch(depth: int, rows: Tensor, start: int) -> None:
            layer, columns = self.layers[depth], np.flatnonzero(watched.depth == depth)
            below = np.flatnonzero(sources.depth < depth)
            is_watched = torch.from_numpy(self._marked(watched.index))[self._players[depth]].to(rows.device)
            cells = start + (is_watched & layer.live)[start:].any(1).nonzero()[:, 0]
            if not (len(cells) and len(below)):
                return
            places = torch.from_numpy(below)[:, None].to(rows.device), cells - start
            codes, unit_codes = (
                layer.dictionary.encode(rows[places]),
                layer.unit_codes.repeat(len(below), 1, 1),
            )
            unit_codes[:, cells] = layer.dictionary.by_unit(codes)
            by_cell = torch.cat([unit_codes, unit_codes.amax(1, keepdim=True)], 1)  # The last is for ALL.
            nodes = watched.iloc[columns]
            changed = by_cell[:, nodes.cell.tolist(), nodes.unit.tolist()].cpu().numpy()
            drops[below[:, None], columns] = nodes.code.to_numpy() - changed
            if hold:
                part = partial(layer.dictionary.part, weights=is_watched[cells])
                rows[places] += part(layer.latent_codes[cells]) - part(codes)

        keep = np.array([self.without([source]) for source in sources.index])
        drops[:, -1] = self.case.output - self._game(partial(self._run, watch=watch)).play(keep)[0]
        return drops

    def drops(self, sources: Sequence[int], watched: Sequence[int] = (), hold: bool = False) -> pd.DataFrame:
        """A row for each source: without it, the drop in each watched unit's code, and last in the ``"output"``.

        With ``hold``, each watched node gets its intact part back once it has been read, so that nothing
        passes through it.
        """
        drops, size = pd.DataFrame(0.0, sources, [*watched, OUTPUT]), self.case.batch_size
        chosen = self.nodes.loc[list(sources)]
        # A call runs from its earliest removal, so those of one layer, or of nearby tokens, go together.
        for _, alike in chosen.groupby(chosen.depth if self._prefix is None else chosen.kind == "input"):
            for call in calls_by_start({node: self._starts[node] for node in alike.index}, size):
                drops.loc[call] = self._drops(alike.loc[call], self.nodes.loc[list(watched)], hold)
        return drops


def faithfulness(
    game: NodeAblation, circuit: list[int], seed: int, noise: float
) -> tuple[pd.DataFrame, float]:
    """``Circuit.faithfulness``, and the output with every layer at its offset."""
    rng, firing = np.random.default_rng(game.case.seed(seed)), game.nodes[game.nodes.kind == "unit"]

    def random_circuit() -> list[int]:
        """As many nodes in each layer, among those that fire on the example."""
        counts = firing.depth[circuit].value_counts(sort=False).items()
        return [
            node for depth, n in counts for node in rng.choice(firing.index[firing.depth == depth], n, False)
        ]

    circuits = [
        ("circuit", circuit),
        *(("random", random_circuit()) for _ in range(N_RANDOM)),
        ("no units", []),
    ]
    keys = [(name, has_remainders) for name, _ in circuits for has_remainders in (True, False)]
    parts = [units + remainders for _, units in circuits for remainders in (game.remainders, [])]
    values, flipped = game.play([*map(game.only, parts), *map(game.without, parts)])
    alone, without = np.split(values, 2)
    output, base = game.case.output, float(alone[-1])
    span = output - base if abs(output - base) > noise else np.nan
    table = pd.DataFrame(keys, columns=["nodes", "remainders"]).assign(
        alone=alone,
        without=without,
        survives=(alone - base) / span,
        lost=(output - without) / span,
        keeps_decision=1.0 - flipped[: len(parts)],
    )
    return table.groupby(["nodes", "remainders"], sort=False, as_index=False).mean(), base
