"""The football league of the paper's appendices C, D and F.

A team scores a Poisson number of goals, whose log-rate is its attack less the other's defence, plus an advantage
at home. Attacks and defences have standard deviation 1 about their means.
"""

import itertools
import warnings
from collections.abc import Iterable

import emcee
import numpy as np
import pandas as pd
import torch
from scipy.stats import poisson
from sklearn.metrics import r2_score
from torch import Tensor, nn

from netinterp_captum import (
    GraphCommunities,
    LayerConceptGraph,
    NeighborhoodLasso,
    graph_inconsistency,
    isomorphic,
    match_units,
    neighborhood_lasso,
)

from .recovery import edge_counts

PRIOR_STD = 0.5  # Of the home advantage and the two means. The paper leaves it open.


def play(n_teams: int, n_rounds: int, seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Teams, goals and the goals' true rates, each ``(matches, 2)`` with the home side first, in random order."""
    rng = np.random.default_rng(seed)
    advantage, *means = rng.normal(0, PRIOR_STD, 3)
    attack, defence = rng.normal(means, 1, (n_teams, 2)).T
    teams = rng.permutation(list(itertools.permutations(range(n_teams), 2)) * n_rounds)
    rates = np.exp(attack[teams] - defence[teams[:, ::-1]] + [advantage, 0])
    return teams, rng.poisson(rates), rates


def _train(inputs: Tensor, chances: Tensor, width: int, epochs: int, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(inputs.shape[1], width), nn.ReLU(), nn.Linear(width, 2), nn.Sigmoid())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, fused=True)
    for _ in range(epochs):
        for rows in torch.randperm(len(inputs)).split(100):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(inputs[rows]), chances[rows]).backward()
            optimizer.step()
    return model


def _across_starts(fits: list[LayerConceptGraph], inputs: Tensor) -> dict[str, float]:
    pairs = list(itertools.combinations(fits, 2))
    twins = {id(fit) for pair in pairs if isomorphic(pair[0].graph, pair[1].graph) for fit in pair}
    distances = [graph_inconsistency(one.graph, other.graph, timeout=0.1) for one, other in pairs]
    return {
        "isomorphic_starts": len(twins) / len(fits),
        "inconsistency": np.mean([each.score for each in distances]),
        "exact": np.mean([each.exact for each in distances]),
        "unit_correlation": pd.concat(match_units(*pair, inputs, batch_size=1000) for pair in pairs)
        .correlation.abs()
        .mean(),
    }


def _fit(model: nn.Module, inputs: Tensor) -> LayerConceptGraph:
    with warnings.catch_warnings():
        # Among four neurons that is a result too.
        warnings.filterwarnings("ignore", "The graph has no edges")
        return LayerConceptGraph(model, "1", discovery=GraphCommunities.paper()).fit(inputs, batch_size=1000)


def toy_task(widths: Iterable[int], n_starts: int = 5, epochs: int = 100, seed: int = 0) -> pd.DataFrame:
    """Networks that give the chance of each side's goals in a league of four: a row a data size and width.

    ``isomorphic_splits`` is the share of starts whose graphs on training and test matches are isomorphic, and
    ``isomorphic_starts`` the share whose training graph is isomorphic to another start's.
    """
    table = {}
    for n_rounds, width in itertools.product((20, 100), widths):
        teams, goals, rates = play(4, n_rounds, seed)
        inputs = torch.tensor(np.hstack([np.eye(4)[teams].reshape(-1, 8), goals]), dtype=torch.float32)
        chances, cut = torch.tensor(poisson.pmf(goals, rates), dtype=torch.float32), 4 * len(goals) // 5
        rows, fits = [], []
        for start in range(n_starts):
            model = _train(inputs[:cut], chances[:cut], width, epochs, seed * n_starts + start)
            train, test = _fit(model, inputs[:cut]), _fit(model, inputs[cut:])
            fits.append(train)
            r2 = r2_score(chances[:cut], model(inputs[:cut]).detach())
            rows.append((r2, train.graph.density, isomorphic(train.graph, test.graph)))
        means = dict(zip(("r2", "density", "isomorphic_splits"), np.mean(rows, axis=0), strict=True))
        table[len(goals), width] = means | _across_starts(fits, inputs)
    return pd.DataFrame.from_dict(table, orient="index").rename_axis(["matches", "width"])


def posterior(n_teams: int = 6, n_steps: int = 6000, seed: int = 0) -> pd.DataFrame:
    """MCMC samples of the league's parameters, given one season's goals. The first third is burn-in."""
    teams, goals, _ = play(n_teams, 1, seed)

    def log_density(points: np.ndarray) -> np.ndarray:
        shared, attack, defence = np.split(points, [3, 3 + n_teams], axis=1)
        log_rates = attack[:, teams] - defence[:, teams[:, ::-1]] + shared[:, :1, None] * [1, 0]
        deviations = np.hstack([shared / PRIOR_STD, attack - shared[:, 1:2], defence - shared[:, 2:]])
        return (goals * log_rates - np.exp(log_rates)).sum((1, 2)) - (deviations**2).sum(1) / 2

    names = ["home", "mean attack", "mean defence"]
    names += [f"{skill} {team}" for skill in ("attack", "defence") for team in range(n_teams)]
    rng, walkers = np.random.RandomState(seed), 8 * len(names)
    start = emcee.State(rng.normal(0, 0.1, (walkers, len(names))), random_state=rng.get_state())
    sampler = emcee.EnsembleSampler(
        walkers, len(names), log_density, vectorize=True, moves=emcee.moves.DEMove()
    )
    sampler.run_mcmc(start, n_steps)
    return pd.DataFrame(sampler.get_chain(discard=n_steps // 3, thin=50, flat=True), columns=names)


def true_graph(n_teams: int = 6) -> np.ndarray:
    """Which of the posterior's parameters share a factor: a match, or a prior."""
    attack, defence = slice(3, 3 + n_teams), slice(3 + n_teams, None)
    joined = np.zeros((3 + 2 * n_teams,) * 2)
    joined[0, 3:] = joined[1, attack] = joined[2, defence] = 1
    joined[attack, defence] = 1 - np.eye(n_teams)
    return joined + joined.T


def posterior_recovery(samples: pd.DataFrame) -> pd.DataFrame:
    """The lasso's edges against the true ones, at the paper's penalty and at three fixed ones.

    ``heaviest`` is the share of true edges among the heaviest, taking as many as the true graph has.
    """
    truth, correlation = true_graph((samples.shape[1] - 3) // 2), samples.corr().to_numpy()
    graphs = {"paper": NeighborhoodLasso().fit(samples).adjacency_.toarray()}
    for penalty in (0.001, 0.01, 0.1):
        sizes = abs(neighborhood_lasso(correlation, penalty).toarray())
        graphs[str(penalty)] = np.maximum(sizes, sizes.T)
    rows = {}
    for name, weights in graphs.items():
        lightest = np.sort(weights, axis=None)[-np.count_nonzero(truth)]
        heaviest = edge_counts(weights * (weights >= lightest), truth)["recall"]
        rows[name] = edge_counts(weights, truth) | {"heaviest": heaviest}
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("penalty")
