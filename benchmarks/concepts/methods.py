"""Every way of finding units that is compared. Each gives (memberships, a function from rows to scores)."""

import functools
from dataclasses import replace
from unittest import mock

import numpy as np
import torch
from scipy.cluster import hierarchy
from scipy.spatial.distance import squareform
from sklearn.cluster import KMeans, kmeans_plusplus
from sklearn.decomposition import NMF, PCA, FastICA
from sklearn.pipeline import make_pipeline

from netinterp_captum import SVD, Decomposition, GraphCommunities
from netinterp_captum.base.rows import Rows
from netinterp_captum.discovery.activations import Activations
from netinterp_captum.discovery.communities import graph_communities, scores
from netinterp_captum.discovery.communities.refinement import Subspace, sharpen, soft_kmeans
from netinterp_captum.discovery.communities.settings import SETTINGS

from .autoencoder import train_autoencoder


class Trial:
    """One part of a site. Rivals get `n_units`: as many as the default has before it joins twins."""

    def __init__(self, rows, seed, n_units=None, activations=None):
        self.rows, self.seed, self.n_units = rows, seed, n_units
        # Rivals get rows of length 1 where the default does, since that helps them too.
        self.wide = rows.shape[1] >= SETTINGS.wide_layer
        self._activations = activations

    def activations(self, discovery):
        if self._activations is None or not self._activations.serves(discovery):
            self._activations = Activations(discovery)
            for index in np.array_split(np.arange(len(self.rows)), len(self.rows) // 512):
                self._activations.add(Rows.one_each(index, torch.from_numpy(self.rows[index]).float()))
        return self._activations

    def run(self, discovery):
        units = self.activations(discovery).units(discovery)
        return units.membership, units.scorer

    @functools.cached_property
    def layer(self):
        return scores.LayerStatistics(self.activations(GraphCommunities()))

    @functools.cached_property
    def subspace(self):
        space = Subspace.of(self.layer.correlation, self.layer.std, self.seed)
        return space, space.coordinates(self.layer.rows)

    def signals(self, membership):
        """Groups of neurons, scored as the default's communities are before refinement."""
        return membership, self.layer.scorer(self.layer.common_signals(membership))

    def sharpened(self, centres):
        space, coordinates = self.subspace
        return None, self.layer.scorer(space.directions(sharpen(space, coordinates, centres)))


def default(trial):
    with mock.patch.object(
        graph_communities, "merge_equal_scores", wraps=scores.merge_equal_scores
    ) as joining:
        fit = trial.run(GraphCommunities(seed=trial.seed, directions=False))
    trial.n_units = joining.call_args.args[2].n_units
    return fit


def default_codes(trial, n_latents=None):
    """The same units, read by their codes. With no model, the dictionary grows to rebuild the rows themselves."""
    discovery = GraphCommunities(seed=trial.seed, n_latents=n_latents)
    units = trial.activations(discovery).units(discovery)
    return units.membership, units.dictionary


def one_direction_codes(trial):
    return default_codes(trial, n_latents=0)


def unrefined(trial):
    with mock.patch.object(
        scores, "SETTINGS", replace(SETTINGS, rows_per_unit=np.inf, rows_per_neuron=np.inf)
    ):
        return default(trial)


def unsharpened(trial):
    with mock.patch.object(scores, "sharpen", lambda space, coordinates, centres: centres):
        return default(trial)


def ward(trial):
    distances = squareform(np.sqrt(1 - np.abs(trial.layer.correlation)), checks=False)
    return trial.signals(hierarchy.fcluster(hierarchy.ward(distances), trial.n_units, "maxclust") - 1)


def random_groups(trial):
    membership = np.full(len(trial.layer.is_live), -1)
    live = np.random.default_rng(trial.seed).permutation(np.flatnonzero(trial.layer.is_live))
    membership[live] = np.arange(len(live)) % trial.n_units
    return trial.signals(membership)


def refined_random_groups(trial):
    space, coordinates = trial.subspace
    profiles = trial.layer.standardized(random_groups(trial)[1].weights.numpy())[1]
    return trial.sharpened(soft_kmeans(space, coordinates, (profiles * trial.layer.std) @ space.axes))


def _kmeans(trial):
    def start(rows, n_clusters, random_state):
        return kmeans_plusplus(rows[:4096], n_clusters, random_state=random_state)[0]

    return KMeans(trial.n_units, init=start, n_init=1, max_iter=50, copy_x=False, random_state=trial.seed)


def sharpened_kmeans(trial):
    return trial.sharpened(_kmeans(trial).fit(trial.subspace[1].numpy().copy()).cluster_centers_)


def kmeans(trial):
    return trial.run(Decomposition(_kmeans(trial), unit_rows=trial.wide))


def svd(trial):
    return trial.run(SVD(trial.n_units, unit_rows=trial.wide))


def ica(trial):
    # FastICA's own whitening is the same projection, by a full decomposition.
    reduce = PCA(trial.n_units, svd_solver="randomized", iterated_power=3, random_state=trial.seed)
    estimator = make_pipeline(reduce, FastICA(random_state=trial.seed))
    return trial.run(Decomposition(estimator, unit_rows=trial.wide))


def nmf(trial):
    estimator = NMF(trial.n_units, init="nndsvd", max_iter=50, random_state=trial.seed)
    return trial.run(Decomposition(estimator, unit_rows=trial.wide))


def autoencoder(trial):
    scaling = SVD(1, unit_rows=trial.wide)
    rows = scaling.prepare(trial.activations(scaling).sample())
    model, decoder = train_autoencoder(rows, trial.n_units, trial.wide, trial.seed)
    return np.abs(decoder).argmax(axis=0), model


def paper(trial):
    return trial.run(GraphCommunities.paper(seed=trial.seed))


# Methods that prepare their rows alike stand together, so that they share their moments.
METHODS = {
    method.__name__: method
    for method in (
        *(default, default_codes, one_direction_codes, unrefined, unsharpened),
        *(ward, random_groups, refined_random_groups),
        *(sharpened_kmeans, kmeans, svd, ica, nmf, autoencoder, paper),
    )
}
