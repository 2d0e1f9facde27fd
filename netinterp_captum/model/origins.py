from .output_ranges import trace_output as origin_of  # noqa: F401  forward
