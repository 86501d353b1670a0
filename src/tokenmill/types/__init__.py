"""Plain data that crosses layers. Internal, except for what `tokenmill` itself exports."""
