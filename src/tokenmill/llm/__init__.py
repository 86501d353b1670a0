"""Text in, text out: loaded models for the server, and the Python API. Internal, except for what `tokenmill` exports."""
