"""What an engine's instrumentation and the report must agree on."""

#: A step that takes this many seconds has stood still.
STALL_S = 20.0
