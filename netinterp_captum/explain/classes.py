from .class_shares import require_numbers as require_numbers  # noqa: F401  forward
