"""OpenAI's protocol, under /v1. Internal."""

from tokenmill.server.openai.routes import ROUTES

__all__ = ["ROUTES"]
