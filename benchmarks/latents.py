"""Families of an autoencoder's latents: ``python -m benchmarks.latents [planted] [real] [CASE ...]``.

``planted`` runs whole fits on 32,768 rare latents, a process each. ``real`` trains an autoencoder on DistilGPT-2, once,
and sets its families beside other clusterings. Each prints a Markdown table.
"""

import multiprocessing
import re
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from netinterp_captum import Latents, LayerConceptGraph
from netinterp_captum.evaluation.stability import membership_agreement

N_LATENTS, WIDTH, N_FIRINGS = 32_768, 256, 20
# The families' sizes, the families on a row, the latents drawn from each, and the strays drawn from all.
CASES = {
    "small": ([8] * 4096, 1, 4, 2),
    "large": ([512] * 64, 1, 6, 2),
    "mixed": ([2048, 1024, 1024] + [256] * 32 + [64] * 160 + [16] * 384 + [8] * 512, 1, 6, 2),
    "none": ([1] * N_LATENTS, 1, 1, 7),
}


def planted_problem(sizes, n_families, n_members, n_strays):
    """Rows that add a few random directions, a JumpReLU autoencoder of them, and each latent's family.

    The directions overlap, so the encoder misses some firings and invents others.
    """
    rng, sizes = np.random.default_rng(0), np.array(sizes)
    directions = functional.normalize(torch.from_numpy(rng.normal(size=(N_LATENTS, WIDTH))).float())
    n_rows = N_LATENTS * N_FIRINGS // (n_families * n_members + n_strays)
    families = rng.choice(len(sizes), (n_rows, n_families, 1), p=sizes / sizes.sum())
    members = (sizes.cumsum() - sizes)[families] + rng.integers(
        sizes[families], size=(n_rows, n_families, n_members)
    )
    chosen = np.hstack([members.reshape(n_rows, -1), rng.integers(N_LATENTS, size=(n_rows, n_strays))])
    amounts = torch.from_numpy(rng.uniform(1, 1.5, chosen.shape)).float()
    rows = functional.embedding_bag(
        torch.from_numpy(chosen), directions, per_sample_weights=amounts, mode="sum"
    )
    order = rng.permutation(N_LATENTS)
    latents = Latents.from_weights(directions[order].T, directions[order], threshold=1.0)
    return rows, latents, np.arange(len(sizes)).repeat(sizes)[order]


def planted_fit(name):
    rows, latents, truth = planted_problem(*CASES[name])
    warnings.filterwarnings("ignore", "The graph has no family")
    start = time.process_time()
    units = (
        LayerConceptGraph(nn.Sequential(nn.Identity(), nn.Linear(WIDTH, 2)), "0", discovery=latents)
        .fit(rows)
        .units
    )
    seconds = time.process_time() - start
    peak = int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 2**20
    return (
        f"| {name} | {len(rows):,} | {np.median(units.census.firings):.0f} | {np.sum(np.bincount(truth) > 1):,} | "
        f"{len(units):,} | {membership_agreement(truth, units.membership):.3f} | {seconds:.0f} | {peak:.2f} |"
    )


def planted(names):
    print("| Case | Rows | Median firings | Planted | Found | Adjusted Rand | CPU seconds | Peak GiB |")
    print("|---" * 8 + "|")
    for name in names:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            print(pool.submit(planted_fit, name).result(), flush=True)


if __name__ == "__main__":
    parts = sys.argv[1:] or ["planted", "real"]
    if unknown := set(parts) - {"planted", "real", *CASES}:
        sys.exit(f"Unknown: {', '.join(unknown)}. Choose among planted, real, {', '.join(CASES)}.")
    if names := [name for name in CASES if name in parts or "planted" in parts]:
        planted(names)
    if "real" in parts:
        from .latents_real import real

        real()
