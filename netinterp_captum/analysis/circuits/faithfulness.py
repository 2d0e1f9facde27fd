"""A circuit's own test: the output with only its nodes, and without them."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import pandas as pd

from .removals import Bench, Cut
from .stages import Node

N_RANDOM = 5


def random_circuit(nodes: Sequence[Node], firing: Sequence[Node], rng: np.random.Generator) -> list[Node]:
    """As many nodes in each layer, among those that fire on the example."""
    chosen = []
    for depth, count in Counter(node.depth for node in nodes).items():
        own = [node for node in firing if node.depth == depth]
        chosen += [own[number] for number in rng.choice(len(own), count, replace=False)]
    return chosen


def faithfulness(
    bench: Bench, nodes: Sequence[Node], firing: Sequence[Node], seed: int, noise: float
) -> tuple[pd.DataFrame, float]:
    """``Circuit.faithfulness``, and the output with every layer at its offset."""
    rng, depths = np.random.default_rng(bench.case.seed(seed)), range(len(bench.stages))
    circuits = [
        ("circuit", nodes),
        *(("random", random_circuit(nodes, firing, rng)) for _ in range(N_RANDOM)),
    ]
    keys, cuts = [], []
    for name, chosen in [*circuits, ("no units", [])]:
        keys += [(name, True), (name, False)]
        cuts += [Cut(chosen, True), Cut(chosen, False, depths), Cut(chosen, True, depths), Cut(chosen)]
    values, same = (each.reshape(-1, 2) for each in bench.outputs(cuts))
    output, base = bench.case.output, float(values[-1, 0])
    span = output - base if abs(output - base) > noise else np.nan
    columns = {
        "alone": values[:, 0],
        "without": values[:, 1],
        "survives": (values[:, 0] - base) / span,
        "lost": (output - values[:, 1]) / span,
        "keeps_decision": same[:, 0].astype(float),
    }
    table = pd.DataFrame(keys, columns=["nodes", "remainders"]).assign(**columns)
    return table.groupby(["nodes", "remainders"], sort=False, as_index=False).mean(), base
