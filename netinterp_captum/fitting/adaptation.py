from .preparation import readapted as readapted  # noqa: F401  forward
