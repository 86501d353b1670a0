"""Turns a question and its sources into a prompt that fits the model, and times every step."""
