"""From the output to the units."""
