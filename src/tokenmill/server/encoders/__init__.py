"""The routes of encoder-only models: embeddings, reranking and fill-mask. Internal; only the routes are public."""

from tokenmill.server.encoders.routes import ROUTES

__all__ = ["ROUTES"]
