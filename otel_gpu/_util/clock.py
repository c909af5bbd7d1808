"""The clocks as they were at import. A program's tests may replace the `time` module's, but not these.

They are partials because freezegun also replaces every module's own references to the real functions.
"""

from __future__ import annotations

import time
from functools import partial

monotonic = partial(time.monotonic)
monotonic_ns = partial(time.monotonic_ns)
time_ns = partial(time.time_ns)
