"""The stages of a fit, its checkpoints and its files."""
