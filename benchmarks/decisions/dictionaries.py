"""The dictionaries that are compared. Each learns from a fit's rows, and maps rows to (codes, reconstruction).

All but NMF get the default's offsets, so that none spends its units on special tokens.
"""

import importlib.util
import sys
from unittest import mock

import torch
from torch.nn import functional

from netinterp_captum.discovery import directions
from netinterp_captum.units.dictionary import reconstruction
from netinterp_captum.units.sparse import MAX_ACTIVE

from ..concepts import methods
from ..concepts.autoencoder import train_autoencoder

STEPS, BATCH = 3000, 512
DENSE_ROWS = 16_384


def _coder(dictionary):
    return lambda rows: (dictionary.codes(rows), reconstruction(dictionary, rows))


def default(fit, seed):
    return _coder(fit.activations.units(fit.discovery).sparse_codes)


def without_emphasis(fit, seed):
    material = directions.Material.of(fit.activations, emphasised=False)
    start = directions.starting_directions(fit.activations, fit.units.scorer, material.blank, len(fit.units))
    return _coder(directions.learn_from(material, start))


def from_random_rows(fit, seed):
    """With no start worth keeping, it has no anchor."""
    material = directions.Material.of(fit.activations)
    start = functional.normalize(material.deviations[-len(fit.units) :])
    with mock.patch.object(directions, "ANCHOR", 0.0):
        return _coder(directions.learn_from(material, start))


def from_refined_random_groups(fit, seed):
    trial = methods.Trial(fit.activations.sample(1), seed, len(fit.units), fit.activations)
    return _coder(directions.learned_dictionary(fit.activations, methods.refined_random_groups(trial)[1]))


def _centred(fit, learn):
    """``learn`` takes deviations at a mean squared length of 1, and gives an encoder and a decoder."""
    material = directions.Material.of(fit.activations, emphasised=False)
    scale = material.deviations.square().sum(1).mean().sqrt()
    encode, decode = learn(material.deviations.div_(scale))

    @torch.no_grad()
    def coder(rows):
        mean = material.blank.offsets.mean_of(rows)
        codes = encode((rows - mean) / scale)
        return codes, mean + scale * decode(codes)

    return coder


def autoencoder(fit, seed):
    def learn(rows):
        model, decoder = train_autoencoder(rows, len(fit.units), False, seed, MAX_ACTIVE, STEPS, BATCH)
        return model, lambda codes: codes @ torch.from_numpy(decoder) + model.centre

    return _centred(fit, learn)


def _overcomplete(name):
    """Its root imports torchvision and OpenCV, which the dictionaries do not need."""
    if "overcomplete" not in sys.modules:
        if (spec := importlib.util.find_spec("overcomplete")) is None:
            raise SystemExit("These rivals need: pip install --no-deps overcomplete einops")
        sys.modules["overcomplete"] = importlib.util.module_from_spec(spec)
    return importlib.import_module(f"overcomplete.{name}")


def overcomplete_autoencoder(fit, seed):
    def learn(rows):
        sae, rows = _overcomplete("sae"), rows * rows.shape[1] ** 0.5
        torch.manual_seed(seed)
        model = sae.TopKSAE(rows.shape[1], len(fit.units), MAX_ACTIVE)
        batches = [rows[index] for index in torch.randperm(len(rows)).split(BATCH)]
        optimizer, n_epochs = torch.optim.Adam(model.parameters(), 1e-3), STEPS // 2 // len(batches)
        sae.train_sae(
            model, batches, sae.losses.top_k_auxiliary_loss, optimizer, nb_epochs=n_epochs, monitoring=0
        )
        root = rows.shape[1] ** 0.5
        return lambda x: model.eval().encode(x * root)[1], lambda codes: model.decode(codes) / root

    return _centred(fit, learn)


def overcomplete_ica(fit, seed):
    def learn(rows):
        model = _overcomplete("optimization").SkICA(len(fit.units), random_state=seed)
        model.fit(rows[:DENSE_ROWS])
        return model.encode, model.decode

    return _centred(fit, learn)


def overcomplete_nmf(fit, seed):
    """Semi-NMF, its form for rows of either sign, unless the layer is never negative."""
    rows, library = fit.activations.mixed_sample(DENSE_ROWS)[0], _overcomplete("optimization")
    torch.manual_seed(seed)
    model = (library.NMF if rows.min() >= 0 else library.SemiNMF)(len(fit.units))
    model.fit(rows, max_iter=200)
    return lambda rows: (codes := model.encode(rows), model.decode(codes))


OURS = (default, without_emphasis, from_random_rows, from_refined_random_groups)
RIVALS = (autoencoder, overcomplete_autoencoder, overcomplete_ica, overcomplete_nmf)
DICTIONARIES = {learn.__name__: learn for learn in (*OURS, *RIVALS)}
