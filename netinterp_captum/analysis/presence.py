"""Telling the examples that hold a concept from those that do not, by its codes alone."""

import numpy as np

CLEAR_SPLIT = (
    0.8  # The share of the variance that lies between the two groups. A normal distribution has 0.64.
)


def presence_threshold(values: np.ndarray) -> float | None:
    """The highest value of the lower group, if the values fall into two clear groups. It is Otsu's threshold."""
    ordered = np.sort(values).astype(float)
    n_lower = np.arange(1, len(ordered))
    between = np.cumsum(ordered - ordered.mean())[:-1] ** 2 / (n_lower * n_lower[::-1])
    if not np.ptp(ordered) or between.max() < CLEAR_SPLIT * ordered.var():
        return None
    return float(ordered[between.argmax()])
