"""Comparisons that are kept example by example, so that an interrupted benchmark resumes."""

import json
import zlib
from pathlib import Path

import pandas as pd

from netinterp_captum import compare

CACHE = Path.home() / ".cache" / "netinterp" / "explanations"


def kept(name, compute):
    """``compute(key)``, remembered in the file ``name``."""
    CACHE.mkdir(parents=True, exist_ok=True)
    path = CACHE / f"{name}.jsonl"
    known = dict(map(json.loads, path.read_text().splitlines())) if path.exists() else {}

    def get(key):
        text = repr(key)
        if text not in known:
            known[text] = compute(key)
            with path.open("a") as file:
                file.write(json.dumps([text, known[text]]) + "\n")
        return known[text]

    return get


def units_checksum(concepts):
    return zlib.crc32(concepts.units.membership.tobytes())


def measured(name, concepts, texts, methods, **options):
    """One row for each text and method. Only ``"concepts"`` runs again when the units change."""

    def run(key):
        text, label = texts[key[0]], key[2]
        result = compare(concepts, [text], methods={label: methods[label]}, curve_steps=1, **options)[0]
        return {
            "switching_point": result.switching_points[label],
            "calls": result.calls[label],
            "backward_passes": result.backward_passes[label],
            "features": len(result.features),
        }

    get, checksum = kept(name, run), units_checksum(concepts)
    return pd.DataFrame(
        {"example": i, "method": label}
        | get((i, zlib.crc32(text.encode()), label, method, checksum if "concepts" in label else 0))
        for i, text in enumerate(texts)
        for label, method in methods.items()
    )


def summary(table):
    """Means over the examples. A prediction that never flips counts as 1."""
    table = table.assign(never_flipped=table.switching_point.isna()).fillna({"switching_point": 1.0})
    columns = dict.fromkeys(["switching_point", "calls", "backward_passes"], "mean") | {
        "never_flipped": "sum"
    }
    return table.groupby("method", sort=False).agg(columns)


def paired_ratio(table, method, rival):
    """The ratio of two methods' mean switching points, with a 95% bootstrap interval over the examples."""
    points = table.pivot(index="example", columns="method", values="switching_point").fillna(1.0)
    draws = (points.sample(frac=1, replace=True, random_state=seed).mean() for seed in range(1000))
    low, high = pd.Series([means[method] / means[rival] for means in draws]).quantile([0.025, 0.975])
    return f"{points[method].mean() / points[rival].mean():.3f} ({low:.3f} to {high:.3f})"
