"""Checks of the arguments that several discoveries share."""

import math
from numbers import Integral
from typing import Any


def require_count(name: str, count: Any, least: int = 1, most: float = math.inf) -> None:
    if not isinstance(count, Integral) or isinstance(count, bool) or not least <= int(count) <= most:
        bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most:,}"
        raise ValueError(f"{name} must be a whole number {bounds}, not {count!r}.")


def require_graph_options(n_units: int | None, alpha: float, min_penalty: float, seed: int) -> None:
    if n_units is not None:
        require_count("n_units", n_units)
    if not 0 < alpha < 1:
        raise ValueError(f"alpha is an error level between 0 and 1, not the penalty; got {alpha}.")
    if not 0 <= min_penalty < math.inf:
        raise ValueError(f"min_penalty must be finite and not negative, got {min_penalty}.")
    if not 0 <= seed < 2**32:
        raise ValueError(f"seed must be between 0 and 2**32 - 1, got {seed}.")
