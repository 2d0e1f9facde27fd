from .steering import intervene as intervene  # noqa: F401  forward
