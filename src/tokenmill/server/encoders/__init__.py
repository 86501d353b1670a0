"""The routes of encoder-only models: embeddings, reranking and fill-mask. Internal; only the routes are public."""

from tokenmill.server.encoders.routes import router

__all__ = ["router"]
