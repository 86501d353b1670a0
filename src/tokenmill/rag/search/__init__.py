"""From a question to ranked chunks, the same way on every store. Internal."""
