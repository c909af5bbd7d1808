"""Which processes ran together, and how they ended."""
