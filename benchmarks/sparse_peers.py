"""Times one peer on one sparse case and prints JSON. ``benchmarks.sparse_solver`` runs this as a script.

It imports nothing from the project, because adelie needs an environment with NumPy 1. Scaling the columns, masking
a node, compiling, and whatever one node could share with the next are free.
"""

import json
import logging
import sys
import time

import numpy as np
from scipy import sparse

KKT = 1e-5
SAMPLE, CALIBRATING = 6, 2


def sample_nodes(n_latents):
    return np.random.default_rng(0).choice(n_latents, SAMPLE, replace=False)


def standardized(rows):
    """The columns at unit variance in float64, not centred, and their means."""
    columns = sparse.csc_matrix(rows, dtype=np.float64)
    mean = np.ravel(columns.mean(0))
    std = np.sqrt(np.ravel(columns.power(2).mean(0)) - mean**2)
    std[std == 0] = 1
    columns.data /= np.repeat(std, np.diff(columns.indptr))
    return columns, mean / std


def kkt_residual(columns, node, row, penalty):
    """Over every column, in float64."""
    support = np.flatnonzero(row)
    left = columns[:, [node]].toarray()[:, 0] - columns[:, support] @ row[support].astype(np.float64)
    gradient = columns.T @ (left - left.mean()) / len(left)
    violation = np.abs(gradient) - penalty
    violation[support] = np.abs(gradient[support] - penalty * np.sign(row[support]))
    violation[node] = 0
    return float(violation.max())


def scikit_learn(x, mean, y, penalty, tol, screening):
    from sklearn.linear_model import enet_path

    # Its own centring passes over all rows for each column. A large constant column does the same job far sooner.
    x = sparse.hstack([sparse.csc_matrix(np.full((len(y), 1), 1e4, y.dtype)), x], format="csc")
    options = {
        "do_screening": screening,
        "tol": tol,
        "max_iter": 50,
        "precompute": False,
        "check_input": False,
    }
    y, start = y - y.mean(), time.process_time()
    return enet_path(x, y, l1_ratio=1, alphas=[penalty], **options)[1][1:, 0], time.process_time() - start


def skglm(x, mean, y, penalty, tol, first_working_set):
    from skglm.datafits import Quadratic
    from skglm.penalties import L1
    from skglm.solvers import AndersonCD
    from skglm.utils.jit_compilation import compiled_clone

    fit, l1 = compiled_clone(Quadratic(), to_float32=x.dtype == np.float32), compiled_clone(L1(penalty))
    solver = AndersonCD(tol=tol, p0=first_working_set)
    solver._solve(x[:, :3], y, fit, l1, np.zeros(4, y.dtype), np.zeros_like(y))  # compiles
    begin = np.zeros(x.shape[1] + 1, y.dtype), np.full_like(y, y.mean())
    begin[0][-1] = y.mean()
    start = time.process_time()
    fit.get_lipschitz_sparse(x.data, x.indptr, x.indices, y)
    shareable = time.process_time() - start
    row = solver._solve(x, y, fit, l1, *begin)[0]
    return row[:-1], time.process_time() - start - 2 * shareable


def adelie(x, mean, y, penalty, tol, path_length):
    import adelie

    logging.disable()  # settings that fail to converge are expected while calibrating
    top = max(penalty, np.abs(x.T @ (y - y.mean())).max() / len(y))
    path = np.geomspace(penalty, top, path_length, endpoint=False)[::-1].astype(y.dtype)
    state = adelie.grpnet(
        adelie.matrix.sparse(x),
        adelie.glm.gaussian(y),
        lmda_path=path,
        tol=tol,
        early_exit=False,
        progress_bar=False,
    )
    finished = state.betas.shape[0] == path_length
    return state.betas[-1].toarray()[0] if finished else np.zeros_like(mean), state.total_time


# Each peer's solver, the options that may speed it up, and its tolerances from loose to tight.
TUNABLE = {
    "scikit-learn": (scikit_learn, [True, False], np.logspace(-3, -8, 6)),
    "skglm": (skglm, [100, 10], [KKT, KKT / 3]),
    "adelie": (adelie, [1, 4], np.logspace(-7, -14, 8)),
}


def solve_sample(peer, columns, mean, nodes, penalty, dtype, tol, option):
    """Yield the seconds and the residual for each node."""
    x = columns.astype(dtype)
    for node in nodes:
        y, own = x[:, [node]].toarray()[:, 0], x.data[x.indptr[node] : x.indptr[node + 1]]
        saved, masked_mean = own.copy(), mean.astype(dtype)
        own[:] = masked_mean[node] = 0
        row, seconds = TUNABLE[peer][0](x, masked_mean, y, penalty, tol, option)
        own[:] = saved
        yield seconds, kkt_residual(columns, node, row, penalty)


def calibrate(peer, path, penalty):
    """The fastest precision and option, each at the loosest tolerance that reaches KKT on a few nodes."""
    columns, mean = standardized(sparse.load_npz(path))
    nodes, (_, options, tolerances) = sample_nodes(len(mean))[:CALIBRATING], TUNABLE[peer]
    timed = []
    for dtype in ("float64", "float32"):
        for option in options:
            for tol in tolerances:
                setting, total = {"dtype": dtype, "tol": tol, "option": option}, 0
                for seconds, residual in solve_sample(peer, columns, mean, nodes, penalty, **setting):
                    total += seconds
                    if residual > KKT:
                        break
                else:
                    timed.append((total, setting))
                if timed and total >= min(seconds for seconds, _ in timed):
                    break  # a tighter tolerance would only be slower
    return min(timed, key=lambda each: each[0])[1]


def measure(peer, path, penalty, setting):
    """Seconds for all nodes, scaled from the sample, and its worst residual. The first node chooses the option."""
    columns, mean = standardized(sparse.load_npz(path))
    nodes = sample_nodes(len(mean))
    runs = [
        solve_sample(peer, columns, mean, nodes, penalty, **setting | {"option": option})
        for option in TUNABLE[peer][1]
    ]
    first, rest = min(((next(run), run) for run in runs), key=lambda each: each[0])
    results = [first, *rest]
    seconds, residuals = np.transpose(results)
    return {"seconds": seconds.mean() * len(mean), "residual": residuals.max()}


if __name__ == "__main__":
    request = json.loads(sys.argv[1])
    print(json.dumps((measure if "setting" in request else calibrate)(**request)))
