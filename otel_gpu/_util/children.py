"""Whether this process is another's child."""

import sys


def is_of_multiprocessing() -> bool:
    """A spawned child has no parent yet while it imports the program, but its command line tells."""
    parent = getattr(sys.modules.get("multiprocessing"), "parent_process", lambda: None)
    return "--multiprocessing-fork" in sys.orig_argv or parent() is not None
