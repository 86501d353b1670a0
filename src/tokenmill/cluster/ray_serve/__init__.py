"""Holds all code that knows of Ray. Ray Serve starts, scales, watches and picks the replicas."""
