"""Finding and fixing a model's faults. docs/benchmarks.md gives the method and the figures."""
