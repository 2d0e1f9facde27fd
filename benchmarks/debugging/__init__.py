"""Finding and fixing a model's faults. docs/debugging.md gives the method and the figures."""
