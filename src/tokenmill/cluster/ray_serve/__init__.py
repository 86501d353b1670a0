"""All that knows of Ray. Serve starts, scales, watches and picks the replicas."""
