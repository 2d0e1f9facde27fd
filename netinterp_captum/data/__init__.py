"""From users' examples and labels to batches."""
