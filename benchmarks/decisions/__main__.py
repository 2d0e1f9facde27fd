"""Print the tables of "Units and the decision" in docs/benchmarks.md."""

import argparse
import warnings

from sklearn.exceptions import ConvergenceWarning

from .dictionaries import DICTIONARIES
from .measures import accounting, compare_dictionary
from .sites import SUBJECTS, Replay

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--models", nargs="+", choices=SUBJECTS, default=list(SUBJECTS))
parser.add_argument("--dictionaries", nargs="*", choices=DICTIONARIES, default=list(DICTIONARIES))
parser.add_argument("--ledgers", type=int, default=0, help="also print the ledgers of so many test examples")
arguments = parser.parse_args()
warnings.simplefilter("ignore", ConvergenceWarning)
ACCOUNTED = {("distilbert", "residual 3"), ("distilbert", "feed-forward 3"), ("resnet50", "last stage")}


def show(*names, **figures):
    print(*names, *(f"{name} {value:.3g}" for name, value in figures.items()), sep=" | ", flush=True)


for name in arguments.models:
    subject = SUBJECTS[name]()
    parts = [subject.fit(part, list(subject.layers)) for part in (0, 1)]
    for site in subject.layers:
        fits = [part.pop(site) for part in parts]
        replay = Replay(subject, site, fits[0])
        at_mean = replay.error(fits[0].units.sparse_codes.offsets.mean_of(replay.rows))
        print(fits[0])
        for method in arguments.dictionaries:
            both = not method.startswith("overcomplete")
            show(name, site, method, **compare_dictionary(DICTIONARIES[method], fits, replay, at_mean, both))
        if (name, site) in ACCOUNTED:
            show(name, site, **accounting(fits[0], subject))
            if arguments.ledgers:
                print(*fits[0].explain(subject.test[: arguments.ledgers]), sep="\n\n")
