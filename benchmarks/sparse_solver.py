"""The sparse path's time, memory and growth, and its peers: ``python -m benchmarks.sparse_solver [peers] [growth]``.

The first run makes the rows, installs skglm and adelie in environments of their own, and finds each peer's best
setting. All are kept under ``~/.cache/netinterp``. docs/benchmarks.md gives the method.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from scipy import sparse

from benchmarks.fit import GIB, peak_bytes
from benchmarks.solver import peers_python
from benchmarks.sparse_cases import saved
from benchmarks.sparse_peers import TUNABLE, kkt_residual, sample_nodes, standardized
from netinterp_captum.graph import learn_sparse_graph, paper_penalty

ROWS, LATENTS, CORES = 1_000_000, 65_536, 2


def _ours(path: Path, floor: float) -> tuple[float, float, float, float]:
    rows = sparse.load_npz(path)
    start = time.perf_counter()
    graph = learn_sparse_graph(rows, min_penalty=floor, n_threads=CORES)
    seconds, peak, (columns, _) = time.perf_counter() - start, peak_bytes(), standardized(rows)
    residual = max(
        kkt_residual(columns, node, graph.coefficients[[node]].toarray()[0], graph.penalty[node])
        for node in sample_nodes(rows.shape[1])
    )
    return seconds, peak / GIB, graph.coefficients.nnz / rows.shape[1], residual


def ours(path: Path, floor: float) -> tuple[float, float, float, float]:
    """Seconds, the whole process's peak GiB, neighbours a latent, and the worst residual on the peers' sample."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_ours, path, floor).result()


def ask(peer: str, path: Path, penalty: float, **extra: object) -> dict:
    python = {
        "scikit-learn": lambda: sys.executable,
        "skglm": lambda: peers_python("skglm", ["skglm==0.5"]),
        "adelie": peers_python,
    }[peer]()
    request = json.dumps({"peer": peer, "path": str(path), "penalty": penalty, **extra})
    limits = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")
    command = [python, "-W", "ignore", Path(__file__).with_name("sparse_peers.py"), request]
    return json.loads(subprocess.check_output(command, env=os.environ | limits))


def best_setting(peer: str) -> dict:
    """The precision and tolerance, from one case: a search on every case would take an hour."""
    path, penalty = saved(ROWS, LATENTS, 1), 0.05
    file = path.with_name(f"{path.stem}-{penalty:.4f}-{peer}.json")
    if not file.exists():
        file.write_text(json.dumps(ask(peer, path, penalty)))
    return json.loads(file.read_text())


def peers(skews: list[float], floors: list[float]) -> None:
    timed = " | ".join(f"{name} s (KKT)" for name in ["Ours", *TUNABLE])
    print(f"| Skew | Penalty | Neighbours | Peak GiB | {timed} | Fastest peer / ours |\n" + "|--:" * 9 + "|")
    for skew, floor in itertools.product(skews, floors):
        path, penalty = saved(ROWS, LATENTS, skew), max(floor, paper_penalty(ROWS, LATENTS))
        seconds, peak, degree, residual = ours(path, floor)
        print(
            f"| {skew:g} | {penalty:.4f} | {degree:.0f} | {peak:.2f} | {seconds:.1f} ({residual:.1e}) |",
            end="",
        )
        times = []
        for peer in TUNABLE:
            result = ask(peer, path, penalty, setting=best_setting(peer))
            times.append(result["seconds"] / CORES)
            print(f" {times[-1]:,.0f} ({result['residual']:.1e}) |", end="", flush=True)
        print(f" {min(times) / seconds:,.0f} |", flush=True)


def growth(skews: list[float], floors: list[float]) -> None:
    print("| Skew | Floor | Rows | Latents | Neighbours | Peak GiB | Seconds |\n" + "|--:" * 7 + "|")
    sizes = [*itertools.product((ROWS // 10, ROWS), (LATENTS // 10, LATENTS)), (ROWS, 10 * LATENTS)]
    for skew, floor, (n_rows, n_latents) in itertools.product(skews, floors, sizes):
        seconds, peak, degree, _ = ours(saved(n_rows, n_latents, skew), floor)
        row = f"| {skew:g} | {floor:g} | {n_rows:,} | {n_latents:,} | {degree:.0f} | {peak:.2f} | {seconds:.1f} |"
        print(row, flush=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (peers, growth)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help="peers, growth or both")
    parser.add_argument("--skews", nargs="+", type=float, default=[0, 1])
    parser.add_argument("--floors", nargs="+", type=float, default=[0.05, 0], help="values of min_penalty")
    args = parser.parse_args()
    for name in args.parts:
        parts[name](args.skews, args.floors)
        print(flush=True)
