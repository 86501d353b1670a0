"""Inferflow's HTTP protocol. Internal; only the routes are public."""

from tokenmill.server.inferflow.routes import ROUTES

__all__ = ["ROUTES"]
