"""Randomness and decoding strategies. Work on the whole vocabulary is the backend's. Internal."""
