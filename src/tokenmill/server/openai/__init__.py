"""OpenAI's protocol, under /v1. Internal."""

from tokenmill.server.openai.routes import router

__all__ = ["router"]
