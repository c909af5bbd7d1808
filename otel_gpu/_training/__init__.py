"""Steps, their scalars and pictures, and workers in other processes."""
