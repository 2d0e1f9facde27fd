"""Saved fits: one writer, one reader, and migrations from record to record."""
