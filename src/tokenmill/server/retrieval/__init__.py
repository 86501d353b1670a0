"""The routes that store, search and answer from documents. Internal."""

from tokenmill.server.retrieval.routes import ROUTES
from tokenmill.server.retrieval.service import Retrieval

__all__ = ["ROUTES", "Retrieval"]
