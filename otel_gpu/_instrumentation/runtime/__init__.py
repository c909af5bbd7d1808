"""Python itself: the collector, threads, signals and child processes."""
