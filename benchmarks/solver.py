"""The solver beside pyhuge, scikit-learn and adelie at equal accuracy: ``python -m benchmarks.solver``.

The first run computes the cases, installs pyhuge and adelie in an environment of their own, and finds each
peer's best setting. All are kept under ``~/.cache/netinterp/solver``. docs/benchmarks.md gives the method.
"""

import argparse
import json
import os
import subprocess
import sys
import time
import venv
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks.solver_cases import CACHE, Case, load_cases
from benchmarks.solver_peers import KKT, kkt_residuals
from netinterp_captum.graph import neighborhood_lasso

LAYERS = ["head", "output", "feed-forward", "resnet", "wide"]
PEERS = ["pyhuge", "scikit-learn", "adelie"]


def peers_python(name: str = "peers", packages: Sequence[str] = ("pyhuge==2.0.1", "adelie==1.1.52")) -> Path:
    folder = CACHE / name
    python = folder / "bin" / "python"
    if not (folder / "ready").exists():
        venv.create(folder, with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "-q", *packages], check=True)
        (folder / "ready").touch()
    return python


def time_peer(peer: str, case: Case, cores: int) -> tuple[float, float | None]:
    """The peer's seconds on ``cores`` cores, crediting it with a perfect split, and its residual."""
    # pyhuge cannot be timed on a sample, so on the wide layer it uses its own threads to save half a minute.
    threads = cores if (peer, case.layer) == ("pyhuge", "wide") else 1
    limits = {"OMP_NUM_THREADS": str(threads), "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}

    def ask(**extra):
        request = {"peer": peer, "path": str(case.path), "penalty": case.penalty, **extra}
        python = sys.executable if peer == "scikit-learn" else peers_python()
        command = [python, "-W", "ignore", Path(__file__).with_name("solver_peers.py"), json.dumps(request)]
        return json.loads(subprocess.check_output(command, env=os.environ | limits))

    setting = CACHE / f"{case.layer}-{case.penalty:.4f}-{peer}.json"
    if not setting.exists():
        setting.write_text(json.dumps(ask()))
    result = ask(setting=json.loads(setting.read_text()))
    return result["seconds"] * threads / cores, result["residual"]


def time_solver(case: Case, cores: int) -> tuple[float, float, float]:
    """The best seconds for the public call on one thread and on all, and the worst residual of any node."""
    matrix, times = np.load(case.path), []
    while len(times) < 3 or np.sum(times) < 1:
        times.append([])
        for n_threads in (1, cores):
            start = time.perf_counter()
            coefficients = neighborhood_lasso(matrix, case.penalty, tol=KKT, n_threads=n_threads)
            times[-1].append(time.perf_counter() - start)
    rows = (coefficients[[node]].toarray()[0] for node in range(len(matrix)))
    return *np.min(times, axis=0), max(kkt_residuals(matrix, range(len(matrix)), rows, case.penalty))


def cell(seconds: float, residual: float | None) -> str:
    return f"{seconds * 1000:,.1f} ({'not measured' if residual is None else f'{residual:.1e}'})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", nargs="+", choices=LAYERS, default=LAYERS)
    parser.add_argument(
        "--cores", type=int, default=2, help="threads for us; the peers' times are divided by it"
    )
    args = parser.parse_args()

    timed = [f"{name} ms (KKT)" for name in ["Ours", *PEERS]]
    columns = ["Layer", "Neurons", "Penalty", *timed, "Fastest peer / ours", f"1 thread / {args.cores}"]
    cases, ratios = load_cases(args.layers), []
    print("|", " | ".join(columns), "|\n|---" + "|--:" * (len(columns) - 1) + "|")
    for case in cases:
        alone, ours, residual = time_solver(case, args.cores)
        peers = [time_peer(peer, case, args.cores) for peer in PEERS]
        ratios.append(min(seconds for seconds, _ in peers) / ours)
        row = [case.layer, f"{case.n_neurons:,}", f"{case.penalty:.3f}", cell(ours, residual)]
        row += [cell(*peer) for peer in peers]
        print("|", " | ".join([*row, f"{ratios[-1]:.1f}", f"{alone / ours:.2f}"]), "|", flush=True)
    mean = np.exp(np.log(ratios).mean())
    print(f"\nFastest peer / ours: {min(ratios):.1f} at least, {mean:.1f} in the geometric mean.")


if __name__ == "__main__":
    main()
