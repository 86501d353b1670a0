"""Inferflow's HTTP protocol. Internal; only the routes are public."""

from tokenmill.server.inferflow.routes import router

__all__ = ["router"]
