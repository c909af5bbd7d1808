"""Follows a source while it is written, and judges its latest spans."""
