"""Puts the folder of our `sitecustomize` on the path, where PYTHONPATH has not.

It is installed beside `otel_gpu.pth`, which imports it. The folder is the installed package's, never one that a
variable names: `python -I` must load no code that its environment chose.
"""

import os
import sys

_FOLDER = os.path.join("otel_gpu", "_integrations", "startup")

if "_otel_gpu_startup" not in sys.modules and not any(entry.endswith(_FOLDER) for entry in sys.path):
    sys.path[:0] = [*filter(os.path.isdir, (os.path.join(entry, _FOLDER) for entry in sys.path))][:1]
