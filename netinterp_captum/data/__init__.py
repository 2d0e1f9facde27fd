"""From users' examples and labels to batches, through ``sources``, ``examples`` and ``feed``."""
