"""From the output, or from a unit, to words, regions and columns."""
