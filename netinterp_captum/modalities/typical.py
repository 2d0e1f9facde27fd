"""A typical row of a table, which is a valid row also where columns hold categories."""

import numpy as np

MAX_LEVELS = 20  # A column with more distinct values than this holds amounts.


def _typical_value(column: np.ndarray) -> float:
    """The lower median, which is a value that occurs. A rare level gives way to the commonest one."""
    levels, counts = np.unique(column[~np.isnan(column)], return_counts=True)
    if not len(levels):
        return np.nan
    middle = np.searchsorted(counts.cumsum(), counts.sum() / 2)
    is_rare = len(levels) <= MAX_LEVELS and 2 * counts[middle] < counts.max()
    return float(levels[counts.argmax() if is_rare else middle])


def one_hot_groups(table: np.ndarray) -> list[dict[int, float]]:
    """Runs of two-valued columns of which no row has two on. Each maps its columns to the value above which they are.

    The two values need not be 0 and 1, since a table may be standardised after it is encoded.
    """
    lows, highs = table.min(0), table.max(0)
    is_flag = ((table == lows) | (table == highs)).all(0) & ((lows < highs) | (highs == 0))
    thresholds = np.where(lows < highs, (lows + highs) / 2, 0.5)
    is_on = table > thresholds

    def run_from(start: int) -> tuple[int, bool]:
        """Where the run ends, and whether every row has one of its columns on."""
        end, covered = start, np.zeros(len(table), bool)
        while end < len(is_flag) and is_flag[end] and not (covered & is_on[:, end]).any():
            covered |= is_on[:, end]
            end += 1
        return end, bool(covered.all())

    groups, start = [], 0
    while start < len(is_flag):
        end, is_complete = run_from(start)
        if (
            not is_complete
        ):  # A rare flag may stand before a complete group, whose first columns it never meets.
            end = next((later for later in range(start + 1, end) if run_from(later)[1]), end)
        if end - start > 1:
            groups.append({column: float(thresholds[column]) for column in range(start, end)})
        start = max(end, start + 1)
    return groups


def typical_row(table: np.ndarray, groups: list[dict[int, float]]) -> list[float]:
    """Each column's typical value, and each one-hot group's commonest category."""
    row = np.array([_typical_value(column) for column in table.T])
    for columns in map(list, groups):
        patterns, counts = np.unique(table[:, columns], axis=0, return_counts=True)
        row[columns] = patterns[counts.argmax()]
    return list(row.tolist())
