"""Talks to the server under test: addresses, wire protocols, timed requests and what it says of itself. Internal."""
