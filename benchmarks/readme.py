"""Run the README's examples as they are written, and print their output: ``python -m benchmarks.readme``.

It needs scikit-image. With ``NETINTERP_DATA`` set, the reviews are read from that folder instead of being downloaded.
It imports nothing from the checkout, so that ``make release-check`` can run it on an installed package.
"""

import argparse
import functools
import os
import re
import shutil
import tempfile
from pathlib import Path

import pandas as pd

import netinterp_captum as nc

ROOT = Path(__file__).resolve().parents[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("examples", nargs="*", type=int, default=[1, 2, 3], help="of 1, 2 and 3")
    parser.add_argument("--seed", type=int, default=0, help="of the fits")
    parser.add_argument("--figure", type=Path, help="copy the first example's figure here")
    options = parser.parse_args()
    figure = options.figure and options.figure.resolve()

    nc.LayerConceptGraph = functools.partial(
        nc.LayerConceptGraph, discovery=nc.GraphCommunities(seed=options.seed)
    )
    if folder := os.environ.get("NETINTERP_DATA"):
        reviews = pd.read_csv(Path(folder, "sst", "train.tsv.gz"), sep="\t", quoting=3, keep_default_na=False)
        pd.read_json = lambda url, lines: reviews

    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.DOTALL)
    print(f"Running {Path(nc.__file__).parent} with seed {options.seed}")
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for number in options.examples:
            print(f"\nExample {number}")
            exec(blocks[number - 1], {})
            if figure and number == 1:
                shutil.copy("why.png", figure)
        os.chdir(ROOT)


if __name__ == "__main__":
    main()
