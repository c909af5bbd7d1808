"""The cards, through NVML."""
