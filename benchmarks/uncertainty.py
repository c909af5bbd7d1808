"""How far a benchmark's median can be trusted."""

import math


def interval(ratios):
    """Two of the values, between which the true median lies in 95 runs of 100, whatever their distribution."""
    ordered, count = sorted(ratios), len(ratios)
    outside = max(math.floor((count - 1.96 * math.sqrt(count) + 1) / 2) - 1, 0)
    return f"{ordered[outside]:.3f} to {ordered[-1 - outside]:.3f}"
