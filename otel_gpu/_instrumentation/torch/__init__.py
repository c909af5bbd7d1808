"""Spans around PyTorch's calls."""
