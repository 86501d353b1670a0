"""Shows results: terminal, CSV, image files and HTML. Internal."""
