"""Spans from PyTorch's hooks, for `instrument()` and for programs that are not changed at all."""
