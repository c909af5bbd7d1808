"""OpenTelemetry spans with CUDA time, peak memory and rank, for PyTorch."""
