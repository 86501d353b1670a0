"""Inferflow's HTTP protocol."""

from tokenmill.server.protocols.inferflow.routes import OPERATIONS

__all__ = ["OPERATIONS"]
