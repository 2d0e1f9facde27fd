"""Running the model without nodes, in batches. Every figure that a circuit calls measured comes from here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from ...base.tensors import at_least_float32
from ...data.batch import Batch
from ...explain.case import Case
from ...model.tap import run_edited
from .stages import Node, Stage

# From a stage's depth and its rows (variants, cells, neurons) to the rows that the model goes on with.
Change = Callable[[int, Tensor], Tensor]


@dataclass(frozen=True)
class Cut:
    """What one variant loses: these unit ``nodes`` or, with ``others``, all the other units; and remainders."""

    nodes: Sequence[Node] = ()
    others: bool = False
    remainders: Sequence[int] = ()

    @classmethod
    def of(cls, node: Node) -> "Cut":
        return cls([node] * (node.kind == "unit"), remainders=[node.depth] * (node.kind == "remainder"))


@dataclass(frozen=True, eq=False)
class Bench:
    """One example and its stages, on which variants are run. ``progress`` counts them."""

    case: Case
    stages: Sequence[Stage]
    progress: tqdm

    def _run(self, batch: Batch, change: Change) -> tuple[np.ndarray, np.ndarray]:
        """The target's values, and whether the decision is the intact one."""

        def edit(depth: int, values: Tensor) -> Tensor:
            stage = self.stages[depth]
            if values.shape[1:-1] != stage.grid:
                raise ValueError(
                    f"A removal changes the positions of layer {stage.tap.layer.label} from {stage.grid} to "
                    f"{tuple(values.shape[1:-1])}, so nodes cannot be followed. The modality's remove must blank "
                    "features in place, and the model must not drop positions by their content."
                )
            rows = at_least_float32(values).reshape(len(values), *stage.rows.shape)
            return change(depth, rows).where(stage.live, rows).reshape(values.shape).to(values.dtype)

        output = run_edited(
            {stage.tap: partial(edit, depth) for depth, stage in enumerate(self.stages)}, batch
        )
        self.case.meter.forward += len(batch)
        self.progress.update(len(batch))
        goal = self.case.goal
        same = (goal.decide(output, batch) == self.case.decision).reshape(len(batch), -1).all(1)
        return goal.readout(output, batch).cpu().double().numpy(), same.cpu().numpy()

    def _cut(self, cuts: Sequence[Cut], depth: int, rows: Tensor) -> Tensor:
        stage, rows = self.stages[depth], rows.clone()
        for number, cut in enumerate(cuts):
            gone = stage.marks(node for node in cut.nodes if node.depth == depth) ^ cut.others
            if depth in cut.remainders:
                rows[number] = stage.dictionary.reconstruction(rows[number], ~gone)
            elif (cells := gone.any(1)).any():
                rows[number, cells] = stage.dictionary.without(rows[number, cells], gone[cells])
        return rows

    def _codes(self, nodes: Sequence[Node], depth: int, rows: Tensor) -> np.ndarray:
        """``(variants, nodes)`` for nodes of one stage. Only their cells are coded."""
        stage = self.stages[depth]
        cells = stage.marks(nodes).any(1).nonzero()[:, 0].tolist()
        codes = stage.dictionary.codes(rows[:, cells])
        columns = [
            codes[..., node.unit].amax(1)
            if node.cell is None
            else codes[:, cells.index(node.cell), node.unit]
            for node in nodes
        ]
        return torch.stack(columns, 1).cpu().double().numpy()

    def outputs(self, cuts: Sequence[Cut]) -> tuple[np.ndarray, np.ndarray]:
        """For each cut, the target's value and whether the decision stands."""
        parts = [cuts[at : at + self.case.batch_size] for at in range(0, len(cuts), self.case.batch_size)]
        runs = [self._run(self.case.batch.repeat(len(part)), partial(self._cut, part)) for part in parts]
        values, same = map(np.concatenate, zip(*runs, strict=True))
        return values, same

    def _drops(self, sources: Sequence[Node], watched: Sequence[Node], hold: bool) -> np.ndarray:
        if sources[0].kind == "input":
            cells = torch.tensor([node.cell for node in sources])
            batch = self.case.variants(torch.arange(self.case.n_features) != cells[:, None])
        else:
            batch = self.case.batch.repeat(len(sources))
        drops, cuts = np.zeros((len(sources), len(watched) + 1)), list(map(Cut.of, sources))

        def change(depth: int, rows: Tensor) -> Tensor:
            stage = self.stages[depth]
            columns = [column for column, node in enumerate(watched) if node.depth == depth]
            later = [number for number, node in enumerate(sources) if node.depth < depth]
            if columns and later:
                nodes = [watched[column] for column in columns]
                intact = np.array([stage.code(node) for node in nodes])
                drops[np.ix_(later, columns)] = intact - self._codes(nodes, depth, rows[later])
                if hold:
                    cells = (held := stage.marks(nodes)).any(1)
                    rows = rows.clone()
                    rows[:, cells] = stage.dictionary.without(rows[:, cells], held[cells], stage.rows[cells])
            return self._cut(cuts, depth, rows)

        drops[:, -1] = self.case.output - self._run(batch, change)[0]
        return drops

    def drops(self, sources: Sequence[Node], watched: Sequence[Node], hold: bool = False) -> np.ndarray:
        """``(sources, watched + 1)``: without each source, the drop in each watched unit's code and in the output.

        With ``hold``, each watched node gets its intact part back once it has been read, so that nothing
        passes through it.
        """
        drops, size = np.zeros((len(sources), len(watched) + 1)), self.case.batch_size
        for are_inputs in (True, False):
            alike = [number for number, node in enumerate(sources) if (node.kind == "input") == are_inputs]
            for at in range(0, len(alike), size):
                part = alike[at : at + size]
                drops[part] = self._drops([sources[number] for number in part], watched, hold)
        return drops
