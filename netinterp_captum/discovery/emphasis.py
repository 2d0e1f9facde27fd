from .dictionary_learning.emphasis import strongest_rows as strongest_rows  # noqa: F401  forward
