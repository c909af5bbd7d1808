"""One file for each model library."""
