"""Talks to the server under test: it sends timed requests and asks the server about itself. It is internal."""
