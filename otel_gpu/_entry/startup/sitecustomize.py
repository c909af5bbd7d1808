"""Python runs this as it starts. Any Python may, so the syntax is what 2.7 accepts."""

import os
import sys

if __name__ == "sitecustomize":
    supported = sys.hexversion >= 0x030A0000
    if supported:
        import _otel_gpu_startup  # type: ignore[import-not-found]

    folder = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != folder]
    this_module = sys.modules.pop(__name__)  # Python 2 empties a module that nothing refers to
    try:
        # The one that this file hides. If there is none, `site` ignores the error.
        __import__("sitecustomize")
    finally:
        if supported:
            _otel_gpu_startup.install()
