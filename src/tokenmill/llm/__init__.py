"""Text in, text out: loaded models for the server, and the Python API. Internal, but for `tokenmill.LLM`."""
