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
from .circuit import OUTPUT
from .nodes import ALL, TracedLayer

N_RANDOM = 5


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
        players = [
            np.full((len(layer.rows), len(layer.dictionary)), len(self.nodes)) for layer in self.layers
        ]
        for node in self.nodes[self.nodes.kind == "unit"].itertuples():
            players[node.depth][slice(None) if node.cell == ALL else node.cell, node.unit] = node.Index
        return list(map(torch.from_numpy, players))

    @cached_property
    def remainders(self) -> list[int]:
        return self.nodes.index[self.nodes.kind == "remainder"].tolist()

    def _marked(self, nodes: Sequence[int]) -> np.ndarray:
        return np.isin(np.arange(len(self.nodes) + 1), nodes)

    def only(self, nodes: Sequence[int]) -> np.ndarray:
        """The players that stay if the layers hold nothing but these nodes."""
        return self._marked([*range(self.case.n_features), *nodes])

    def without(self, nodes: Sequence[int]) -> np.ndarray:
        return ~self._marked(nodes)

    def _run(self, keep: Tensor, watch: Callable[[int, Tensor], None] | None = None) -> tuple[Any, Batch]:
        """``watch`` sees each layer's depth and rows ``(variants, cells, neurons)`` first, and may change the rows."""

        def edit(depth: int, values: Tensor) -> Tensor:
            layer = self.layers[depth]
            if values.shape[1:-1] != layer.grid:
                raise ValueError(
                    f"A removal changes the positions of layer {layer.fit.hook_point.layer.label} from {layer.grid} to "
                    f"{tuple(values.shape[1:-1])}, so nodes cannot be followed. The modality's remove must blank "
                    "features in place, and the model must not drop positions by their content."
                )
            given = at_least_float32(values).reshape(len(values), *layer.rows.shape)
            variants = given.clone()
            if watch is not None:
                watch(depth, variants)
            for rows, kept in zip(variants, keep, strict=True):
                kept_units = kept[self._players[depth]].to(rows.device)
                cells = ~kept_units.all(1)
                if not kept[self.remainders[depth]]:
                    rows[:] = layer.dictionary.reconstruction(rows, kept_units)
                elif cells.any():
                    rows[cells] = layer.dictionary.without(rows[cells], ~kept_units[cells])
            return variants.where(layer.live, given).reshape(values.shape).to(values.dtype)

        features = keep[:, : self.case.n_features]
        batch = self.case.batch.repeat(len(keep)) if features.all() else self.case.variants(features)
        self.case.meter.forward += len(batch)
        self.progress.update(len(batch))
        edits = {layer.fit.hook_point: partial(edit, depth) for depth, layer in enumerate(self.layers)}
        return run_edited(edits, batch), batch

    def _game(self, run: Callable[[Tensor], tuple[Any, Batch]]) -> Game:
        return Game(len(self.nodes) + 1, run, self.case.target, self.case.decision, self.case.batch_size)

    def play(self, keep: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """For each variant, the target's value and whether the decision has flipped."""
        return self._game(self._run).play(np.array(keep))

    def _drops(self, sources: pd.DataFrame, watched: pd.DataFrame, hold: bool) -> np.ndarray:
        """What :meth:`drops` gives for one batch of sources."""
        drops = np.zeros((len(sources), len(watched) + 1))

        def watch(depth: int, rows: Tensor) -> None:
            layer, columns = self.layers[depth], np.flatnonzero(watched.depth == depth)
            below = np.flatnonzero(sources.depth < depth)
            if not (len(columns) and len(below)):
                return
            is_watched = torch.from_numpy(self._marked(watched.index))[self._players[depth]].to(rows.device)
            cells = (is_watched & layer.live).any(1)
            codes = layer.dictionary.codes(rows[:, cells][below]).cpu()
            players = self._players[depth][cells.cpu()]
            for column, node in zip(columns, watched.iloc[columns].itertuples(), strict=True):
                drops[below, column] = node.code - codes[:, players == node.Index].amax(1).numpy()
            if hold:
                rows[:, cells] = layer.dictionary.without(
                    rows[:, cells], is_watched[cells], layer.rows[cells]
                )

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
        for _, alike in chosen.groupby(chosen.kind == "input"):
            for start in range(0, len(alike), size):
                batch = alike[start : start + size]
                drops.loc[batch.index] = self._drops(batch, self.nodes.loc[list(watched)], hold)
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
