"""The notebooks run at full size, or at a small one that only shows that they work."""

import os

VARIABLE = "NETINTERP_SMALL"


def sized(full, small):
    """``small`` if ``NETINTERP_SMALL=1``, else ``full``."""
    return small if os.environ.get(VARIABLE) == "1" else full


def only_small(**options):
    """Options that cut down a model or its work at the small size. At full size there are none."""
    return sized({}, options)
