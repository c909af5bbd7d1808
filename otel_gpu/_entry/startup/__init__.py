"""The folder that `otel-gpu run` puts on PYTHONPATH. Its modules load in every Python that the program starts."""
