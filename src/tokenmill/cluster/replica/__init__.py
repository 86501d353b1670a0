"""Runs the ordinary app, fed over a link instead of a port. It knows nothing of Ray."""
