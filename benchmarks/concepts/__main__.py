"""Compare the default discovery with its rivals, and print the tables of docs/benchmarks.md."""

import argparse
import warnings

from sklearn.exceptions import ConvergenceWarning

from .comparison import by_label, run, table
from .methods import METHODS
from .sites import CACHE, SITES

parser = argparse.ArgumentParser(description=__doc__, epilog=f"Delete {CACHE / 'results'} to fit afresh.")
parser.add_argument("--sites", nargs="+", choices=SITES, default=list(SITES))
parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
parser.add_argument("--cached", action="store_true", help="print what has been measured, and fit nothing")
parser.add_argument("--by-label", action="store_true", help="also print the probing F1 of each label")
arguments = parser.parse_args()
warnings.simplefilter("ignore", ConvergenceWarning)
for site in arguments.sites:
    if not arguments.cached:
        run(site, arguments.methods)
    print(f"\n### {site}\n\n{table(site, arguments.methods)}", flush=True)
    if arguments.by_label:
        print(by_label(site, arguments.methods).round(3).to_string())
