"""Shows results in the terminal, and as CSV, images and HTML. This package is internal."""
