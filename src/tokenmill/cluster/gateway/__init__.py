"""The process that clients talk to. It keeps the telemetry and passes all else on. It knows nothing of Ray."""
