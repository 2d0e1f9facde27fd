"""How good a fit's units are."""
