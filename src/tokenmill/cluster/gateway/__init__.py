"""Takes the clients' requests, keeps the telemetry and passes all else on to replicas. It knows nothing of Ray."""
