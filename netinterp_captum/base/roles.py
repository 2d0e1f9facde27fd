"""What a position of a layer stands for. A positive role is one kind of special token, such as ``[CLS]``."""

ORDINARY = 0
PADDING = -1
FIRST = -2  # The first word of a text that no special token precedes.
