from .sampling import examples_of as examples_of  # noqa: F401  forward
from .sampling import shuffle_keys as shuffle_keys  # noqa: F401  forward
