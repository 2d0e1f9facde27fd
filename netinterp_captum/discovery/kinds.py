from .special_positions import find_offsets as find_offsets  # noqa: F401  forward
