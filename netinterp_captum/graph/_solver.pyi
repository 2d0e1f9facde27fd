import numpy as np

_Lines = tuple[np.ndarray, np.ndarray, np.ndarray, int]

def vector_paths() -> list[str]: ...
def solve(
    matrix: np.ndarray,
    penalty: np.ndarray,
    nodes: np.ndarray,
    *,
    tol: float,
    max_iter: int,
    n_threads: int,
    vector_path: str,
    start: tuple[np.ndarray, np.ndarray, np.ndarray] | None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]: ...
def solve_sparse(
    by_row: _Lines,
    by_column: _Lines,
    mean: np.ndarray,
    deviation: np.ndarray,
    scale: np.ndarray,
    penalty: np.ndarray,
    nodes: np.ndarray,
    *,
    tol: float,
    max_iter: int,
    n_threads: int,
    vector_path: str,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]: ...
def describe(by_column: _Lines) -> tuple[np.ndarray, np.ndarray]: ...
def pursue(
    gram: np.ndarray,
    projections: np.ndarray,
    *,
    max_active: int,
    min_gain: float,
    damping: float,
    n_threads: int,
) -> np.ndarray: ...
