"""The ways in: `configure`, `instrument`, `worker`, and tracing with no code change."""
