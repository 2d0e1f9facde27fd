from .games import ridge as ridge  # noqa: F401  forward
