"""``python -m benchmarks.debugging [PART ...]``."""

import argparse
import logging
import warnings
from functools import partial

from . import erasure, public, slices, steering

PARTS = {
    "planted": slices.planted,
    "sst": slices.on_sst,
    "words": erasure.words,
    "pictures": erasure.pictures,
    "transformer": erasure.transformer,
    "alarms": slices.false_alarms,
    "breeds": public.breeds,
    **{name: partial(public.bias, name) for name in public.BIASES},
    "mark": public.marks,
    "steering": steering.run,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of: {', '.join(PARTS)}")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    for name in parser.parse_args().parts or PARTS:
        print(f"\n# {name}", flush=True)
        PARTS[name]()
