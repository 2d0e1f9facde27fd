"""Run the whole matrix: ``python -m tests.conformance [MODEL_TYPE ...]``."""

import logging
import sys
from collections import Counter

import transformers

from .architectures import ALL
from .checks import outcome

if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    logging.getLogger("netinterp_captum").setLevel(logging.ERROR)
    counts = Counter()
    for architecture in (each for each in ALL if each.model_type in sys.argv[1:] or len(sys.argv) == 1):
        verdict, details = outcome(architecture)
        counts[verdict] += 1
        print(verdict, architecture, details, sep=" | ", flush=True)
    print(dict(counts))
    sys.exit(counts["wrong"] + counts["crashed"] > 0)
