"""Predicts a load test from a model's config: it measures what steps cost, and simulates the serving. Internal."""
