"""Recovered, active and stability of any dictionary; and what the default's ledger and edits are worth."""

import time

import numpy as np
import torch

from netinterp_captum import intervene, unit_deletion
from netinterp_captum.evaluation.stability import unit_stability

N_EXPLAINED = 40


def compare_dictionary(learn, fits, replay, at_mean, both=True):
    """The first fit's figures. Stability is against the second's, if ``both``."""
    started = time.perf_counter()
    coder = learn(fits[0].fitted, 0)
    seconds = time.perf_counter() - started
    codes, rebuilt = coder(replay.rows)
    stability = np.nan
    if both:
        others = learn(fits[1].fitted, 1)(replay.rows)[0]
        stability = (
            2 * unit_stability(codes.numpy(), others.numpy()).sum() / (codes.shape[1] + others.shape[1])
        )
    return {
        "units": codes.shape[1],
        "recovered": 1 - replay.error(rebuilt) / at_mean,
        "active": float((codes != 0).sum(1).float().mean()),
        "stability": stability,
        "seconds": seconds,
    }


def left_after_removal(concepts, n_prototypes=3):
    """For each unit, its code on its best prototypes with the unit removed, over its code before."""
    left = []
    for unit in concepts.units:
        if examples := [each.example for each in unit.prototypes[:n_prototypes]]:
            before = concepts.codes(examples)[:, unit.index].sum()
            with intervene(concepts, remove=[unit.index]):
                left.append(float(concepts.codes(examples)[:, unit.index].sum() / before))
    return left


def accounting(concepts, subject):
    examples = subject.test[:N_EXPLAINED]
    batches = [concepts.encode([example]) for example in examples]
    started = time.perf_counter()
    with torch.inference_mode():
        for batch in batches:
            subject.model(*batch.args, **batch.kwargs)
    forward, started = time.perf_counter() - started, time.perf_counter()
    ledgers = concepts.explain(examples)
    seconds = time.perf_counter() - started
    errors = [abs(each.delta / (each.output - each.base)) for each in ledgers]
    curves = unit_deletion(concepts, examples, on="codes", n_deleted=3, n_random=2)
    drops = curves[curves.deleted == 3].groupby("grouping")["drop"].mean()
    left = left_after_removal(concepts)
    return {
        "median delta": np.median(errors),
        "worst delta": max(errors),
        "forward passes": seconds / forward,
        "mean left": np.mean(left),
        "most left": max(left),
        "top three": drops["units"],
        "random three": drops["random"],
    }
